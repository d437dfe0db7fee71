"""`dequantize`: any dialect back to a plain checkpoint."""

from collections.abc import Sequence
from typing import get_args

from fp8kit._spec.options import require_choice
from fp8kit._spec.spellings import type_name
from fp8kit.checkpoint._checks import values
from fp8kit.checkpoint._dialects.parse import parse
from fp8kit.checkpoint._files import Location, ModelDtype, PathLike, load
from fp8kit.checkpoint._results import CheckpointError, Summary
from fp8kit.checkpoint._writing import gate
from fp8kit.checkpoint._writing.dequantization import plan_dequantization
from fp8kit.checkpoint._writing.evidence import Evidence
from fp8kit.checkpoint._writing.output import assemble, out_path
from fp8kit.checkpoint._writing.run import Progress, run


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
    force: bool = False,
    overwrite: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Summary:
    """Write an FP8 or FP4 checkpoint of any dialect as a plain one, without scales or markers.

    Experts go back into stacks where the plain model needs that, as Llama 4 and Gemma 4 do.
    Each scaled weight becomes `element * scale`, as in `fp8kit.dequantize`. No other tensor loses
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
    if not force:
        parsed.require_model()
    model = parsed.source
    changed = [*parsed.layers, *(tensor.name for tensor in parsed.unscaled)]
    if not changed:
        raise CheckpointError(f"there is nothing to dequantize: {model.path} has no FP8 tensor")
    warnings = values.require_finite_scales(parsed)
    gate.inspect_source(parsed)
    steps, review = plan_dequantization(parsed, wide)
    if review.faults and not force:
        raise gate.refusal(review.faults, ())
    output = assemble(
        model,
        target,
        None,
        {"command": "dequantize", "dtype": wide},
        ((step.source, [step]) for step in steps),
        review.config,
        dict.fromkeys(changed),
        {},
        force,
        Evidence(review.verdicts),
    )
    findings = warnings + review.findings
    return run(
        output,
        findings,
        dry_run=dry_run,
        overwrite=overwrite,
        scheduler=scheduler,
        progress=progress,
    )
