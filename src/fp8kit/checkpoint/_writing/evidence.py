"""What a model card says is known of a result: its error, where it loads, and how to load it."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from fp8kit.checkpoint._checks.loaders import transformers
from fp8kit.checkpoint._checks.loaders.registry import LOADERS
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._model import diffusers
from fp8kit.checkpoint._model.architecture import architecture_of
from fp8kit.checkpoint._results import Verdict

_MEASURED = "Measured against the"
_FIGURE = re.compile(rf"> {_MEASURED}.*\n>\n".encode())
_MEASURES = {"KL": "mean KL divergence", "Squared error": "relative squared error"}


class Figure(NamedTuple):
    """How far a result's outputs are from those of the original model.

    Attributes:
        measure: "KL" or "Squared error".
        plain: The same measure for weights that are rounded without calibration.
        tokens: How many held-out tokens both were measured on.
        is_sampled: Whether the model wrote that text itself.
    """

    measure: str
    value: float
    plain: float
    tokens: int
    is_sampled: bool


# No other takes more bytes in a card.
LONGEST_FIGURE = Figure("Squared error", -1.11e-100, -1.11e-100, 999_999, is_sampled=True)


class Evidence(NamedTuple):
    """Each loader's verdict on a result, and calibration's figure if there is one."""

    verdicts: Mapping[str, Verdict]
    figure: Figure | None = None

    def forced(self) -> "Evidence":
        """For a run with `force`, which also writes NaN and Inf that no header shows."""
        verdicts: dict[str, Verdict] = {
            name: "unverified" if verdict == "loads" else verdict
            for name, verdict in self.verdicts.items()
        }
        return self._replace(verdicts=verdicts)

    def quoted(self, source: Source, settings: Mapping[str, object]) -> str:
        """Paragraphs of a Markdown block quote, with an empty line of it before and after each."""
        paragraphs = [_measured(self.figure, settings)] if self.figure else []
        paragraphs += [_table(self.verdicts)] if self.verdicts else []
        if self.verdicts.get(transformers.LOADER.name) == "loads" and (code := _snippet(source)):
            paragraphs.append(f"```python\n{code}\n```")
        if self.verdicts.get(diffusers.LIBRARY) == "loads":
            paragraphs.append(f"```python\n{_snippet_for_diffusers(source)}\n```")
        lines = "".join(f"\n{paragraph}\n" for paragraph in paragraphs).splitlines()
        return "".join(f"> {line}".rstrip() + "\n" for line in [*lines, ""]) if lines else ""


def without_figure(card: bytes) -> bytes:
    """A card as it would be if nothing had been measured yet."""
    return _FIGURE.sub(b"", card, count=1)


def _measured(figure: Figure, settings: Mapping[str, object]) -> str:
    model = "quantized source's weights" if "requantized" in settings else "original model"
    model += " with the adapter" if "adapter" in settings else ""
    text = "text that the model wrote itself" if figure.is_sampled else "the calibration's text"
    return (
        f"{_MEASURED} {model} on {figure.tokens:,} held-out tokens of {text}, the "
        f"{_MEASURES[figure.measure]} is **{figure.value:.3g}**, where rounding without "
        f"calibration gives {figure.plain:.3g}. Both include any rounding of activations and of "
        "the cache that the config declares."
    )


def _table(verdicts: Mapping[str, Verdict]) -> str:
    rows = (f"| {name} | {LOADERS[name].version} | {found} |" for name, found in verdicts.items())
    return "\n".join(["| Loader | Rules for version | fp8kit's verdict |", "|---|---|---|", *rows])


def _snippet_for_diffusers(source: Source) -> str:
    known = None if source.parts else diffusers.class_of(source)
    kind = known.name if known else "DiffusionPipeline"
    return (
        f"import torch\nfrom diffusers import {kind}\n\n"
        'name = "."  # this model\'s folder, or its name on the Hub\n'
        f"model = {kind}.from_pretrained(name, dtype=torch.bfloat16)"
    )


def _snippet(source: Source) -> str | None:
    """Readers run this code, so the class's name comes from transformers, and never the config.

    Where the result will be published is not known, and its folder's name may be private.
    """
    known = architecture_of(source)
    if not known or source.class_name not in (None, known.own.name):
        return None
    library, kind, call = "transformers", known.own.name, ".from_pretrained"
    if source.sentence_model and kind.endswith("Model"):
        library, kind, call = "sentence_transformers", "SentenceTransformer", ""
    return (
        f"from {library} import {kind}\n\n"
        'name = "."  # this model\'s folder, or its name on the Hub\n'
        f"model = {kind}{call}(name)"
    )
