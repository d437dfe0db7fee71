"""Draws the README's chart from docs/performance.md: `python benchmarks/overview.py`."""

import re
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
BLUE, GREY = "#1f6feb", "#8b949e"
# Each tool's colour, and how its methods start in the table of calibration.
TOOLS = {
    "llm-compressor": ("#d97706", "llm-compressor"),
    "llama.cpp": ("#16803c", "llama.cpp"),
    "fp8kit": (BLUE, "`--"),
}
LABELS = {
    "plain": "plain",
    "GPTQ": "GPTQ",
    "HIGGS": "mix, no data",
    "IQ4_NL": "IQ4_NL",
    "Q4_1": "Q4_1",
}
LABELS |= {"Q5_1": "Q5_1", "nvfp4": "NVFP4", "--bits": "mix", "channel": "FP8"}


def rows(section: str) -> list[list[str]]:
    """The cells of each row of a section's tables."""
    text = (DOCS / "performance.md").read_text("utf-8").partition(f"\n## {section}\n")[2]
    lines = text.partition("\n## ")[0].replace("**", "").splitlines()
    return [[x.strip() for x in line.split("|")[1:-1]] for line in lines if line.startswith("| ")]


def numbers(section: str, name: str) -> list[list[float]]:
    """The numbers in each cell that follows the first one of a section with this text."""
    row = next(row for row in rows(section) if name in row)
    cells = row[row.index(name) + 1 :]
    return [[float(x) for x in re.findall(r"(?<![\w.])\d+\.?\d*", cell)] for cell in cells]


def speeds() -> dict[str, float]:
    """fp8kit's speed over the fastest peer's."""

    def cast(name: str) -> float:
        return numbers("Casts and scaling", name)[2][0]

    def beside_ggml(name: str) -> float:
        return numbers("Matrix products", name)[2][2]

    ours, theirs = (
        numbers("Checkpoints", name)[0][0]
        for name in ("`fp8kit quantize`", "llm-compressor's `model_free_ptq`")
    )
    decoding = numbers("Decoding", "AVX-512, 2")
    large = numbers("Matrix products", "2048³, `channel` by `channel`")[2]
    return {
        "Quantize SmolLM2 to FP8 (llm-compressor)": theirs / ours,
        "Cast FP8 to float32 (NumKong)": cast("FP8 to float32"),
        "Cast float32 to FP8 (torch)": cast("float32 to FP8"),
        "FP8 training step (torch float32)": 1 / numbers("Training", "`current`")[2][0],
        "Large NVFP4 product (ggml Q4_0)": beside_ggml("2048³, `nvfp4` by `nvfp4`"),
        "One row by FP8 weights (ggml Q8_0)": beside_ggml("1 x 8192², float32 by `channel`"),
        "One row by NVFP4 weights (ggml Q4_0)": beside_ggml("1 x 8192², float32 by `nvfp4`"),
        "Large FP8 product (torch bfloat16)": large[2],
        "Decode SmolLM2 in FP8 (llama.cpp Q8_0)": decoding[4][0] / decoding[0][0],
    }


def draw_errors(axes: Axes) -> None:
    table = [row for row in rows("Calibration")[1:] if "--static" not in row[1]]
    for tool, (colour, start) in TOOLS.items():
        own = [(float(r[0]), float(r[2]), r[1]) for r in table if r[1].startswith(start)]
        sizes, errors, _ = zip(*own, strict=True)
        line = "-" if tool != "llm-compressor" else ""
        axes.plot(sizes, errors, f"o{line}", color=colour, label=tool)
        for size, error, method in own:
            label = next(text for word, text in LABELS.items() if word in method)
            is_below = tool == "fp8kit" or label == "Q5_1"
            place = {"ha": "center", "xytext": (-6, -12)} if is_below else {"xytext": (7, 0)}
            lifted = error * (1.08 if label == "GPTQ" else 1)  # clear of its neighbour
            style = {"textcoords": "offset points", "fontsize": 8, "color": colour}
            axes.annotate(label, (size, lifted), **place, **style)
    axes.margins(0.08)
    axes.set(yscale="log", xlabel="bits for each weight", ylabel="KL divergence (lower is better)")
    axes.set_yticks(ticks := [0.005, 0.01, 0.02, 0.05, 0.1, 0.2], map(str, ticks))
    axes.set_title("Error against size, for SmolLM2-135M", loc="left")
    axes.legend(frameon=False)


def draw_speeds(axes: Axes) -> None:
    names, ratios = zip(*sorted(speeds().items(), key=lambda item: item[1]), strict=True)
    bars = axes.barh(names, ratios, 0.6, color=[BLUE if x >= 1 else GREY for x in ratios])
    axes.bar_label(bars, [f"{x:.2g}x" for x in ratios], padding=3, fontsize=9)
    axes.set(xlabel="times the peer's speed (higher is better)", xmargin=0.12)
    axes.set_title("Speed beside the fastest peer", loc="left")
    axes.tick_params("y", labelsize=9, length=0)


if __name__ == "__main__":
    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[1.25, 1])
    draw_errors(left)
    draw_speeds(right)
    for each in left, right:
        each.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "overview.png", dpi=120)
