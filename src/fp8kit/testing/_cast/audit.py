"""`audit_cast`: try a function, infer its modes, and report where it departs from them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from fp8kit._spec.elements import FloatLike, float_of
from fp8kit._spec.format import FormatLike, byte_format
from fp8kit.testing._cast.chance import repeat_casts
from fp8kit.testing._cast.faults import Fault, bias_of, faults_of
from fp8kit.testing._cast.model import IdealCast, best_overflow, best_rounding, refuses_negatives
from fp8kit.testing._cast.report import CastAudit
from fp8kit.testing._cast.subject import AuditedCast, RefusedError
from fp8kit.testing._cast.trials import trial_of


def audit_cast(
    function: Callable[[npt.NDArray[Any]], Any],
    format: FormatLike,
    *,
    sources: Sequence[FloatLike] = ("float32", "float64", "float16", "bfloat16"),
) -> CastAudit:
    """Find how another cast rounds and overflows, and name each way in which it then goes wrong.

    Any NaN is as good as another, and -0 differs from +0. A type on which the function raises is
    left out, and so are NaN, Inf or values out of range if it raises on those: the report says so,
    and counts no fault. A format without NaN is given none.

    Args:
        function: It is called about 35 times for each type, with a one-dimensional NumPy array. It
            returns a NumPy, torch or JAX array of the format, of integer codes or of rounded
            floats.
        format: The format that it is meant to give.
        sources: The float types to try. Name fewer for a function that would misread the others.

    Returns:
        A `CastAudit`, which is true if there is no fault. A fault raises nothing, so write
        `assert audit_cast(function, format)`. A function that takes no type raises `ValueError`.

    >>> import ml_dtypes
    >>> assert audit_cast(lambda x: x.astype(ml_dtypes.float8_e5m2), "e5m2")
    >>> audit = audit_cast(lambda x: x.astype("float16").astype(ml_dtypes.float8_e5m2), "e5m2")
    >>> audit.rounding, audit.overflow, audit.faults
    ('nearest_even', 'nonfinite', ('double rounding',))
    """
    if not callable(function):
        raise TypeError(f"function must be callable; got {type(function).__name__}")
    if not isinstance(sources, list | tuple) or not sources:
        raise ValueError(f"sources must be a list of float types, as ['float32']; got {sources!r}")
    subject = AuditedCast(function, byte_format(format, "audit_cast"))
    names = dict.fromkeys(float_of("each source", source) for source in sources)
    with np.errstate(all="ignore"):  # NaN, Inf and overflow are all part of the job
        return _audit(subject, list(names))


def _audit(subject: AuditedCast, sources: list[str]) -> CastAudit:
    format = subject.format
    trials, draws, refused = [], [], {}
    for source in sources:
        try:
            trial, drawn = trial_of(subject, source), repeat_casts(subject, source)
        except RefusedError as error:
            refused[source] = error
        else:
            trials.append(trial)
            draws.append(drawn)
    if not trials:
        reasons = "; ".join(f"{source}: {error}" for source, error in refused.items())
        cause = refused[sources[0]].__cause__
        raise ValueError(f"the function gave no {format} from any type. {reasons}") from cause

    rounding, rounding_fits = best_rounding(trials, draws, format)
    refuses = refuses_negatives(trials, format)
    if refuses and rounding == "toward_zero":  # the two differ only for negative values
        rounding = "toward_negative"
    overflow, overflow_fits = best_overflow(trials, rounding, format)
    model = IdealCast(format, rounding, overflow, refuses)
    found = [fault for trial in trials for fault in faults_of(trial, model)]
    if rounding == "stochastic":
        found += [fault for drawn in draws for fault in bias_of(drawn)]
    # An example of each fault comes from the first type that shows it.
    faults = _grouped((fault.name, fault) for fault in found)

    verdict = f"FAILED ({', '.join(faults)})" if faults else "ok"
    taken = tuple(trial.source for trial in trials)
    partly = _grouped((trial.refusal, trial.source) for trial in trials if trial.refusal)
    lines = (
        f"{verdict}: {format}, rounding {rounding if rounding_fits else 'unknown'}, "
        f"overflow {overflow if overflow_fits else 'unknown'}",
        *(_describe(each) for each in faults.values()),
        *["every negative value gives NaN, even the tiniest"] * refuses,
        f"tried: {', '.join(taken)}",
        *(f"refused: {source} ({error})" for source, error in refused.items()),
        *(f"refused from {', '.join(types)}: {what}" for what, types in partly.items()),
    )
    return CastAudit(
        rounding if rounding_fits else None,
        overflow if overflow_fits else None,
        {name: each[0].example for name, each in faults.items()},
        taken,
        lines,
    )


def _grouped(pairs: Iterable[tuple[str, Any]]) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def _describe(faults: Sequence[Fault]) -> str:
    (name, example, remark), *others = faults
    also = f"also from {', '.join(other.example.source for other in others)}" if others else ""
    remarks = "; ".join(filter(None, (remark, also)))
    return (
        f"{name}: {example.source} {example.input!r} gives {example.actual!r}, "
        f"not {example.expected!r}{f' ({remarks})' if remarks else ''}"
    )
