"""The report's chart of divergence against size."""

import itertools
import math
from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, StrMethodFormatter

from fp8kit.torch._evaluation.report_histogram import COLOURS, GREY, as_url
from fp8kit.torch._evaluation.results import Evaluation, SchemeCost

# The mixes' labels lie on either side of the line in turn, as the first two are close.
_SIDES = ((4, 3), "left", "bottom"), ((-3, -4), "right", "top")


def size_chart(evaluation: Evaluation) -> str | None:
    """An SVG image as a data URL, unless fewer than two figures can be drawn."""
    points = dict(evaluation.schemes)
    if evaluation.with_skip:
        points[f"{evaluation.scheme} with {len(evaluation.skip)} skipped"] = evaluation.with_skip
    if evaluation.floor:
        points["original in bfloat16"] = evaluation.floor
    mixes, points = (
        {ascii(name)[1:-1]: cost for name, cost in costs.items() if 0 < cost.kl < math.inf}
        for costs in (evaluation.mixes, points)
    )
    if len(mixes) + len(points) < 2:
        return None
    return as_url(_figure(mixes, points, evaluation.measure))


def _figure(
    mixes: Mapping[str, SchemeCost], points: Mapping[str, SchemeCost], measure: str
) -> Figure:
    figure = Figure(figsize=(10, 3.3))
    axes = figure.add_axes((0.08, 0.09, 0.68, 0.88))
    if mixes:
        sizes, kls = zip(*((cost.size, cost.kl) for cost in mixes.values()), strict=True)
        axes.plot(sizes, kls, ".-", color=COLOURS["weights"], label="mixes, rounded plainly")
    for (name, cost), (offset, across, up) in zip(mixes.items(), itertools.cycle(_SIDES)):
        place = cost.size, cost.kl
        axes.annotate(name, place, offset, textcoords="offset points", ha=across, va=up, size=9)
    for (name, cost), marker in zip(points.items(), itertools.cycle("os^Dv<>PX")):
        axes.plot(cost.size, cost.kl, marker, label=name, fillstyle="none", markeredgewidth=1.5)
    axes.set(yscale="log", ylabel=measure)
    axes.margins(0.08, 0.12)
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(color="#e1e5eb")
    axes.tick_params(which="both", length=0, labelsize=9, labelcolor=GREY)
    axes.spines[:].set_color("#c9cfd8")
    legend = axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a format's name may hold a $
    return figure
