"""What calibration gains at equal bytes, beside llm-compressor, auto-round and llama.cpp.

python benchmarks/calibration.py PYTHON A.txt B.txt   # every row, which takes hours
python benchmarks/calibration.py PYTHON A.txt B.txt --rows fp8kit-nvfp4 gptq --keep FOLDER

PYTHON has llmcompressor[higgs], auto-round, gguf and sentencepiece. For llama.cpp's rows, set
LLAMA_CPP to its source, and LLAMA_CPP_BIN to the folder of its programs.

Each result's KL is measured on the start of A and of B. All tools calibrate on text that the model
samples, or on --text. They quantize the linear layers of the blocks, and nothing else.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import safetensors
import torch
import transformers

import fp8kit.torch

from checkpoint import FP8KIT, MODEL, MODEL_FREE, measure

TOKENS, WINDOW = 2048, 512
CALIBRATION_TOKENS, SAMPLE_LENGTH = 16384, 128
PEERS = Path(__file__).with_name("calibration_peers.py")

# llm-compressor's rounding without data. The first is the baseline of every ratio.
PLAIN = {"plain": "NVFP4A16", "plain-channel": "FP8_DYNAMIC", "plain-mxfp4": "MXFP4A16"}
# A job of calibration_peers.py, and its options.
CALIBRATED = {
    "gptq": "gptq",
    "gptq-imatrix": "gptq --observer nvfp4_expanded_imatrix",
    "higgs-5": "higgs --bits 5",
    "higgs-6": "higgs --bits 6",
    "higgs-gptq-5": "gptq --observer nvfp4_expanded_imatrix --bits 5",
    "higgs-gptq-6": "gptq --observer nvfp4_expanded_imatrix --bits 6",
    "auto-round": "auto-round --iters 20 --batch 1",
    "auto-round-v2": "auto-round --iters 40 --batch 1 --lr 0.005 --v2",
}
GGUF = {"llama.cpp-iq4_nl": "IQ4_NL", "llama.cpp-q4_1": "Q4_1", "llama.cpp-q5_1": "Q5_1"}
# Rows with --static are scored with their activations quantized.
OURS = {
    "fp8kit-nvfp4": "--scheme nvfp4 --weights-only --calibrate",
    "fp8kit-nvfp4-longer": "--scheme nvfp4 --weights-only --tokens 24576",
    "fp8kit-nvfp4-rescale": "--scheme nvfp4 --weights-only --calibrate --rescale",
    "fp8kit-5": "--weights-only --bits 5",
    "fp8kit-6": "--weights-only --bits 6",
    "fp8kit-channel": "--scheme channel --weights-only --calibrate",
    "fp8kit-mxfp4": "--scheme mxfp4 --weights-only --calibrate",
    "fp8kit-static": "--scheme nvfp4 --static",
    "fp8kit-static-rescale": "--scheme nvfp4 --static --rescale",
}
ROWS = [*PLAIN, *CALIBRATED, *GGUF, *OURS]


def continued(model, ids, banned):
    """Each row's one token, continued at temperature 1 with any but the banned ones."""
    rows, cache = [ids], None
    while len(rows) < SAMPLE_LENGTH:
        found = model(rows[-1], cache=cache, use_cache=True)
        logits, cache = found.logits[:, -1], found.cache
        logits[:, banned] = -torch.inf
        rows.append(torch.multinomial(logits.softmax(-1), 1))
    return torch.cat(rows, 1)


def sampled_windows(model, tokenizer):
    """Half of the samples start with an ordinary word and hold no special token."""
    torch.manual_seed(0)
    count = CALIBRATION_TOKENS // SAMPLE_LENGTH // 2
    special = [n for n, token in tokenizer.added_tokens_decoder.items() if token.special]
    free = continued(model, torch.full((count, 1), model.generation_config.bos_token_id), [])
    words = free[~torch.isin(free, torch.tensor(special))]
    prose = continued(model, words[torch.randint(len(words), (count, 1))], special)
    return torch.cat([free, prose]).view(-1, WINDOW).tolist()


