import base64
import math
import re
import shlex
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder, fromstring

import matplotlib
import numpy as np
import pytest
from matplotlib.patches import StepPatch

from fp8kit import Format
from fp8kit.torch._evaluation import report_sizes
from fp8kit.torch._evaluation.report import page
from fp8kit.torch._evaluation.report_histogram import _figure
from fp8kit.torch._evaluation.results import BINS, Evaluation, LayerCost, SchemeCost, TensorCost

COST = SchemeCost(kl=0.02, kl_error=0.002, perplexity=31.25, top1_agreement=0.925, size=163_000_000)
UP = "model.layers.0.mlp.up_proj"


def tensor(share, peak=36):
    bins = tuple(int(1e5 * 2.0 ** (i - peak)) if i <= peak else 0 for i in range(BINS))
    return TensorCost(share=share, max_over_rms=12.5, clipped=0.0, flushed=2e-7, histogram=bins)


def layer(weights, activations=None):
    inputs = None if activations is None else tensor(activations, peak=33)
    return LayerCost(
        share=weights + (activations or 0), weights=tensor(weights), activations=inputs
    )


def made_up(**changes):
    evaluation = Evaluation(
        model="made-up",
        text="book.txt",
        tokens=3072,
        truncated=False,
        window=512,
        perplexity=30.5,
        size=269_000_000,
        schemes={"channel": COST},
        scheme="channel",
        format="e4m3fn",
        layers={},
        skip=(),
        with_skip=None,
        command="fp8kit quantize made-up out --scheme channel",
        advice="Use channel.",
    )
    return replace(evaluation, **changes)


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attrs):
        self.tree.start(tag, dict(attrs))
        if tag in ("meta", "img"):
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)


def parsed(**changes):
    parser = Parser()
    parser.feed(page(made_up(**changes)).encode().decode())
    return parser.tree.close()


def text(element):
    return " ".join("".join(element.itertext()).split())


def rows(element, kind="figures"):
    found = element.iterfind(f".//table[@class='{kind}']/tr")
    return [[text(cell) for cell in row] for row in found]


def mapped(root, side):
    """The map as a reader sees it: each cell under its stack, its row's label and its column's."""
    found = {}
    for row in root.iterfind(f".//div[@class='{side}']//tr"):
        if row.find("td") is None:
            stack, *depths = map(text, row)
            continue
        for depth, cell in zip(depths, row[1:], strict=False):
            if cell.get("title"):
                found[stack, text(row[0]), depth] = cell
    return found


def styled(element):
    return [float(x) for x in re.findall(r"([\d.]+)%", element.get("style"))]


def test_schemes_are_compared_with_error_bars_obstacles_and_the_skip_result():
    root = parsed(
        schemes={
            "channel": replace(COST, ties=("block",)),
            "mx": replace(COST, kl=0.036, kl_error=0.004, obstacle="Does not divide."),
        },
        skip=("a", "b"),
        with_skip=replace(COST, kl=0.01, size=2_500_000_000),
    )
    assert rows(root) == [
        ["original", "", "0", "30.50", "100%", "269 MB", ""],
        ["channel with 2 skipped", "", "0.0100 ± 0.0020", "31.25", "92.5%", "2.50 GB", ""],
        ["channel", "", "0.0200 ± 0.0020", "31.25", "92.5%", "163 MB", "block"],
        ["mx", "", "0.0360 ± 0.0040", "31.25", "92.5%", "163 MB", ""],
        ["Does not divide."],
    ]
    assert [styled(x) for x in root.iterfind(".//*[@class='bar']")] == [[25], [50], [90]]
    whiskers = [styled(x) for x in root.iterfind(".//*[@class='error']")]
    assert whiskers == [[20, 10], [45, 10], [80, 20]]
    assert "Skipped: a, b" in text(root)
    assert text(root.find(".//pre")) == made_up().command


def test_the_chart_of_sizes_has_each_finite_figure():
    mixes = {"5 bits": replace(COST, kl=0.1, size=9), "8 bits": replace(COST, kl=math.nan)}
    schemes = {"a$b$": COST, "ruined": replace(COST, kl=math.inf)}
    image = parsed(mixes=mixes, schemes=schemes).find(".//img")
    assert "5 bits: 0.100" in image.get("alt")
    svg = base64.b64decode(image.get("src").partition(",")[2]).decode()
    assert [f"<!-- {x} -->" in svg for x in (*mixes, *schemes)] == [True, False, True, False]
    assert parsed().find(".//img") is None
    lines = report_sizes._figure({"5 bits": mixes["5 bits"]}, {"a": COST}, "KL").axes[0].lines
    assert [line.get_xydata().tolist() for line in lines] == [[[9, 0.1]], [[COST.size, COST.kl]]]


def test_it_says_where_the_text_came_from():
    whole, cut, sampled = (text(parsed(**x)) for x in ({}, {"truncated": True}, {"text": None}))
    assert "3,072 tokens of book.txt" in whole
    assert ["cut short" in x for x in (whole, cut, sampled)] == [False, True, False]
    assert ["sampled" in x for x in (whole, cut, sampled)] == [False, False, True]


