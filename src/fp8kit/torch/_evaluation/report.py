"""An evaluation as one HTML page, which runs no script and fetches nothing."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from itertools import islice

from fp8kit._spec.format import Format
from fp8kit._spec.messages import quoted
from fp8kit.checkpoint._files.machine_paths import is_path, shortened
from fp8kit.torch._evaluation.report_histogram import histogram
from fp8kit.torch._evaluation.report_map import layer_map
from fp8kit.torch._evaluation.report_markup import STYLE, cells, code, escape, number, percent
from fp8kit.torch._evaluation.results import Evaluation, SchemeCost, TensorCost

_LISTED, _CHARTED = 10, 5
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"

_Sides = Mapping[str, Mapping[str, TensorCost]]  # "weights" and "activations", by layer


def page(evaluation: Evaluation) -> str:
    """The whole document, to be written as UTF-8."""
    evaluation = _without_paths(evaluation)
    sections = [_summary(evaluation), _schemes(evaluation)]
    if layers := evaluation.layers:
        sides = {"weights": {name: layer.weights for name, layer in layers.items()}}
        if inputs := {name: x.activations for name, x in layers.items() if x.activations}:
            sides["activations"] = inputs
        kept = _kept(evaluation)
        sections += [
            _map(evaluation, sides, kept),
            _worst(evaluation, sides, kept),
            _ranges(evaluation, sides),
        ]
    body = "\n".join(f"<section>\n{section}\n</section>" for section in sections)
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>What FP8 costs {escape(evaluation.model)}</title>
<style>{STYLE}</style>
</head>
<body>
{body}
</body>
</html>
"""


def _without_paths(evaluation: Evaluation) -> Evaluation:
    """People share reports, so the model and the text go by the last parts of their paths."""
    model, text, command = evaluation.model, evaluation.text, evaluation.command
    short = shortened(model) if is_path(model) else model
    return dataclasses.replace(
        evaluation,
        model=short,
        text=shortened(text) if text and is_path(text) else text,
        command=command and command.replace(quoted(model), quoted(short), 1),
    )


def _kept(evaluation: Evaluation) -> set[str]:
    """The layers that the skip list names, or that are inside a module it names."""
    prefixes = tuple(f"{module}." for module in evaluation.skip)
    return {name for name in evaluation.layers if f"{name}.".startswith(prefixes)}


def _summary(evaluation: Evaluation) -> str:
    source = "text that the model sampled" if evaluation.text is None else code(evaluation.text)
    caveat = ""
    if evaluation.text is None:
        caveat = " Your own text may give other figures: pass <code>--text FILE</code>."
    elif evaluation.truncated:
        caveat = " The text was cut short: the rest of the file was not measured."
    command = f"<pre>{escape(evaluation.command)}</pre>" if evaluation.command else ""
    return f"""<h1>What FP8 costs {escape(evaluation.model)}</h1>
<p class="note">Measured on {evaluation.tokens:,} tokens of {source}, in windows of up to
{evaluation.window:,}.{caveat}</p>
<div class="advice"><p>{escape(evaluation.advice)}</p>
<p>{escape(evaluation.meaning)}</p>{command}</div>"""


def _schemes(evaluation: Evaluation) -> str:
    costs = [
        (f"<b>{escape(name)}</b>", cost, name == evaluation.scheme and not evaluation.with_skip)
        for name, cost in evaluation.schemes.items()
    ]
    skipped = ""
    if evaluation.with_skip:
        label = f"<b>{escape(evaluation.scheme)}</b> with {len(evaluation.skip)} skipped"
        costs.insert(0, (label, evaluation.with_skip, True))
        skipped = f'<p class="note">Skipped: {", ".join(map(code, evaluation.skip))}</p>'
    if evaluation.floor:
        costs.insert(0, ("original in bfloat16", evaluation.floor, False))
    ends = (end for _, cost, _ in costs for end in (cost.kl, cost.kl + cost.kl_error))
    top = max(filter(math.isfinite, ends), default=0.0)

    def size(count: int) -> str:
        return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:.4g} MB"

    original = ("original", "", "0", number(evaluation.perplexity, ".2f"), "100%")
    rows = [f'<tr class="note">{cells((*original, size(evaluation.size), ""))}</tr>']
    for label, cost, chosen in costs:
        kind = "chosen" if chosen else ""
        figures = (
            label,
            _bar(cost, top),
            f"{number(cost.kl, '#.3g')} <small>± {number(cost.kl_error, '#.2g')}</small>",
            number(cost.perplexity, ".2f"),
            number(cost.top1_agreement, ".1%"),
            size(cost.size),
        )
        ties = escape(", ".join(cost.ties))
        rows.append(f'<tr class="{kind}">{cells(figures)}<td class="words note">{ties}</td></tr>')
        if cost.obstacle:
            rows.append(
                f'<tr class="continued {kind}"><td colspan="7" class="note obstacle">'
                f"{escape(cost.obstacle)}</td></tr>"
            )
    head = cells(("Scheme", "", "KL, nats", "Perplexity", "Top-1", "Size"), "th")
    table = _table(f'<tr>{head}<th class="words">Ties with</th></tr>', rows)
    return f"""<h2>Schemes</h2>
<p class="note">Mean KL divergence from the original, with its standard error: lower is better.
Top-1 is how often both models choose the same next token. The original runs in float32; its row in
bfloat16 shows the change that most users already accept.</p>
{table}{skipped}"""