def spread_windows(path, tokenizer):
    ids = tokenizer(path.read_text()).input_ids
    count = min(CALIBRATION_TOKENS, len(ids)) // WINDOW
    return [ids[n * len(ids) // count :][:WINDOW] for n in range(count)]


def run(out, *command):
    """The seconds and CPU seconds of the command that makes `out`, now or in an earlier run."""
    record = out.with_name(f"{out.name}.cost")
    if not record.exists():
        shutil.rmtree(out, ignore_errors=True)
        seconds, _, cpu = measure(*command)
        record.write_text(json.dumps([seconds, cpu]))
    return json.loads(record.read_text())


def run_llama_cpp(python, source, out, kind):
    """The cost includes the conversion and the importance matrix, which the rows share."""
    converter = Path(os.environ["LLAMA_CPP"]) / "convert_hf_to_gguf.py"
    programs, threads = Path(os.environ["LLAMA_CPP_BIN"]), torch.get_num_threads()
    wide, matrix, file = (out.with_name(f"{name}.gguf") for name in ("wide", "imatrix", kind))
    observe = [programs / "llama-imatrix", "-m", wide, "-f", out.with_name("windows.txt")]
    observe += ["-o", matrix, "-c", WINDOW, "-t", threads, "--parse-special", "--no-ppl"]
    quantize = [programs / "llama-quantize", "--pure", "--imatrix", matrix]
    quantize += ["--token-embedding-type", "f32", "--output-tensor-type", "f32"]
    costs = [
        run(wide, python, converter, source, "--outtype", "f32", "--outfile", wide),
        run(matrix, *observe),
        run(file, *quantize, wide, file, kind, threads),
    ]
    run(out, python, PEERS, "from-gguf", source, out, file)
    return map(sum, zip(*costs, strict=True))


def quantize(row, source, out, arguments):
    """Make a row's checkpoint, and return its seconds and CPU seconds."""
    python = arguments.python
    if row in PLAIN:
        return run(out, python, "-c", MODEL_FREE, source, out, PLAIN[row])
    if row in GGUF:
        return run_llama_cpp(python, source, out, GGUF[row])
    if row in CALIBRATED:
        job, *options = CALIBRATED[row].split()
        return run(out, python, PEERS, job, source, out, out.with_name("windows.json"), *options)
    out.with_name(f"{row}.cost").unlink(missing_ok=True)  # fp8kit may have changed
    text = ["--text", arguments.text] if arguments.text else []
    return run(out, *FP8KIT, "quantize", source, out, *OURS[row].split(), *text)


def stored_bytes(out, layers):
    """All that is stored for these layers, except their biases."""
    if (counted := out / "gguf_bytes.txt").exists():
        return int(counted.read_text())
    total = 0
    for path in out.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118, as it is no mapping
                layer, _, part = name.rpartition(".")
                if layer in layers and part != "bias":
                    total += file.get_tensor(name).nbytes
    return total


def divergence(model, ids, expected):
    found = model(ids).logits.log_softmax(-1)
    return float((expected.exp() * (expected - found)).sum(-1).mean())


def claim(folder, arguments):
    """Results are reused only for the model and the calibration text that they came from."""
    folder.mkdir(parents=True, exist_ok=True)
    record, inputs = folder / "inputs.txt", f"{arguments.model} on {arguments.text or 'samples'}"
    if record.exists() and record.read_text() != inputs:
        sys.exit(f"{folder} has results for {record.read_text()}: keep these in another folder")
    record.write_text(inputs)


def fetch(model):
    if Path(model).is_dir():
        return Path(model)
    wanted = ["model*.safetensors*", "*config.json", "tokenizer.*", "vocab.json", "merges.txt"]
    return Path(huggingface_hub.snapshot_download(model, allow_patterns=wanted))


@torch.no_grad()
def main(arguments, folder):
    claim(folder, arguments)
    source = fetch(arguments.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    original = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    layers = {
        name: layer.weight.numel()
        for name, layer in original.named_modules()
        if isinstance(layer, torch.nn.Linear) and layer is not original.get_output_embeddings()
    }
    if {*arguments.rows} & {*CALIBRATED, *GGUF} and not (folder / "windows.json").exists():
        text = arguments.text
        windows = spread_windows(text, tokenizer) if text else sampled_windows(original, tokenizer)
        (folder / "windows.txt").write_text("".join(tokenizer.batch_decode(windows)))
        (folder / "windows.json").write_text(json.dumps(windows))
    texts = [
        tokenizer(path.read_text()[: 20 * TOKENS]).input_ids[:TOKENS] for path in arguments.texts
    ]
    texts = [torch.tensor(ids).view(-1, WINDOW) for ids in texts]
    texts = [(ids, original(ids).logits.log_softmax(-1)) for ids in texts]

    titles = "".join(f"{'KL: ' + path.stem[:10]:>15} x plain" for path in arguments.texts)
    print(f"{'':22}  bits{titles}  seconds  CPU s")
    plain = None
    for row in dict.fromkeys(["plain", *arguments.rows]):
        out = folder / row
        seconds, cpu = quantize(row, source, out, arguments)
        model = fp8kit.torch.load(out, activations="--static" in OURS.get(row, ""))
        for get in ("get_input_embeddings", "get_output_embeddings"):
            if not torch.equal(getattr(model, get)().weight, getattr(original, get)().weight):
                sys.exit(f"{row} changed the embedding or the head")
        found = [divergence(model, *text) for text in texts]
        plain = plain or found
        bits = 8 * stored_bytes(out, layers) / sum(layers.values())
        kl = "".join(f"{x:15.4f} {x / y:7.3f}" for x, y in zip(found, plain, strict=True))
        print(f"{row:22} {bits:5.3f}{kl} {seconds:8.0f} {cpu:6.0f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("python", help="an interpreter that has the peers")
    parser.add_argument("texts", type=Path, nargs="+", help=f"files of {TOKENS} tokens or more")
    parser.add_argument(
        "--rows", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help=", ".join(ROWS)
    )
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the Hub")
    parser.add_argument("--text", type=Path, help="a file to calibrate on")
    parser.add_argument("--keep", type=Path, help="a folder for outputs; the peers' are reused")
    arguments = parser.parse_args()
    if arguments.text and any(map(arguments.text.samefile, arguments.texts)):
        parser.error("--text must not be one of the texts that are scored")
    if {*arguments.rows} & {*GGUF} and not {"LLAMA_CPP", "LLAMA_CPP_BIN"} <= {*os.environ}:
        parser.error("llama.cpp's rows need LLAMA_CPP and LLAMA_CPP_BIN")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments, arguments.keep or Path(scratch))
