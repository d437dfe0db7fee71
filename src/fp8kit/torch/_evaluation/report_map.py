"""The report's map: each layer's share of the damage, by depth and kind."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from fp8kit._spec.messages import and_more

_COLUMNS = 64  # a deeper model goes on in a second band
_SHADES = (100, 82, 64, 47, 31, 17, 7)  # each shade stands for half the share of the one before

_Cells = Mapping[tuple[str, str], list[str]]  # the layers of each kind and depth


class Cell(NamedTuple):
    """The layers of one kind and depth. `heat` is the strength of its colour, in percent."""

    label: str
    share: float
    heat: int
    is_kept: bool


class Band(NamedTuple):
    """Adjacent depths of a stack, with a row of cells for each kind of layer."""

    depths: list[str]
    rows: dict[str, list[Cell | None]]


class LayerMap(NamedTuple):
    """The bands of each stack on each side, and a key from heats to the shares that they mean."""

    sides: dict[str, dict[str, list[Band]]]
    key: dict[int, float]


def layer_map(shares: Mapping[str, Mapping[str, float]], kept: Collection[str]) -> LayerMap:
    """Lay out the layers' shares on each side, weights or activations, on one scale."""
    stacks = {side: _stacks(layers) for side, layers in shares.items()}
    totals = (
        sum(shares[side][name] for name in names)
        for side in shares
        for cells in stacks[side].values()
        for names in cells.values()
    )
    top = max(filter(math.isfinite, totals), default=0.0)
    sides = {
        side: {stack: _bands(cells, layers, top, kept) for stack, cells in stacks[side].items()}
        for side, layers in shares.items()
    }
    return LayerMap(sides, {_SHADES[i]: top / 2**i for i in (6, 4, 2, 0) if top > 0})


def _stacks(names: Collection[str]) -> dict[str, _Cells]:
    """A name's first number is its depth. Later ones count experts, which share a cell."""
    stacks: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(names):
        words = name.split(".")
        at = next((i for i, word in enumerate(words) if word.isdecimal()), None)
        if at is None:
            stacks[""][name, ""].append(name)
        else:
            kind = ".".join("*" if word.isdecimal() else word for word in words[at + 1 :])
            stacks[".".join([*words[:at], "N"])][kind, words[at]].append(name)
    return {stack: stacks[stack] for stack in sorted(stacks, key=lambda stack: not stack)}


def _bands(
    cells: _Cells, shares: Mapping[str, float], top: float, kept: Collection[str]
) -> list[Band]:
    def cell(kind: str, depth: str) -> Cell | None:
        if not (names := cells.get((kind, depth))):
            return None
        share = sum(shares[name] for name in names)
        label = and_more(sorted(names, key=shares.__getitem__, reverse=True))
        heat = next((shade for i, shade in enumerate(_SHADES) if share > top / 2 ** (i + 1)), 0)
        return Cell(label, share, heat, any(name in kept for name in names))

    kinds = sorted({kind for kind, _ in cells})
    depths = sorted({depth for _, depth in cells}, key=lambda depth: (len(depth), depth))
    width = math.ceil(len(depths) / math.ceil(len(depths) / _COLUMNS))
    runs = (depths[start : start + width] for start in range(0, len(depths), width))
    return [Band(run, {kind: [cell(kind, d) for d in run] for kind in kinds}) for run in runs]
