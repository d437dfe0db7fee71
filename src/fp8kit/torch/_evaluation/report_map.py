"""The report's map: each layer's share of the damage, by depth and kind."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping

from fp8kit._spec.messages import and_more
from fp8kit.torch._evaluation.report_markup import escape, percent

_COLUMNS = 64  # a deeper model goes on in a second band
_SHADES = (100, 82, 64, 47, 31, 17, 7)  # each is for half the share of the one before

_Cells = Mapping[tuple[str, str], list[str]]  # the layers of each kind and depth


def layer_map(shares: Mapping[str, Mapping[str, float]], kept: Collection[str]) -> str:
    """One map for each side, weights or activations, from its layers' shares, on one scale."""
    stacks = {side: _stacks(layers) for side, layers in shares.items()}
    totals = (
        sum(shares[side][name] for name in names)
        for side in shares
        for cells in stacks[side].values()
        for names in cells.values()
    )
    top = max(filter(math.isfinite, totals), default=0.0)
    parts = []
    for side, layers in shares.items():
        total = percent(sum(layers.values()))
        parts.append(
            f'<div class="{side}"><h3>{side.title()} <small>{total} of the damage</small>'
            f'{_key(top)}</h3><div class="scroll">'
        )
        parts += [_bands(stack, cells, layers, top, kept) for stack, cells in stacks[side].items()]
        parts.append("</div></div>")
    return "\n".join(parts)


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
    stack: str, cells: _Cells, shares: Mapping[str, float], top: float, kept: Collection[str]
) -> str:
    kinds = sorted({kind for kind, _ in cells})
    depths = sorted({depth for _, depth in cells}, key=lambda depth: (len(depth), depth))
    width = math.ceil(len(depths) / math.ceil(len(depths) / _COLUMNS))
    rows = []
    for start in range(0, len(depths), width):
        band = depths[start : start + width]
        labels = (escape(d) if width <= 40 or i % 4 == 0 else "" for i, d in enumerate(band))
        rows.append(
            f"<tr><th><b>{escape(stack or 'without a depth')}</b></th>"
            + "".join(f"<th>{label}</th>" for label in labels)
            + "<th></th>" * (16 - width)  # so that a shallow model's cells stay small
            + "</tr>"
        )
        for kind in kinds:
            row = "".join(_cell(cells.get((kind, d), []), shares, top, kept) for d in band)
            rows.append(f'<tr><th title="{escape(kind)}">{escape(kind) or "&nbsp;"}</th>{row}</tr>')
    return '<table class="map">' + "\n".join(rows) + "</table>"


def _cell(names: list[str], shares: Mapping[str, float], top: float, kept: Collection[str]) -> str:
    if not names:
        return "<td></td>"
    share = sum(shares[name] for name in names)
    label = escape(and_more(sorted(names, key=shares.__getitem__, reverse=True)))
    title = f'title="{label}: {percent(share)}"'
    mark = " kept" if any(name in kept for name in names) else ""
    if not math.isfinite(share):
        return f'<td class="unknown{mark}" {title}>?</td>'
    heat = next((shade for i, shade in enumerate(_SHADES) if share > top / 2 ** (i + 1)), 0)
    return f'<td class="heat{mark}" style="--heat:{heat}%" {title}></td>'


def _key(top: float) -> str:
    steps = "".join(
        f'<i class="heat" style="--heat:{_SHADES[i]}%"></i>{percent(top / 2**i)}'
        for i in (6, 4, 2, 0)
    )
    return f'<small class="key">{steps}</small>' if top > 0 else ""