def _bar(cost: SchemeCost, top: float) -> str:
    if top <= 0 or not math.isfinite(cost.kl):
        return ""
    error = cost.kl_error if math.isfinite(cost.kl_error) else 0.0
    low, mean, high = (max(cost.kl + step, 0) / top for step in (-error, 0, error))
    whisker = f'<div class="error" style="left:{low:.1%};width:{high - low:.1%}"></div>'
    bar = f'<div class="bar" style="width:{mean:.1%}"></div>'
    return f'<div class="track">{bar}{whisker if error else ""}</div>'


def _map(evaluation: Evaluation, sides: _Sides, kept: set[str]) -> str:
    shares = {side: {name: x.share for name, x in costs.items()} for side, costs in sides.items()}
    notes = "" if "activations" in sides else " Activations are not quantized."
    if kept:
        notes += " A dot marks what the command skips."
    return f"""<h2>Where the damage is</h2>
<p class="note">Each layer's estimated share of the KL with <b>{escape(evaluation.scheme)}</b>,
by depth. Point at a cell for its figure.{notes}</p>
{layer_map(shares, kept)}"""


def _worst(evaluation: Evaluation, sides: _Sides, kept: set[str]) -> str:
    rows = []
    for name, layer in islice(evaluation.layers.items(), _LISTED):
        label = code(name) + (" <small>skipped</small>" if name in kept else "")
        figures = [label, f"<b>{percent(layer.share)}</b>"]
        for costs in sides.values():
            figures += _tensor(costs[name]) if name in costs else [""] * 4
        rows.append(f"<tr>{cells(figures)}</tr>")
    groups = "".join(f'<th colspan="4" class="{side}">{side.title()}</th>' for side in sides)
    columns = ("Layer", "Share", *("Share", "Outlier", "Clipped", "Flushed") * len(sides))
    head = f"<tr><th></th><th></th>{groups}</tr><tr>{cells(columns, 'th')}</tr>"
    return f"""<h2>Worst layers <small>{len(rows)} of {len(evaluation.layers):,}</small></h2>
<p class="note">Outlier is the largest magnitude over the root mean square. Clipped values lie
beyond the format's max once scaled, and flushed ones become zero.</p>
{_table(head, rows)}"""


def _tensor(cost: TensorCost) -> list[str]:
    outlier = number(cost.max_over_rms, ",.1f")
    return [percent(cost.share), outlier, percent(cost.clipped), percent(cost.flushed)]


def _ranges(evaluation: Evaluation, sides: _Sides) -> str:
    fmt = Format.of(evaluation.format)
    whole = {
        side: [sum(column) for column in zip(*(x.histogram for x in costs.values()), strict=True)]
        for side, costs in sides.items()
    }
    charts = [("<b>Whole model</b>", histogram(whole, fmt))]
    for name in islice(evaluation.layers, _CHARTED):
        counts = {side: costs[name].histogram for side, costs in sides.items() if name in costs}
        charts.append((code(name), histogram(counts, fmt)))
    figures = "\n".join(
        f"<figure><figcaption>{caption}</figcaption>{chart}</figure>" for caption, chart in charts
    )
    key = " and ".join(f'<b class="{side}" style="color:var(--ink)">{side}</b>' for side in sides)
    return f"""<h2>Against the range of {escape(evaluation.format)}</h2>
<p class="note">The share of nonzero {key} at each magnitude, once scaled. Green is the normal range
and yellow the subnormal, where precision fades. The outermost bars hold all beyond them.</p>
<div class="charts">{figures}</div>"""


def _table(head: str, rows: Iterable[str]) -> str:
    body = "\n".join(rows)
    return f'<div class="scroll"><table class="figures"><thead>{head}</thead>{body}</table></div>'
