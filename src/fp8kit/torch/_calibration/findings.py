"""The warnings that calibration adds to those of writing a checkpoint."""

from collections.abc import Iterator, Mapping

from fp8kit.checkpoint import Finding
from fp8kit.checkpoint._planning import Prepared
from fp8kit.torch._calibration.options import Options


def of_options(prepared: Prepared, options: Options, dry_run: bool) -> Iterator[Finding]:
    """Those that need no measurement."""
    place = prepared.plan.source.config_name
    if options.rescale:
        cause = "factors have moved between tensors, so adapters for the original model do not fit"
        remedy = "Merge one with `adapter`, or train it on this result"
        yield Finding("rescaled", place, cause, remedy, "warning")
    if options.budget and dry_run:
        cause = "a dry run measures no layer, so it shows only one of the mixes that fit"
        remedy = "The real run gives more bits to the layers that need them"
        yield Finding("mix-not-chosen", place, cause, remedy, "warning")
    note = None if dry_run else prepared.draft.departure
    if note and not any(finding.code == note.code for finding in prepared.findings):
        own = ", and `fp8kit evaluate --weights-only` gives its own" if note.is_weights_only else ""
        remedy = f"The figures here are a server's{own}"
        yield Finding(note.code, place, note.cause, remedy, "warning")


def of_text(options: Options, used: int, fallbacks: Mapping[str, str]) -> Iterator[Finding]:
    """Where `used` tokens were too few, in all or for some weights."""
    for name, reason in fallbacks.items():
        cause = f"{reason}, so it is rounded from its weights alone"
        remedy = "Its error is that of an uncalibrated layer"
        yield Finding("not-calibrated", name, cause, remedy, "warning")
    if options.text and options.tokens and used < 0.6 * options.tokens:
        cause = f"it has only {used:,} tokens to calibrate on, and `tokens` asks for more"
        yield Finding("short-text", options.text.name, cause, "Give a longer text", "warning")


def no_gain(prepared: Prepared, ours: float, plain: float) -> Finding:
    """That plain rounding is written, as it did better."""
    cause = f"calibration gave {ours:.3g}, and plain rounding {plain:.3g}, on held-out tokens"
    remedy = "The weights are rounded plainly instead. More text, or more varied, may do better"
    return Finding("no-gain", prepared.plan.source.config_name, cause, remedy, "warning")
