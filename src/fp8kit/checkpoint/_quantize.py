"""`quantize`: a model to an FP8 checkpoint."""

from collections.abc import Iterator, Sequence
from typing import get_args

from fp8kit._spec.messages import as_keywords
from fp8kit._spec.options import require_choice
from fp8kit.checkpoint._dialects.declaration import SchemeName
from fp8kit.checkpoint._dialects.registry import WRITERS, Dialect, writers
from fp8kit.checkpoint._files import PathLike
from fp8kit.checkpoint._results import CheckpointError, Summary, faults_in, refusal
from fp8kit.checkpoint._writing.assignment import (
    Assignment,
    Choice,
    assign,
    folder_choices,
    load_original,
)
from fp8kit.checkpoint._writing.nearest import RoundToNearest
from fp8kit.checkpoint._writing.plan import is_one_file, out_path, plan_quantization
from fp8kit.checkpoint._writing.run import Progress, run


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
    target = out_path(out)
    if dialect is not None:
        require_choice("dialect", dialect, get_args(Dialect))
    writer = WRITERS[dialect] if dialect else writers(one_file=is_one_file(target))[0]
    kind = writer.kinds[0] if scheme is None else scheme
    require_choice("scheme", kind, get_args(SchemeName))
    choice = Choice(kind, writer.name, "none" if weights_only else "dynamic")
    if obstacle := choice.obstacle():
        raise CheckpointError(obstacle)
    patterns = sorted({skip} if isinstance(skip, str) else set(skip))

    remedy = "use `fp8kit convert` for another dialect, or `fp8kit dequantize` first"
    assignment = assign(load_original(source, remedy), choice, patterns)
    plan = plan_quantization(assignment, RoundToNearest(), target)
    findings = plan.review()
    if not force and (faults := faults_in(findings)):
        working = " or ".join(as_keywords(other.options) for other in _alternatives(assignment))
        raise refusal(faults, f"Use {working}" if working else "No scheme or dialect avoids this")
    return run(
        plan, findings, dry_run=dry_run, overwrite=overwrite, scheduler=scheduler, progress=progress
    )


def _alternatives(refused: Assignment) -> Iterator[Choice]:
    """The nearby choices in which no loader's rules find a fault."""
    scheme, dialect, activations = refused.choice
    if WRITERS[dialect].one_file:
        return
    nearby = folder_choices(scheme, activations) + folder_choices(scheme, "none")
    for other in dict.fromkeys(nearby + folder_choices("channel", activations)):
        findings = assign(refused.source, other, refused.skip).review()
        if not any(finding.severity == "fault" or finding.loader for finding in findings):
            yield other
