"""A limit on a result's size, and the choice of options that does the least damage within it."""

import math
import numbers
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np

_MOST_KEPT = 2048
_SIZE = re.compile(
    r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i)?)?b\s*|\s*(\d+)(?:\.0)?\s*", re.IGNORECASE
)


class Budget(NamedTuple):
    """Exactly one of these is given.

    Attributes:
        bits: For each weight of the linear layers, with their scales.
        size: The bytes of all files.
    """

    bits: float | None
    size: int | None

    @staticmethod
    def of(bits: float | None, size: float | str | None) -> "Budget | None":
        """The budget that a user's arguments give, if they give one."""
        if bits is not None and size is not None:
            raise ValueError("`bits` and `size` are two ways to state one budget: give only one")
        if bits is None:
            return None if size is None else Budget(None, _parsed_size(size))
        if isinstance(bits, bool) or not isinstance(bits, numbers.Real) or not 0 < bits < math.inf:
            raise ValueError(f"`bits` must be a positive number, such as 5 or 5.5; got {bits!r}")
        return Budget(float(bits), None)


def _parsed_size(size: float | str) -> int:
    """A unit such as G is refused, since some programs mean GB by it and others GiB."""
    if not (found := _SIZE.fullmatch(str(size))):
        raise ValueError(
            f"`size` must be a whole number of bytes, or have a unit as in 12GB, 7.5GiB or 800MB; "
            f"got {size!r}"
        )
    number, prefix, binary, plain = found.groups()
    power = " kmgt".index((prefix or " ").lower())
    return int(Decimal(number or plain) * (1024 if binary else 1000) ** power)


class Option(NamedTuple):
    """One way to store a group of layers. `scheme` is None if they stay wide."""

    scheme: str | None
    nbytes: int
    damage: float


def least_damage(menus: Mapping[str, Sequence[Option]], room: int) -> dict[str, Option] | None:
    """An option from each menu, with at most `room` bytes in all, or None if none are so small.

    Menu by menu, it keeps the choices so far that no smaller one beats. Of those with nearly the
    same size it keeps only the best, which bounds the time, and may lose a little.
    """
    least = {key: min(option.nbytes for option in menu) for key, menu in menus.items()}
    if (spare := room - sum(least.values())) < 0:
        return None
    sizes, damages, kept = np.zeros(1, np.int64), np.zeros(1), []
    for key, menu in menus.items():
        sizes = np.add.outer(sizes, [option.nbytes - least[key] for option in menu]).ravel()
        damages = np.add.outer(damages, [option.damage for option in menu]).ravel()
        order = np.lexsort((damages, sizes))
        order = order[sizes[order] <= spare]
        order = order[np.diff(np.minimum.accumulate(damages[order]), prepend=np.inf) < 0]
        order = order[np.diff(sizes[order] // (spare // _MOST_KEPT + 1), append=-1) != 0]
        sizes, damages = sizes[order], damages[order]
        kept.append(order)
    chosen, place = {}, -1
    for (key, menu), order in reversed(list(zip(menus.items(), kept, strict=True))):
        place, number = divmod(int(order[place]), len(menu))
        chosen[key] = menu[number]
    return chosen
