"""Plain casts of plain arrays, with all checks and choices made once for each kind of call.

For a few elements, those take several times as long as the conversion.
"""

from collections.abc import Callable
from typing import Any

from fp8kit._backends import choose
from fp8kit._backends.libraries import describe
from fp8kit._backends.native import _core, runtime, settings
from fp8kit._backends.native.calls import plain_cast, report
from fp8kit._backends.protocol import Array
from fp8kit._spec.cast import is_widening, make_cast
from fp8kit._spec.elements import element_of
from fp8kit._spec.format import Format

Caster = Callable[[Array], Array | None]

_MOST_KINDS = 1024
_CASTERS: dict[tuple[Any, ...], Caster | None] = {}


def try_cast(x: Any, to: Any, rounding: Any, overflow: Any) -> Array | None:
    """The result of `cast`, or None if it has to take the general way."""
    try:
        caster = _CASTERS[type(x), x.dtype, type(to), to, rounding, overflow]
    except (KeyError, AttributeError, TypeError):
        return None
    return caster(x) if caster and not choose.forced else None


def remember(x: Any, to: Any, rounding: Any, overflow: Any) -> None:
    """Prepare for more calls like one whose arguments have passed `cast`'s checks."""
    try:
        is_new = (key := (type(x), x.dtype, type(to), to, rounding, overflow)) not in _CASTERS
    except (AttributeError, TypeError):  # a list has no dtype, and some dtypes have no hash
        return
    if is_new and len(_CASTERS) < _MOST_KINDS:
        _CASTERS[key] = _caster(x, to, rounding, overflow)


def _caster(x: Any, to: Any, rounding: Any, overflow: Any) -> Caster | None:
    (_, element, library), result = describe(x), element_of(to)
    if is_widening(element, result, rounding, overflow):
        verb, cast = "decode", plain_cast(Format.of(element))
    else:
        verb, cast = "encode", make_cast(Format.of(result), rounding, overflow)
    room = library.small_results(x, result)
    if room is None or rounding == "stochastic":
        return None
    packed = settings.pack(verb, cast, element, True, result, None)

    def convert(array: Array) -> Array | None:
        if (found := room(array)) is None:
            return None
        made, source, target = found
        if findings := _core.run(runtime.isa, 1, packed, source, target, None, (), None, 0, 0):
            report(findings, element, cast.format)
        return made

    return convert
