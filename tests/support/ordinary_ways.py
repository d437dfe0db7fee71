"""The ways in which people run a model, each from its folder and with the default arguments.

compressed-tensors multiplies the scales in at the first call of the whole model, so each way loads
the model afresh. Activations are left wide, so that outputs can be compared closely.
"""

import inspect
import json

import numpy as np
import torch
import transformers
from compressed_tensors.quantization import disable_quantization

from support import language_models, real_loads, tiny

TEXTS = ["a short text", "and another"]
DTYPES = ["bfloat16", "float16", "float32", "undeclared"]
_TASKS = {"CausalLM": "text-generation", "MaskedLM": "fill-mask", "Model": "feature-extraction"}
_TASKS |= {"SequenceClassification": "text-classification", "TokenClassification": "ner"}


def save(model, folder, dtype):
    """The model in one of `DTYPES`, with a tokenizer. Undeclared types are float32 in the files."""
    model.to(getattr(torch, dtype, torch.float32)).save_pretrained(folder)
    if dtype == "undeclared":
        config = json.loads((folder / "config.json").read_text(), object_hook=_without_dtype)
        (folder / "config.json").write_text(json.dumps(config))
    return language_models.save_tokenizer(folder, pad_token="!", mask_token="#")


def _without_dtype(settings):
    return {key: value for key, value in settings.items() if key != "dtype"}


def _wide_inputs(model):
    return model.apply(disable_quantization)


def _loaded(kind, folder):
    return _wide_inputs(real_loads.load(kind, folder)[0])


def forward(kind, folder):
    model = _loaded(kind, folder)
    return real_loads.output(model, tiny.inputs(model))


def generate(kind, folder):
    return real_loads.generated(_loaded(kind, folder))


def _features(method):
    def way(kind, folder):
        model = _loaded(kind, folder)
        function = getattr(model, method)
        given = tiny.inputs(model) | {"pixel_values": tiny.image(model)}
        taken = inspect.signature(function).parameters
        return real_loads.output(function, {k: v for k, v in given.items() if k in taken})

    return way


def pipeline(kind, folder):
    """What the model returns to the pipeline, since its answer may hang on a near tie."""
    run = transformers.pipeline(_task(kind), str(folder))
    outputs = []
    _wide_inputs(run.model).register_forward_hook(lambda *call: outputs.append(call[2][0]))
    torch.manual_seed(0)
    run("a # text", **({"max_new_tokens": 1} if run.task == "text-generation" else {}))
    return outputs[0]


def _task(kind):
    return next((task for end, task in _TASKS.items() if kind.__name__.endswith(end)), None)


def sentence_transformer(kind, folder):
    from sentence_transformers import SentenceTransformer

    torch.manual_seed(0)
    return _wide_inputs(SentenceTransformer(str(folder))).encode(TEXTS, convert_to_tensor=True)


def cross_encoder(kind, folder):
    from sentence_transformers import CrossEncoder

    scores = _wide_inputs(CrossEncoder(str(folder))).predict([TEXTS], activation_fn=lambda x: x)
    return torch.from_numpy(np.float32(scores))


def ways_of(kind):
    """Those that may apply to a class, by name."""
    name, methods = kind.__name__, [m for m in dir(kind) if m.endswith("_features")]
    ways = {"forward": forward} | {m: _features(m) for m in methods if m.startswith("get_")}
    ways |= {"generate": generate} if tiny.generates(kind) else {}
    ways |= {"pipeline": pipeline} if _task(kind) else {}
    if name.endswith(("MaskedLM", "Model")) and not kind.can_generate():
        ways["SentenceTransformer"] = sentence_transformer
    return ways | ({"CrossEncoder": cross_encoder} if "SequenceClass" in name else {})


def assert_runs_like(kind, quantized, plain):
    """Each way that runs the plain model gives its outputs from the quantized one too.

    Returns the names of those ways. A tiny model lacks the inputs or the processor for some.
    """
    ran = []
    for name, way in ways_of(kind).items():
        try:
            wanted = way(kind, plain)
        except Exception:
            continue
        if wanted.isfinite().all() and wanted.any():
            assert real_loads.distance(way(kind, quantized), wanted) < real_loads.BFLOAT16_ERROR, (
                name
            )
            ran.append(name)
    return ran
