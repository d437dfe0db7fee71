"""The report's histograms: scaled magnitudes against a format's range."""

import base64
import io
import math
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from fp8kit._spec.format import Format
from fp8kit.torch._evaluation.results import BINS, LOWEST_BIN

COLOURS = {"weights": "#1d4f9c", "activations": "#c2410c"}
GREY = "#5a6575"
_FLOOR = 1e-8


def histogram(counts: Mapping[str, Sequence[int]], fmt: Format) -> str:
    """An SVG image as a data URL. It holds no names: matplotlib would read `$` as mathematics."""
    return as_url(_figure(counts, fmt))


def as_url(figure: Figure) -> str:
    """A figure as a data URL."""
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "fp8kit"}):  # or else the ids in it are random
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _figure(counts: Mapping[str, Sequence[int]], fmt: Format) -> Figure:
    """The x axis is the base-2 logarithm of the magnitude, and y the base-10 one of the share."""
    figure = Figure(figsize=(4.4, 2.3))
    axes = figure.add_axes((0.115, 0.1, 0.875, 0.73))
    high, normal, smallest = map(math.log2, (fmt.max, fmt.smallest_normal, fmt.smallest_subnormal))
    edges = high + LOWEST_BIN + np.arange(BINS + 1)
    left = max(edges[0], smallest - 10)
    edges = np.maximum(edges, left)
    first = int(np.count_nonzero(edges == left)) - 1
    floor = math.log10(_FLOOR)

    for start, stop, colour in ((normal, high, "#dff1e3"), (smallest, normal, "#fbf0cc")):
        axes.axvspan(max(start, left), max(stop, left), color=colour, linewidth=0)
    # Where a format has no subnormals, the later of two marks at one place wins.
    marks = {smallest: "smallest", normal: "normal", high: "max"}
    for at, name in marks.items():
        if at >= left:
            align = {"smallest": "right", "normal": "left", "max": "center"}[name]
            axes.axvline(at, color=GREY, linewidth=0.6)
            axes.text(
                at,
                0.15,
                f"{name}\n{2**at:.5g}" if at >= 0 else f"{name}\n{2**at:.2g}",
                ha=align,
                va="bottom",
                size=8.5,
                color=GREY,
            )

    for side, bins in counts.items():
        shown = np.array([sum(bins[: first + 1]), *bins[first + 1 :]], float)
        # A bin with a single value in it stays visible, however many values there are.
        heights = np.log10(np.maximum(shown / max(shown.sum(), 1), 2 * _FLOOR))
        heights[shown == 0] = floor
        axes.stairs(heights, edges[first:], baseline=floor, color=COLOURS[side], linewidth=1.5)

    powers = range(8 * math.ceil(left / 8), math.floor(edges[-1]), 8)
    axes.set_xticks(powers, [f"$2^{{{power}}}$" for power in powers])
    axes.set_yticks((0, -2, -4, -6), ("100%", "1%", "0.01%", "1 ppm"))
    axes.set(xlim=(left, edges[-1]), ylim=(floor, 0))
    axes.tick_params(length=0, labelsize=8.5, labelcolor=GREY)
    axes.spines[:].set_color("#c9cfd8")
    return figure
