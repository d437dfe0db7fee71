"""`System`, and how to get one."""

import itertools
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from fp8kit._backends.libraries import adopt
from fp8kit._spec.cast import Overflow, Rounding, make_cast
from fp8kit._spec.format import Format, FormatLike
from fp8kit._spec.options import require_choice
from fp8kit.compilers.systems._codes import codes_of, host_copy
from fp8kit.compilers.systems._table import SYSTEMS, Rule, Version


@dataclass(frozen=True, repr=False)
class System:
    """The casts of one version of one system. `get` makes them.

    Attributes:
        name: One of `names()`.
        version: ONNX's opset or torch's minor release, as text. None for the other systems.

    >>> get("torch", "2.12.1+cpu")
    systems.get('torch', '2.12')
    """

    __module__ = "fp8kit.compilers.systems"

    name: str
    version: str | None

    def __post_init__(self) -> None:
        object.__setattr__(self, "version", _known_version(self.name, self.version))

    @property
    def formats(self) -> tuple[Format, ...]:
        """The formats that it casts to.

        >>> [format.name for format in get("spirv").formats]
        ['float8_e4m3fn', 'float8_e5m2']
        """
        return tuple(dict.fromkeys(Format.of(f) for rule in self._rules for f in rule.formats))

    def modes(self, format: FormatLike) -> tuple[tuple[Rounding, Overflow], ...]:
        """Each rounding and overflow that it has for a format, with the default first.

        >>> get("onnx", 19).modes("e4m3fnuz")
        (('nearest_even', 'propagate'), ('nearest_even', 'nonfinite'))
        """
        return tuple(self._modes(Format.of(format)))

    def cast(
        self,
        x: Any,
        format: FormatLike,
        *,
        rounding: Rounding | None = None,
        overflow: Overflow | None = None,
        seed: int | None = None,
    ) -> npt.NDArray[np.uint8]:
        """The bytes that this system makes of each value, as a NumPy array of uint8.

        NaN, Inf, zero and negative values give the system's own bytes. A format or a mode that it
        lacks raises `ValueError`, as does NaN where neither it nor the format has a result.

        Args:
            x: A NumPy, torch or JAX array on any device, a list or a number.
            format: A format, by any of its names.
            rounding: As in `fp8kit.cast`. By default, the system's for this format.
            overflow: The same.
            seed: For SYCL's stochastic rounding. SYCL leaves the generator open, so the random
                bits are fp8kit's, and only the distribution is a device's.

        >>> get("sycl").cast([1.0, 1e9, float("nan")], "fp8_e5m2").tolist()
        [60, 123, 127]
        """
        format, source = Format.of(format), adopt(x)
        modes = self._modes(format)
        rounding = self._choose("rounding", rounding, (r for r, _ in modes), format)
        overflow = self._choose(
            "overflow", overflow, (o for r, o in modes if r == rounding), format
        )
        rules = modes[rounding, overflow]
        rule = next((r for r in rules if not r.sources or source.element in r.sources), None)
        if rule is None:
            known = " and ".join(name for each in rules for name in each.sources)
            raise ValueError(
                f"{self} has {rounding} rounding to {format} only from {known}; "
                f"got {source.element}"
            )
        values = host_copy(source)
        with np.errstate(all="ignore"):  # overflow and signalling NaNs are part of the job
            if isinstance(source.element, Format) or source.element in SYSTEMS[self.name].narrows:
                values = values.astype(np.float32)
            codes = codes_of(values, rule, make_cast(format, rounding, overflow), seed)
        return codes.reshape(source.array.shape)

    def __str__(self) -> str:
        return f"{self.name} {self.version}" if self.version else self.name

    def __repr__(self) -> str:
        return f"systems.get({self.name!r}{f', {self.version!r}' if self.version else ''})"

    @property
    def _rules(self) -> list[Rule]:
        at = tuple(map(int, self.version.split("."))) if self.version else ()
        return [rule for rule in SYSTEMS[self.name].rules if rule.since <= at <= (rule.until or at)]

    def _modes(self, format: Format) -> dict[tuple[Rounding, Overflow], list[Rule]]:
        if format not in self.formats:
            known = ", ".join(each.name for each in self.formats)
            raise ValueError(f"{self} has no cast to {format}; it has {known}")
        modes: dict[tuple[Rounding, Overflow], list[Rule]] = {}
        for rule in self._rules:
            if format in map(Format.of, rule.formats):
                for mode in itertools.product(rule.roundings, rule.overflows):
                    modes.setdefault(mode, []).append(rule)
        return modes

    def _choose(self, option: str, given: Any, offered: Iterable[str], format: Format) -> Any:
        choices = list(dict.fromkeys(offered))
        if given is not None and given not in choices:
            known = ", ".join(map(repr, choices))
            raise ValueError(f"{self} has no {option}={given!r} for {format}; it has {known}")
        return given or choices[0]


def names() -> tuple[str, ...]:
    """The systems that `get` knows.

    >>> names()
    ('sycl', 'cuda', 'spirv', 'onnx', 'torch')
    """
    return tuple(SYSTEMS)


def get(name: str, version: int | str | None = None) -> System:
    """A system by name. A version whose casts are not known raises `ValueError`.

    A torch that is newer than any known gets the newest rules, with a warning.

    Args:
        name: One of `names()`.
        version: An ONNX opset, or a torch version such as `"2.12"` or `torch.__version__`. By
            default the newest that is known, whatever is installed. The others take none.

    >>> [get("torch", version).cast(500.0, "e4m3fn").item() for version in ("2.12", "2.13")]
    [127, 126]
    """
    return System(name, version)  # type: ignore[arg-type]


def _known_version(name: str, version: object) -> str | None:
    require_choice("name", name, SYSTEMS)
    known = SYSTEMS[name].versions
    if known is None:
        if version is not None:
            raise ValueError(f"{name} takes no version; got {version!r}")
        return None
    first, last = known
    if version is None:
        return _text(last)
    if isinstance(version, float):  # 2.10 would be 2.1
        raise TypeError(f"version must be a string or an integer; got {version!r}")
    pattern = r"(\d{1,4})" if len(first) == 1 else r"(\d{1,4})\.(\d{1,4})(?:[.+a-z].*)?"
    match = re.fullmatch(pattern, str(version))
    parts = tuple(map(int, match.groups())) if match else ()
    if name == "torch" and parts > last:
        message = (
            f"the casts of torch are known up to {_text(last)}, whose rules stand in for {version}"
        )
        warnings.warn(message, stacklevel=5)
        return _text(last)
    if not first <= parts <= last:
        raise ValueError(
            f"the casts of {name} are known for versions {_text(first)} to {_text(last)}; "
            f"got {version!r}"
        )
    return _text(parts)


def _text(version: Version) -> str:
    return ".".join(map(str, version))
