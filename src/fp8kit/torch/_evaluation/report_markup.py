"""The report's style, and text and figures as HTML."""

import html
import math
from collections.abc import Iterable

COLOURS = {"weights": "#1d4f9c", "activations": "#c2410c"}

STYLE = """
* { box-sizing: border-box }
body { max-width: 1200px; margin: auto; padding: 24px 36px; color: #1c2430; background: white;
  font: 14px/1.45 Inter, system-ui, sans-serif; overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 0 }
h2 { font-size: 17px; margin: 26px 0 0 }
h3 { font-size: 13px; margin: 10px 0 0; color: var(--ink) }
p { margin: 2px 0 8px }
code, pre { font: 12px/1.5 ui-monospace, "DejaVu Sans Mono", monospace }
pre { margin: 0; padding: 9px 12px; border-radius: 5px; white-space: pre-wrap; user-select: all;
  color: white; background: #1c2430; font-size: 13px }
small, .note { color: #5a6575; font-size: 12.5px; font-weight: normal }
.advice { margin-top: 12px; padding: 10px 14px 14px; border-radius: 8px; background: #edf3fb }
.obstacle { color: #9a3412 }
.scroll { overflow-x: auto }
table { width: 100%; min-width: 820px; border-collapse: collapse; overflow-wrap: normal;
  font-variant-numeric: tabular-nums }
.figures th, .figures td { padding: 4px 10px; text-align: right; white-space: nowrap }
.figures tr { border-top: 1px solid #e1e5eb }
.figures thead tr, .figures .continued { border: 0 }
.figures thead th { color: var(--ink, #5a6575); font-size: 12px }
.figures thead th[colspan] { text-align: center; border-bottom: 2px solid }
.figures :first-child, .figures .words { text-align: left; white-space: normal }
.continued td { padding-top: 0 }
.chosen { background: #edf3fb }
.track { position: relative; min-width: 240px; height: 14px }
.track * { position: absolute; height: 100% }
.bar { background: #b4bdca; border-radius: 2px }
.chosen .bar { background: #6c9be0 }
.error { top: 20%; height: 60%; border: solid #1c2430; border-width: 0 1px;
  background: linear-gradient(#1c2430 0 0) center / 100% 1px no-repeat }
.map { table-layout: fixed; border-collapse: separate; border-spacing: 1px; font-size: 11px;
  line-height: 15px; print-color-adjust: exact }
.map th { padding: 0; font-weight: normal; color: #5a6575; white-space: nowrap }
.map th:first-child { width: 210px; padding-right: 8px; text-align: right; overflow: hidden;
  text-overflow: ellipsis }
.map td { padding: 0; text-align: center; border-radius: 2px }
.heat { background: color-mix(in oklab, var(--ink) var(--heat), #f3f5f8) }
.unknown { background: #fde047 }
.kept::after { content: "\\25CF"; color: black; text-shadow: 0 0 2px white, 0 0 2px white }
.key { float: right }
.key i { display: inline-block; width: 22px; height: 10px; margin: 0 4px 0 10px }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)); gap: 14px }
figure { margin: 0 }
img { width: 100% }
""" + "".join(f".{side} {{ --ink: {colour} }}\n" for side, colour in COLOURS.items())


def escape(text: str) -> str:
    """Safe in an element or an attribute. What cannot be seen or encoded is spelled out."""
    return html.escape(
        "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    )


def code(text: str) -> str:
    return f"<code>{escape(text)}</code>"


def number(value: float, spec: str) -> str:
    """Huge values get an exponent, so that a ruined model's perplexity fits its column."""
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "Inf" if value > 0 else "-Inf"
    return format(value, spec if abs(value) < 1e6 else ".1e")


def percent(share: float) -> str:
    """Only zero is shown as zero."""
    if share == 0:
        return "0"
    if 0 < share < 1e-5:
        return "&lt;0.001%"
    return number(share, ".1%" if share >= 0.01 else ".2%" if share >= 0.001 else ".3%")


def cells(values: Iterable[str], tag: str = "td") -> str:
    return "".join(f"<{tag}>{value}</{tag}>" for value in values)
