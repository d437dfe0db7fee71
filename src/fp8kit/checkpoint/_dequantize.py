"""`dequantize`: any dialect back to a plain checkpoint."""

from collections.abc import Sequence
from typing import get_args

from fp8kit._spec.format import Format
from fp8kit._spec.options import require_choice
from fp8kit._spec.spellings import type_name
from fp8kit.checkpoint._checks import values
from fp8kit.checkpoint._dialects.fp8 import EXPERT_DTYPE
from fp8kit.checkpoint._dialects.parse import Layer, parse
from fp8kit.checkpoint._files import FileTensor, Location, ModelDtype, PathLike, load, planned
from fp8kit.checkpoint._model.experts import stacks_to_restore
from fp8kit.checkpoint._results import CheckpointError, Summary
from fp8kit.checkpoint._writing.plan import assemble, out_path
from fp8kit.checkpoint._writing.restack import Restack
from fp8kit.checkpoint._writing.run import Progress, run
from fp8kit.checkpoint._writing.steps import Dequantize, Step


def dequantize(
    source: PathLike,
    out: PathLike,
    *,
    dtype: ModelDtype = "bfloat16",
    revision: str | None = None,
    subfolder: str | None = None,
    file: str | None = None,
    copy: str | Sequence[str] = (),
    dry_run: bool = False,
    overwrite: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Summary:
    """Write an FP8 checkpoint of any dialect as a plain one, without scales or markers.

    Experts go back into stacks where the plain model needs that, as Llama 4 does.
    Each FP8 weight becomes `element * scale`, as in `fp8kit.dequantize`. No other tensor loses
    precision: those of 16 bits are widened for `"float32"`, and the rest are copied. A missing,
    misshapen or non-finite scale raises `CheckpointError`, as does a weight beyond the range of
    `"float16"`. `out` is a folder or a `.safetensors` file; other arguments are as for `quantize`.

    >>> import tempfile, fp8kit, fp8kit.checkpoint as checkpoint
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     checkpoint.save(f"{folder}/a.safetensors", {"w": fp8kit.quantize([[896.0, 3.0]])})
    ...     _ = dequantize(f"{folder}/a.safetensors", f"{folder}/b.safetensors", dtype="float32")
    ...     checkpoint.open(f"{folder}/b.safetensors")["w"].tolist()
    [[896.0, 3.0]]
    """
    wide = type_name(dtype) or repr(dtype)
    require_choice("dtype", wide, get_args(ModelDtype))
    target = out_path(out)
    model = load(Location(source, revision, subfolder, file, copy))
    parsed = parse(model).require_values()
    model = parsed.source
    changed = [*parsed.layers, *(tensor.name for tensor in parsed.unscaled)]
    if not changed:
        raise CheckpointError(f"there is nothing to dequantize: {model.path} has no FP8 tensor")
    warnings = values.require_finite_scales(parsed)

    def step_for(tensor: FileTensor) -> Step:
        result = planned(tensor.name, wide, tensor.shape)
        if layer := parsed.layers.get(tensor.name):
            if layer.transposed:
                return _transposing(layer, result)
            return Dequantize(layer.weight, result, layer.scale, layer.scheme, layer.factor)
        tensor = parsed.plain[tensor.name]
        narrow = wide == "float32" and tensor.element in ("bfloat16", "float16")
        return Step(tensor, result if narrow or isinstance(tensor.element, Format) else tensor)

    config = None if model.config is None else model.plain_config
    if config is not None and not model.in_mistrals_form:
        config.pop(EXPERT_DTYPE, None)
        config.setdefault("torch_dtype" if "torch_dtype" in config else "dtype", wide)
        for place in (config, config.get("text_config")):
            if isinstance(place, dict):
                place |= {key: wide for key in ("dtype", "torch_dtype") if key in place}
    wanted = parsed.layers.keys() | parsed.plain.keys()
    steps = {name: step_for(tensor) for name, tensor in model.tensors.items() if name in wanted}
    for stack in stacks_to_restore(model, {name: step.result for name, step in steps.items()}):
        parts = [[steps.pop(matrix.name) for matrix in expert] for expert in stack.experts]
        result = planned(stack.name, parts[0][0].result.element, stack.shape)
        steps[stack.name] = Restack(parts[0][0].source, result, parts)
    plan = assemble(
        model,
        target,
        None,
        {"command": "dequantize", "dtype": wide},
        ((step.source, [step]) for step in steps.values()),
        config,
        changed,
        {},
    )
    findings = warnings + plan.review()
    return run(
        plan, findings, dry_run=dry_run, overwrite=overwrite, scheduler=scheduler, progress=progress
    )


def _transposing(layer: Layer, result: FileTensor) -> Step:
    """For a stack whose matrices the plain model holds as [in, out]."""
    count, rows, columns = result.shape
    parts: list[list[Step]] = [
        [Dequantize(layer.weight.matrix(n), result.matrix(n), layer.scale.matrix(n), layer.scheme)]
        for n in range(count)
    ]
    return Restack(layer.weight, result._replace(shape=(count, columns, rows)), parts)
