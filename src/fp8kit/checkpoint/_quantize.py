"""`quantize`: a model to an FP8 checkpoint."""

from collections.abc import Iterator, Sequence
from typing import get_args

from fp8kit._spec.messages import as_keywords
from fp8kit._spec.options import require_choice
from fp8kit.checkpoint._checks.headers import refusable
from fp8kit.checkpoint._dialects.declaration import SchemeName
from fp8kit.checkpoint._dialects.registry import WRITERS, Dialect, writers
from fp8kit.checkpoint._files import PathLike, Source
from fp8kit.checkpoint._results import (
    UNVERIFIED,
    CheckpointError,
    Finding,
    Summary,
    faults_in,
    refusal,
)
from fp8kit.checkpoint._writing.assignment import (
    Assignment,
    Choice,
    Wishes,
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
    include: str | Sequence[str] = (),
    weights_only: bool = False,
    rehearse: bool = False,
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
        dialect: By default `"compressed-tensors"`, or `"comfyui"` if `out` is a file. If the
            default would not load and another dialect would, that is used, with a warning.
        skip: Further modules to keep: globs that match whole parts of a name, or `re:` and a
            regular expression. Layers that loaders fuse with them are kept too.
        include: Patterns, as for `skip`, for matrices to quantize that would be kept by default.
        weights_only: Tell loaders not to quantize activations.
        rehearse: Run the installed transformers on the result's headers before anything is written.
            This is done unasked for an architecture that fp8kit does not know.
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
    wishes = Wishes(
        *(sorted({each} if isinstance(each, str) else set(each)) for each in (skip, include))
    )

    remedy = "use `fp8kit convert` for another dialect, or `fp8kit dequantize` first"
    model = load_original(source, remedy, rehearse)
    assignment = assign(model, choice, wishes)
    findings = assignment.review()
    if (faults := faults_in(findings)) and dialect is None and not (writer.one_file or force):
        for other, found in _working(model, _other_dialects(choice, scheme), wishes):
            cause = f"the {choice.dialect} dialect would not work, as {faults[0].cause}"
            remedy = f"{as_keywords(other.choice.options)} is used instead"
            chosen = Finding("dialect-chosen", faults[0].tensor, cause, remedy, "warning")
            assignment, findings = other, [chosen, *found]
            break
    plan = plan_quantization(assignment, RoundToNearest(), target)
    if not force and (faults := refusable(findings)):
        clean = (
            as_keywords(other.choice.options)
            for other, found in _working(model, _nearby(choice), wishes)
            if not any(f.loader and f.code != UNVERIFIED for f in found)
        )
        working = " or ".join(clean)
        raise refusal(faults, f"Use {working}" if working else "No scheme or dialect avoids this")
    findings += assignment.wide_share()
    return run(
        plan, findings, dry_run=dry_run, overwrite=overwrite, scheduler=scheduler, progress=progress
    )


def _other_dialects(usual: Choice, scheme: str | None) -> list[Choice]:
    """What else fits the user's options, in the order of preference."""
    others = (writer for writer in writers(one_file=False) if writer.name != usual.dialect)
    choices = [
        Choice(kind, writer.name, usual.activations)
        for writer in others
        for kind in ((scheme,) if scheme else writer.kinds[:2])
    ]
    return [choice for choice in choices if not choice.obstacle()]


def _nearby(refused: Choice) -> list[Choice]:
    """What to suggest in place of a choice."""
    scheme, dialect, activations = refused
    nearby = folder_choices(scheme, activations) + folder_choices(scheme, "none")
    nearby += folder_choices("channel", activations) + folder_choices("tensor", activations)[1:]
    return [] if WRITERS[dialect].one_file else list(dict.fromkeys(nearby))


def _working(
    model: Source, choices: list[Choice], wishes: Wishes
) -> Iterator[tuple[Assignment, list[Finding]]]:
    """Those of the choices whose results have no fault, each with its warnings."""
    for choice in choices:
        try:
            assignment = assign(model, choice, wishes)
        except CheckpointError:  # in that dialect, nothing is left to quantize
            continue
        if not faults_in(findings := assignment.review()):
            yield assignment, findings
