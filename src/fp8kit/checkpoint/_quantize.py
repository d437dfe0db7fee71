"""`quantize`: a model to an FP8 checkpoint."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from fp8kit._spec import geometry
from fp8kit._spec.format import Format
from fp8kit._spec.options import require_choice
from fp8kit._spec.scheme import Scheme, scheme_of
from fp8kit.checkpoint import _layers, _plan, _structure
from fp8kit.checkpoint._dialects import WRITERS, Dialect
from fp8kit.checkpoint._dialects.declaration import Form
from fp8kit.checkpoint._paths import PathLike
from fp8kit.checkpoint._results import CheckpointError, Summary, refusal
from fp8kit.checkpoint._run import Progress, run
from fp8kit.checkpoint._safetensors import Stored, planned
from fp8kit.checkpoint._selection import select
from fp8kit.checkpoint._source import Source, load
from fp8kit.checkpoint._steps import Quantize, Step
from fp8kit.checkpoint._unstack import unstack

SchemeName = Literal["tensor", "channel", "block", "mxfp8"]

# No dialect but ComfyUI's can name another format, and loaders assume this one.
FORMAT = Format.of("e4m3fn")


class Choice(NamedTuple):
    """What to write. As text, it is the options that say so."""

    scheme: str
    dialect: str
    weights_only: bool

    def __str__(self) -> str:
        return f"--scheme {self.scheme} --dialect {self.dialect}" + " --weights-only" * self[2]

    def obstacle(self) -> str | None:
        """Why the dialect cannot express this, if it cannot."""
        if self.scheme not in (kinds := WRITERS[self.dialect].kinds):
            return (
                f"the {self.dialect} dialect has no {self.scheme} scheme: "
                f"use --scheme {' or '.join(kinds)}, or --dialect compressed-tensors"
            )
        if self.weights_only and self.dialect == "fp8":
            return "the fp8 dialect cannot say --weights-only: use --dialect compressed-tensors"
        return None


def quantize(
    source: PathLike,
    out: PathLike,
    *,
    scheme: SchemeName | None = None,
    dialect: Dialect | None = None,
    skip: str | Sequence[str] = (),
    weights_only: bool = False,
    dry_run: bool = False,
    force: bool = False,
    overwrite: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Summary:
    """Write a model with the weights of its Linear layers in e4m3fn, in bounded memory.

    Embeddings, routers, output heads, towers and projectors are kept as they are. A result that
    would load wrongly is refused with `CheckpointError` before anything is written, and so is a run
    that would quantize nothing. A weight with NaN or Inf ends the run. An interrupted run resumes
    when it is called again, and gives the same bytes.

    Args:
        source: A folder, a safetensors file or a name on the Hub. It is never changed.
        out: A folder, or for ComfyUI a `.safetensors` file.
        scheme: By default `"channel"`; `"block"` for the fp8 dialect and `"tensor"` for ComfyUI.
        dialect: By default `"compressed-tensors"`, or `"comfyui"` if `out` is a file.
        skip: Further modules to keep: globs that match whole parts of a name, or `re:` and a
            regular expression. Layers that loaders fuse with them are kept too.
        weights_only: Tell loaders not to quantize activations.
        dry_run: Plan and check, and write nothing.
        force: Write a result that would load wrongly.
        overwrite: Replace a checkpoint that is already at `out`.
        scheduler: The address of a Dask scheduler whose workers see the same paths.
        progress: Called, from any thread, with the bytes done and their total.

    >>> import tempfile, numpy as np, fp8kit.checkpoint as checkpoint
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     checkpoint.save(f"{folder}/a.safetensors", {"fc.weight": np.ones((4, 8), "float32")})
    ...     quantize(f"{folder}/a.safetensors", f"{folder}/b.safetensors").changed
    ('fc.weight',)
    """
    target = _plan.out_path(out)
    if dialect is None:
        dialect = "comfyui" if _plan.is_one_file(target) else "compressed-tensors"
    require_choice("dialect", dialect, get_args(Dialect))
    kind = WRITERS[dialect].kinds[0] if scheme is None else scheme
    require_choice("scheme", kind, get_args(SchemeName))
    choice = Choice(kind, dialect, bool(weights_only))
    if obstacle := choice.obstacle():
        raise CheckpointError(obstacle)
    patterns = sorted({skip} if isinstance(skip, str) else set(skip))

    model = unstack(load(source))
    require_unquantized(
        model, "use `fp8kit convert` for another dialect, or `fp8kit dequantize` first"
    )
    plan = make_plan(model, target, choice, patterns)
    findings = plan.review()
    if not force and (faults := [finding for finding in findings if finding.severity == "fault"]):
        working = " or ".join(map(str, _alternatives(model, target, choice, patterns)))
        advice = f"Use {working}" if working else "No scheme or dialect avoids this"
        raise refusal(faults, advice)
    return run(
        plan, findings, dry_run=dry_run, overwrite=overwrite, scheduler=scheduler, progress=progress
    )


def require_unquantized(model: Source, remedy: str) -> None:
    """Raise if a checkpoint has FP8 weights, or says that it has."""
    reading = _layers.read(model)
    if reading.layers or reading.unscaled or reading.dialect not in ("none", "fp8kit"):
        raise CheckpointError(f"{model.path} is already quantized ({reading.dialect}): {remedy}")


def make_plan(source: Source, out: Path, choice: Choice, skip: list[str]) -> _plan.Plan:
    """All that a run would write."""
    chosen, skipped = select(source, skip)
    if not chosen:
        reasons = ", ".join(dict.fromkeys(skipped.values()))
        why = f"every matrix is skipped ({reasons})" if skipped else "no 2-D tensor is a *.weight"
        raise CheckpointError(f"there is nothing to quantize in {source.path}: {why}")
    writer, preset = WRITERS[choice.dialect], scheme_of(choice.scheme)
    form = Form(preset.block, "none" if choice.weights_only else "dynamic")
    declared = source.setting("dtype", "torch_dtype")

    def steps_for(tensor: Stored) -> list[Step]:
        module = tensor.module
        if chosen.get(module) is not tensor:
            return [Step(tensor, tensor)]
        scheme = preset
        if choice.scheme != "mxfp8":
            own = "float32" if tensor.element == "float64" else tensor.element
            model_type = declared if declared in ("bfloat16", "float16") else own
            scheme = Scheme(FORMAT, form.block, scale_format=writer.scale_type(model_type))
        scale = planned(
            f"{module}.{writer.scale_name(form)}",
            "uint8" if choice.scheme == "mxfp8" else scheme.scale_format,
            geometry.scale_shape(scheme, tensor.shape) if form.block else writer.scalar_shape,
        )
        # ComfyUI fuses nothing, so there each layer keeps its own, closer scale.
        group = (module,) if choice.dialect == "comfyui" else _structure.fused_group(module)
        peers = tuple(chosen[member] for member in group if member in chosen)
        codes = planned(tensor.name, FORMAT, tensor.shape)
        markers = [Step(marker, marker) for marker in writer.markers(module, FORMAT, form)]
        return [Quantize(tensor, codes, scale, scheme, peers), *markers]

    kept = _plan.skip_list(source, (source.tensors[name] for name in skipped))
    return _plan.assemble(
        source,
        out,
        choice.dialect,
        {"command": "quantize", **choice._asdict(), "skip": skip},
        ((tensor, steps_for(tensor)) for tensor in source.tensors.values()),
        _plan.configured(source, writer.config(form, list(chosen), kept)),
        (tensor.name for tensor in chosen.values()),
        skipped,
    )


def _alternatives(source: Source, out: Path, choice: Choice, skip: list[str]) -> Iterator[Choice]:
    """The nearby choices in whose plans no loader's rules find a fault."""
    if choice.dialect == "comfyui":
        return
    nearby = [
        choice._replace(dialect="fp8"),
        choice._replace(dialect="compressed-tensors", weights_only=True),
        choice._replace(scheme="channel", dialect="compressed-tensors"),
    ]
    for other in dict.fromkeys(nearby):
        if other != choice and not other.obstacle():
            findings = make_plan(source, out, other, skip).review()
            if not any(finding.severity == "fault" or finding.loader for finding in findings):
                yield other
