"""An evaluation as one HTML page, which runs no script and fetches nothing.

The page is `report.html.jinja`. This module works out the figures that it shows.
"""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import jinja2

from fp8kit._spec.format import Format
from fp8kit._spec.messages import path_argument
from fp8kit.checkpoint._planning import expanded
from fp8kit.torch._evaluation.report_histogram import COLOURS, histogram
from fp8kit.torch._evaluation.report_map import layer_map
from fp8kit.torch._evaluation.report_sizes import size_chart
from fp8kit.torch._evaluation.results import Evaluation, TensorCost

_LISTED, _CHARTED = 10, 5

_Sides = Mapping[str, Mapping[str, TensorCost]]  # "weights" and "activations", by layer


class _Chart(NamedTuple):
    layer: str | None  # None for the whole model
    sides: list[str]
    url: str


def page(evaluation: Evaluation) -> str:
    """The whole document, to be written as UTF-8."""
    layers, kept = evaluation.layers, _kept(evaluation)
    sides = {"weights": {name: layer.weights for name, layer in layers.items()}}
    if inputs := {name: x.activations for name, x in layers.items() if x.activations}:
        sides["activations"] = inputs
    shares = {side: {name: x.share for name, x in costs.items()} for side, costs in sides.items()}
    costs = [x for x in (evaluation.floor, evaluation.with_skip, *evaluation.schemes.values()) if x]
    ends = (end for cost in costs for end in (cost.kl, cost.kl + cost.kl_error))
    perplexities = [evaluation.perplexity, *(cost.perplexity for cost in costs)]
    return _template().render(
        evaluation=_without_folders(evaluation),
        colours=COLOURS,
        longest_bar=max(filter(math.isfinite, ends), default=0.0),
        has_perplexity=any(each is not None for each in perplexities),
        has_top1=any(cost.top1_agreement is not None for cost in costs),
        size_chart=size_chart(evaluation),
        sides=sides,
        kept=kept,
        layer_map=layer_map(shares, kept),
        worst=dict(islice(layers.items(), _LISTED)),
        charts=_charts(evaluation, sides) if layers else [],
    )


def _without_folders(evaluation: Evaluation) -> Evaluation:
    """People share the page, so it names the model and the text without saying where they are."""
    model, text, command = _last_part(evaluation.model), evaluation.text, evaluation.command
    if command:
        given, short = (f"quantize {path_argument(each)} " for each in (evaluation.model, model))
        command = command.replace(given, short, 1)
    return replace(evaluation, model=model, text=text and _last_part(text), command=command)


def _last_part(name: str) -> str:
    """A path's last part. A name on the Hub is no path, and stays whole."""
    path = expanded(name)
    return Path(os.path.abspath(path)).name if os.path.lexists(path) else name  # noqa: PTH100


def _kept(evaluation: Evaluation) -> set[str]:
    """The layers that the skip list names, or that are inside a module it names."""
    prefixes = tuple(f"{module}." for module in evaluation.skip)
    return {name for name in evaluation.layers if f"{name}.".startswith(prefixes)}


def _charts(evaluation: Evaluation, sides: _Sides) -> list[_Chart]:
    """The histograms of the whole model, and of its worst layers."""
    fmt = Format.of(evaluation.format)
    whole = {
        side: [sum(column) for column in zip(*(x.histogram for x in costs.values()), strict=True)]
        for side, costs in sides.items()
    }
    charts = [_Chart(None, list(whole), histogram(whole, fmt))]
    for name in islice(evaluation.layers, _CHARTED):
        counts = {side: costs[name].histogram for side, costs in sides.items() if name in costs}
        charts.append(_Chart(name, list(counts), histogram(counts, fmt)))
    return charts


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"number": _number, "percent": _percent, "size": _size}
    environment.tests["finite"] = math.isfinite
    return environment.get_template("report.html.jinja")


def _visible(value: object) -> object:
    """Spell out the characters of a text that cannot be seen or encoded. Markup stays as it is."""
    if not isinstance(value, str) or hasattr(value, "__html__"):
        return value
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in value)


def _number(value: float | None, spec: str) -> str:
    """Huge values get an exponent, so that a ruined model's perplexity fits its column."""
    if value is None:
        return ""
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "Inf" if value > 0 else "-Inf"
    return format(value, spec if abs(value) < 1e6 else ".1e")


def _percent(share: float) -> str:
    """A share in percent. Only zero is shown as zero."""
    if share == 0:
        return "0"
    if 0 < share < 1e-5:
        return "<0.001%"
    return _number(share, ".1%" if share >= 0.01 else ".2%" if share >= 0.001 else ".3%")


def _size(count: int) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:.4g} MB"
