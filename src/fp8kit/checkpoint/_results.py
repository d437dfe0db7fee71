"""What the checkpoint functions return and raise."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from fp8kit._spec.messages import and_more

UNVERIFIED = "unverified"  # the code of a finding that says why a verdict is not known
QUANTIZE_AGAIN = "Quantize the original model again"

Verdict = Literal["loads", "fails", "unverified"]


class CheckpointError(ValueError):
    """A checkpoint cannot be read, or cannot be written so that it loads correctly."""

    __module__ = "fp8kit.checkpoint"


class UnknownMethodError(CheckpointError):
    """A checkpoint is quantized in a way that fp8kit cannot read. Nothing says it is damaged."""

    def __init__(self, message: str, loaders: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.loaders = loaders  # those that it is meant for, if they are not the usual ones


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a checkpoint, or may be.

    Attributes:
        code: A lasting name for the kind of finding, such as `"missing-scale"`.
        tensor: The tensor concerned, or the file where no one tensor is.
        cause: What is wrong, and what comes of it.
        remedy: What to do.
        severity: A `"fault"` means that the checkpoint does not load correctly.
        loader: The loader whose limit this is, or `None` if it holds for all.
        others: In a `Summary`, the further tensors that have a finding of this kind.
    """

    __module__ = "fp8kit.checkpoint"

    code: str
    tensor: str
    cause: str
    remedy: str
    severity: Literal["fault", "warning"] = "fault"
    loader: str | None = None
    others: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `check` found.

    Attributes:
        dialect: `"none"` for a plain checkpoint, and `"unknown"` for an unreadable one.
        schemes: The number of scaled tensors under each scheme.
        sizes: The bytes of tensor data in each type.
        loaders: The loaders whose rules were applied, with the versions that those describe.
        findings: Faults first.
        verdicts: For each of those loaders, `"loads"`, `"fails"` or `"unverified"`. A finding with
            the code `"unverified"` says why that is, and what would settle it.
    """

    __module__ = "fp8kit.checkpoint"

    dialect: str
    schemes: Mapping[str, int]
    sizes: Mapping[str, int]
    loaders: Mapping[str, str]
    findings: tuple[Finding, ...]
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether no finding is a fault."""
        return not faults_in(self.findings)


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What `quantize`, `dequantize` or `convert` wrote, or would write.

    Attributes:
        out: The folder or file.
        dialect: The result's dialect; `"none"` after `dequantize`.
        source_bytes: The size of the source's safetensors files.
        output_bytes: The size of the result's.
        changed: The names of the weights that were quantized, dequantized or converted.
        skipped: The weights that were left unquantized, each with the reason.
        errors: For each quantized weight, `norm(dequantized - original) / norm(original)`.
        warnings: Findings that did not stop the run, one of each kind.
        resumed: How many shards an earlier run had already finished.
        removed: The old files that `overwrite` removed or replaced, by their names in `out`.
        schemes: The name of each quantized weight's scheme.
        survived: For each weight that an adapter updates, the share of the update that is in the
            result: `sum(change * update) / sum(update * update)`. It may be a little over 1.
    """

    __module__ = "fp8kit.checkpoint"

    out: Path
    dialect: str
    source_bytes: int
    output_bytes: int
    changed: tuple[str, ...]
    skipped: Mapping[str, str]
    errors: Mapping[str, float]
    warnings: tuple[Finding, ...]
    resumed: int
    removed: tuple[str, ...] = ()
    schemes: Mapping[str, str] = field(default_factory=dict)
    survived: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "warnings", tuple(merged(self.warnings)))


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding of each kind: the first, with the tensors of the rest as its `others`."""
    kinds: dict[tuple[str | None, ...], list[Finding]] = {}
    for each in findings:
        why = each.remedy if each.code == UNVERIFIED else ""  # that code covers unrelated doubts
        kinds.setdefault((each.severity, each.code, each.loader, why), []).append(each)
    names = (
        (kind[0], [*dict.fromkeys(name for each in kind for name in (each.tensor, *each.others))])
        for kind in kinds.values()
    )
    return [replace(first, others=tuple(tensors[1:])) for first, tensors in names]


def describe(findings: Iterable[Finding]) -> list[str]:
    """A line for each kind of finding, which names its first tensor and counts the others."""
    return [f"{statement(each)} {each.remedy}." for each in merged(findings)]


def statement(finding: Finding) -> str:
    """What is wrong, and where, without the remedy."""
    return f"{and_more([finding.tensor, *finding.others])}: {finding.cause}."


def verdict_of(loader: str, findings: Iterable[Finding]) -> Verdict:
    """What these findings amount to for one loader."""
    own = [finding for finding in findings if finding.loader in (None, loader)]
    if faults_in(own):
        return "fails"
    return "unverified" if any(finding.code == UNVERIFIED for finding in own) else "loads"


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """The verdict on a whole, given those on its parts."""
    order: tuple[Verdict, ...] = ("loads", "unverified", "fails")
    return max(verdicts, key=order.index, default="loads")


def faults_in(findings: Iterable[Finding]) -> list[Finding]:
    """The findings that are not mere warnings."""
    return [finding for finding in findings if finding.severity == "fault"]
