"""The main job on seven published models, each used through its ordinary entry point."""

import subprocess

import huggingface_hub
import numpy as np
import pytest
import scipy.signal
import torch
import transformers
from matplotlib import cbook
from PIL import Image

from fp8kit import checkpoint

from support.commands import command
from support.needs import tool
from support.real_loads import distance

pytestmark = pytest.mark.slow

QUESTION = "What is the capital of France?"
PASSAGES = ["Paris is the capital of France.", "Bananas are yellow.", "Lyon is a city in France."]


def through_pipeline(task, source, given, **options):
    """The pipeline's answer, and the model's first output."""
    run, outputs = transformers.pipeline(task, str(source)), []
    run.model.register_forward_hook(lambda *call: outputs.append(call[2].logits.clone()))
    return run(given, **options), outputs[0]


def chat(source):
    question = [{"role": "user", "content": QUESTION}]
    options = {"max_new_tokens": 10, "do_sample": False}
    answer, logits = through_pipeline("text-generation", source, question, **options)
    return "Paris" in answer[0]["generated_text"][-1]["content"], logits.float().softmax(-1)


def embed(source):
    from sentence_transformers import SentenceTransformer

    found = SentenceTransformer(str(source)).encode([QUESTION, *PASSAGES], convert_to_tensor=True)
    return (found[1:] @ found[0]).argsort().tolist(), found


def rerank(source):
    from sentence_transformers import CrossEncoder

    scores = CrossEncoder(str(source)).predict([(QUESTION, passage) for passage in PASSAGES])
    return scores.argsort().tolist(), torch.from_numpy(scores)


def tag(source):
    found, logits = through_pipeline("ner", source, "Ada Lovelace lived in London.")
    return [(each["word"], each["entity"]) for each in found], logits


def translate(source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    prompt = tokenizer("translate English to German: The house is small.", return_tensors="pt")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(source)
    found = model.generate(**prompt, output_logits=True, return_dict_in_generate=True)
    return "Haus" in tokenizer.decode(found.sequences[0]), found.logits[0]


def transcribe(source):
    line = [tool("espeak-ng"), "--stdout", "-s", "130", "This is a test of the weather."]
    wave = subprocess.run(line, capture_output=True, check=True).stdout
    sound = np.frombuffer(wave, np.int16, offset=44) / np.float32(2**15)
    sound = scipy.signal.resample_poly(sound, 16000, 22050)
    found, logits = through_pipeline("automatic-speech-recognition", source, sound)
    return "a test" in found["text"], logits.softmax(-1)


def classify(source):
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        found, logits = through_pipeline("image-classification", source, Image.open(file))
    return found[0]["label"], logits


MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": chat,
    "sentence-transformers/all-MiniLM-L6-v2": embed,
    "cross-encoder/ms-marco-MiniLM-L6-v2": rerank,
    "dslim/bert-base-NER": tag,
    "google/flan-t5-small": translate,
    "openai/whisper-tiny": transcribe,
    "google/vit-base-patch16-224": classify,
}


# A weight errs by about 2.7% in FP8, and by 8% in NVFP4.
@pytest.mark.parametrize(("flags", "bound"), [([], 0.15), (["--scheme", "nvfp4"], 0.45)], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_it_works_as_the_original_does(name, flags, bound, tmp_path):
    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
    done = command("quantize", name, tmp_path, *flags)
    assert done.returncode == 0, done.stderr
    assert checkpoint.check(tmp_path).verdicts["transformers"] == "loads"
    (answer, outputs), (wanted, wanted_outputs) = map(MODELS[name], (tmp_path, name))
    print(done.stdout, answer, distance(outputs, wanted_outputs))
    assert answer == wanted
    assert answer
    assert 0 < distance(outputs, wanted_outputs) < bound
