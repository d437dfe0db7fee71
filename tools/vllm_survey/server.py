"""Runs vLLM's own loading code on headers alone, in vLLM's environment, for `rehearsal.py`.

Each line of input is a JSON request, with a `config` and `tensors`, and each line of output its
answer. A request without them asks which model types vLLM refuses.
An empty line ends an architecture. Each architecture gets a forked process, so that vLLM
is imported once and what one model class changes does not reach the next.
"""

import contextlib
import gc
import json
import os
import sys
import tempfile
import traceback
import types
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO
from unittest import mock

from vllm_survey import stand_ins

_EXPERT_NAMES = "ckpt_gate_proj_name", "ckpt_up_proj_name", "ckpt_down_proj_name"
_WARM_UP = {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "num_hidden_layers": 1,
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"},
}


def build(settings: dict[str, Any], scratch: Path, stack: contextlib.ExitStack) -> Any:
    """The model for a config.json. Its configuration stays the current one until `stack` ends."""
    import torch
    from vllm import config as configs
    from vllm.distributed import model_parallel_is_initialized
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.model_executor.models import ModelRegistry
    from vllm.utils.torch_utils import set_default_torch_dtype

    from vllm_survey.tracing import StayOnMeta, Trace

    # Given a class, the registry does not start another Python to inspect it.
    architecture = settings["architectures"][0]
    generic = [name for name in ModelRegistry.models if name.startswith("Transformers")]
    for name in [architecture] if architecture in ModelRegistry.models else generic:
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "config.json").write_text(json.dumps(settings))
    # A released base model is served for its embeddings, which files beside its config say.
    is_base = architecture.endswith("Model") and not architecture.endswith("HeadModel")
    config = configs.VllmConfig(
        model_config=configs.ModelConfig(
            str(folder),
            runner="pooling" if is_base else "auto",
            skip_tokenizer_init=True,
            dtype="bfloat16",
            enforce_eager=True,
        ),
        device_config=configs.DeviceConfig("cuda"),
        compilation_config=configs.CompilationConfig(mode=0),
    )
    stack.enter_context(configs.set_current_vllm_config(config))
    stack.enter_context(set_default_torch_dtype(torch.bfloat16))
    if not model_parallel_is_initialized():
        stand_ins.start_process_group(scratch)
    with torch.device("meta"), StayOnMeta(Trace()):
        return initialize_model(config)


def load(model: Any, headers: dict[str, Any]) -> dict[str, Any]:
    """Load the tensors, if there are any, and say what each parameter was filled with."""
    import torch

    from vllm_survey.tracing import StayOnMeta, Trace

    trace = Trace()
    tensors = [
        (name, trace.stored(name, getattr(torch, dtype), shape))
        for name, (dtype, shape) in sorted(headers.items())
    ]
    if tensors:
        with torch.no_grad(), StayOnMeta(trace), trace:
            model.load_weights(iter(tensors))
    parameters = {}
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if (writes := trace.own_writes(tensor)) or isinstance(tensor, torch.nn.Parameter):
            owner = model.get_submodule(name.rpartition(".")[0])
            parameters[name] = {
                "dtype": str(tensor.dtype).removeprefix("torch."),
                "ndim": tensor.ndim,
                "size": tensor.numel(),
                "writes": [(sorted(w.names), w.offset, w.count) for w in writes],
                "prefix": getattr(owner, "prefix", None) or getattr(owner, "layer_name", ""),
                "matrices": [getattr(owner, key) for key in _EXPERT_NAMES if hasattr(owner, key)],
                "is_table": hasattr(owner, "num_embeddings"),
                "outputs": len(getattr(owner, "output_partition_sizes", [0])),
                "unused": _is_unused(name, owner),
            }
    return parameters


def _is_unused(name: str, owner: Any) -> bool:
    """NVFP4 experts get parameters for their inputs' scales even if those inputs stay wide."""
    method = getattr(owner, "quant_method", None)
    return name.endswith("input_global_scale") and getattr(method, "use_a16", False) is True


def refused_model_types() -> Iterator[str]:
    """Those for which vLLM, where it has no class, does not try to run transformers' own."""
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES
    from vllm.model_executor.models import ModelRegistry

    for model_type in MODEL_MAPPING_NAMES:
        config = mock.Mock(trust_remote_code=False, model_impl="auto")
        config.hf_config = types.SimpleNamespace(model_type=model_type)
        with contextlib.suppress(Exception):  # a class that cannot be imported here is not judged
            if ModelRegistry._try_resolve_transformers("", config) is None:
                yield model_type


def answer_to(request: dict[str, Any], scratch: Path) -> dict[str, Any]:
    if "config" not in request:
        return {"refused": sorted(refused_model_types())}
    try:
        with contextlib.ExitStack() as stack:
            model = build(request["config"], scratch, stack)
            return {"parameters": load(model, request["tensors"])}
    except Exception as error:
        frames = reversed(traceback.extract_tb(error.__traceback__)[-9:])
        where = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        message = " ".join(str(error).split())[:200]
        return {"error": f"{type(error).__name__}: {message} ({where})"}


def serve_architecture(first: str, requests: TextIO, answers: TextIO, scratch: Path) -> None:
    line = first
    while line.strip():
        print(json.dumps(answer_to(json.loads(line), scratch)), file=answers, flush=True)
        line = requests.readline()


def main(scratch: Path) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what vLLM prints must not be taken for an answer
    warnings.simplefilter("ignore")
    stand_ins.install(scratch)
    import vllm
    import vllm.model_executor.models.llama
    import vllm.model_executor.models.qwen2_vl
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.model_executor.models import ModelRegistry

    get_quantization_config("fp8")  # imports them all
    # What the first model imports and caches is then there for every child.
    answer_to({"config": _WARM_UP, "tensors": {}}, scratch)
    stand_ins.stop_process_group()
    gc.freeze()
    about = {"version": vllm.__version__, "architectures": sorted(ModelRegistry.models)}
    print(json.dumps(about), file=answers, flush=True)
    while line := sys.stdin.readline():
        if not (child := os.fork()):
            serve_architecture(line, sys.stdin, answers, scratch)
            os._exit(0)
        died = {"error": "the process died"}
        print(json.dumps(died if os.waitpid(child, 0)[1] else {}), file=answers, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
    os._exit(0)  # Triton would list the frozen objects as leaks