def test_the_map_places_layers_by_depth_and_kind():
    layers = {
        "model.layers.10.mlp.down_proj": layer(0.1, 0.4),
        "model.layers.2.mlp.experts.7.w1": layer(0.15, 0.0),
        "model.layers.2.mlp.experts.0.w1": layer(0.05, 0.0),
        "vision.blocks.2.fc": layer(0.02),
        "lm_head": layer(0.01, 0.01),
    }
    root = parsed(layers=layers, skip=("model.layers.2", "model.layers.1"), with_skip=COST)
    weights, inputs = mapped(root, "weights"), mapped(root, "activations")
    down = ("model.layers.N", "mlp.down_proj", "10")
    experts = ("model.layers.N", "mlp.experts.*.w1", "2")
    assert {at: cell.get("title") for at, cell in weights.items()} == {
        down: "model.layers.10.mlp.down_proj: 10.0%",
        experts: "model.layers.2.mlp.experts.7.w1 and 1 more: 20.0%",
        ("vision.blocks.N", "fc", "2"): "vision.blocks.2.fc: 2.0%",
        ("without a depth", "lm_head", ""): "lm_head: 1.0%",
    }
    assert rows(root, "map")[0][:3] == ["model.layers.N", "2", "10"]
    assert styled(inputs[down]) > styled(weights[experts]) > styled(weights[down]) > [0]
    assert styled(inputs[experts]) == [0]
    assert [at for at, cell in weights.items() if "kept" in cell.get("class")] == [experts]
    assert r'.kept::after { content: "\25CF";' in root.find(".//style").text  # a dot
    worst = rows(root)[3:]
    assert [row[0].split()[0] for row in worst] == list(layers)
    tail = ["12.5", "0", "<0.001%"]
    assert worst[0][1:] == ["50.0%", "10.0%", *tail, "40.0%", *tail]
    assert worst[3][6:] == [""] * 4


def test_hundreds_of_layers_are_all_mapped_and_only_the_worst_are_listed():
    names = [f"h.{depth}.experts.{e}.{k}" for depth in range(201) for e in range(8) for k in "ab"]
    root = parsed(layers=dict.fromkeys(names, layer(1 / len(names))))
    assert len(root.findall(".//td[@title]")) == 201 * 2
    assert max(map(len, rows(root, "map"))) <= 65
    assert len(rows(root)) == 2 + 10
    assert len(root.findall(".//img")) == 1 + 5
    assert not mapped(root, "activations")
    assert "Activations are not quantized" in text(root)


@pytest.mark.parametrize(("value", "shown"), [(math.nan, "NaN"), (math.inf, "Inf"), (0.0, "0")])
def test_special_figures_are_shown_and_spoil_no_others(value, shown):
    cost = SchemeCost(kl=value, kl_error=value, perplexity=value, top1_agreement=value, size=0)
    empty = TensorCost(
        share=value, max_over_rms=value, clipped=value, flushed=value, histogram=(0,) * BINS
    )
    layers = {UP: LayerCost(share=value, weights=empty, activations=empty)}
    alone = parsed(schemes={"channel": cost}, layers=layers, command=None)
    assert rows(alone)[-1][:3] == [UP, shown, shown]
    assert alone.find(".//pre") is None
    mixed = parsed(schemes={"mx": cost, "channel": COST}, layers=layers | {"fc": layer(0.5)})
    assert styled(mapped(mixed, "weights")["without a depth", "fc", ""]) == [100]
    assert styled(mixed.findall(".//*[@class='bar']")[-1]) == [90.9]
    for root in (alone, mixed):
        assert not any(re.search("nan|inf", x.get("style", "")) for x in root.iter())


def test_names_are_escaped_and_nothing_is_run_or_fetched():
    name = "</title><script>x</script>\"' onload=$\\frac{$&amp;"
    cost = replace(COST, ties=(name,), obstacle=name)
    root = parsed(
        **dict.fromkeys(("model", "scheme", "command", "advice"), name),
        text=name + "\udcff\u202e",
        schemes={name: cost},
        layers={name: layer(0.3, 0.2), f"{name}.3.{name}": layer(0.3, 0.2)},
        skip=(name,),
        with_skip=cost,
    )
    assert not root.findall(".//script")
    assert {key for x in root.iter() for key in x.attrib} <= {
        *("lang", "charset", "http-equiv", "content", "name"),
        *("class", "style", "title", "colspan", "alt", "src"),
    }
    assert text(root.find(".//pre")) == text(root.findall(".//figcaption")[1]) == name
    assert name + r"\udcff\u202e" in text(root)
    assert mapped(root, "weights")[f"{name}.N", name, "3"].get("title").startswith(name)
    assert not re.search(r"url\(|@import", root.find(".//style").text)
    for image in root.iterfind(".//img"):
        svg = fromstring(base64.b64decode(image.get("src").split("data:image/svg+xml;base64,")[1]))
        assert svg.tag.endswith("svg")


@pytest.mark.parametrize(
    ("name", "limits"), [("e4m3fn", (2**-9, 2**-6, 448)), ("e5m2", (2**-16, 2**-14, 57344))]
)
def test_histograms_put_values_where_they_lie_in_the_range(name, limits):
    bins = [0] * BINS
    bins[0], bins[39], bins[41] = 90, 900, 10
    (axes,) = _figure({"weights": bins}, Format.of(name)).axes
    assert [2 ** line.get_xdata()[0] for line in axes.lines] == pytest.approx(limits)
    heights, edges, floor = axes.findobj(StepPatch)[0].get_data()
    filled = heights > floor
    np.testing.assert_allclose(10 ** heights[filled], [0.09, 0.9, 0.01])
    starts = [2 ** axes.get_xlim()[0], limits[2] / 2, limits[2] * 2]
    np.testing.assert_allclose(2 ** edges[:-1][filled], starts)


def test_the_page_is_repeatable_and_leaves_matplotlib_alone():
    before = matplotlib.rcParams.copy()
    evaluation = made_up(layers={UP: layer(0.6, 0.4)})
    assert page(evaluation) == page(evaluation)
    assert dict.items(matplotlib.rcParams) == dict.items(before)


@pytest.mark.parametrize("model", ["{home}/private runs/llama", "private runs/llama/", "~/llama"])
def test_the_page_names_no_folder(model, tmp_path, monkeypatch):
    for folder in ("private runs/llama", "llama"):
        (tmp_path / folder).mkdir(parents=True)
    (book := tmp_path / "private runs/book.txt").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    model = model.format(home=tmp_path)
    command = f"fp8kit quantize {shlex.quote(model)} llama-fp8"
    actual = made_up(model=model, text=str(book), command=command)
    expected = made_up(model="llama", text="book.txt", command="fp8kit quantize llama llama-fp8")
    assert page(actual) == page(expected)


def test_a_name_on_the_hub_stays_whole():
    assert text(parsed(model="owner/model").find(".//h1")).endswith(" owner/model")


def headings(root):
    return [text(cell) for cell in root.find(".//thead/tr")]


def test_an_encoder_has_a_squared_error_and_no_perplexity_or_top1():
    cost = replace(COST, perplexity=None, top1_agreement=None)
    root = parsed(
        measure="Squared error",
        perplexity=None,
        floor=replace(cost, kl=1e-5, kl_error=1e-6),
        schemes={"channel": replace(cost, obstacle="Does not divide.")},
        layers={UP: layer(0.6, 0.4)},
    )
    assert headings(root) == ["Scheme", "", "Squared error", "Size", "Ties with"]
    assert rows(root)[:4] == [
        ["original", "", "0", "269 MB", ""],
        ["original in bfloat16", "", "1.00e-05 ± 1.0e-06", "163 MB", ""],
        ["channel", "", "0.0200 ± 0.0020", "163 MB", ""],
        ["Does not divide."],
    ]
    assert root.find(".//td[@colspan]").get("colspan") == "5"
    assert "relative to the original's" in text(root)
    assert "share of the squared error" in text(root)
    assert not re.search("KL|nats|Top-1|first choice|Perplexity|None", text(root))


@pytest.mark.parametrize(
    ("absent", "heading", "original", "figure"),
    [("perplexity", "Top-1", "100%", "92.5%"), ("top1_agreement", "Perplexity", "30.50", "31.25")],
)
def test_a_column_that_was_not_measured_is_left_out(absent, heading, original, figure):
    root = parsed(
        perplexity=None if absent == "perplexity" else 30.5,
        schemes={"channel": replace(COST, **{absent: None})},
    )
    assert headings(root) == ["Scheme", "", "KL, nats", heading, "Size", "Ties with"]
    assert [row[3:5] for row in rows(root)] == [[original, "269 MB"], [figure, "163 MB"]]
    assert ("Top-1 is" in text(root)) == (heading == "Top-1")


def test_a_figure_that_only_some_rows_lack_is_blank_and_zero_is_shown():
    schemes = {
        "channel": replace(COST, top1_agreement=0.0),
        "mx": replace(COST, perplexity=None, top1_agreement=None),
    }
    root = parsed(perplexity=None, schemes=schemes)
    assert [row[3:5] for row in rows(root)] == [["", "100%"], ["31.25", "0.0%"], ["", ""]]


def test_the_bfloat16_row_is_explained_only_where_there_is_one():
    assert ["bfloat16" in text(parsed(floor=floor)) for floor in (COST, None)] == [True, False]


def test_unprintable_characters_are_spelled_out_in_every_place():
    name = "a\udcff\u202e\x1b{{ 1 + 1 }}"
    cost = replace(COST, ties=(name,), obstacle=name)
    evaluation = made_up(
        **dict.fromkeys(("model", "text", "scheme", "command", "advice", "meaning"), name),
        schemes={name: cost},
        layers={name: layer(0.3, 0.2), f"{name}.3.{name}": layer(math.nan, 0.2)},
        skip=(name,),
        with_skip=cost,
    )
    html = page(evaluation)
    assert html.replace("\n", "").isprintable()
    assert html.count(r"a\udcff\u202e\x1b{{ 1 + 1 }}") == html.count("udcff") > 15
