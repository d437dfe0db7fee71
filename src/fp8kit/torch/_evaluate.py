"""`evaluate`: which scheme, and which layers?"""

import math
from collections.abc import Callable, Sequence
from typing import get_args

from fp8kit._spec.format import Format, FormatLike
from fp8kit._spec.options import require_choice, require_integer
from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint._planning import Location, PathLike, SchemeName, expanded
from fp8kit.torch._evaluation.results import Evaluation
from fp8kit.torch._requirements import require_transformers

_TOKENS = 3072


def evaluate(
    model: PathLike,
    *,
    text: PathLike | None = None,
    schemes: SchemeName | Sequence[SchemeName] = (),
    formats: FormatLike | Sequence[FormatLike] = (),
    weights_only: bool = False,
    against: PathLike | None = None,
    max_kl: float | None = None,
    mixes: bool = False,
    tokens: int | None = _TOKENS,
    window: int = 512,
    revision: str | None = None,
    subfolder: str | None = None,
    file: str | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Evaluation:
    """Measure what quantizing costs a model of text, and recommend a `fp8kit quantize` command.

    That is a causal language model, an encoder or a seq2seq model. It runs on the CPU in float32,
    and needs the extra `models`. See `docs/evaluation.md`.

    Args:
        model: An unquantized model's folder, or its name on the Hub.
        text: A UTF-8 file, or a `.jsonl` file of `text` or `messages` records. By default, a
            causal language model samples its own text from a fixed seed.
        schemes: Those of `checkpoint.quantize` to compare. By default, the four of FP8.
        formats: Each is tried in each scheme. By default its own, the only one that loaders take.
        weights_only: Leave activations unquantized.
        against: A quantized checkpoint of the model, to measure instead of any scheme.
        max_kl: Find a short list of layers to keep, with which the KL is at most this.
        mixes: Also measure the best mixes of NVFP4, FP8 and wide layers, at up to five sizes.
        tokens: How many to measure, from the start of the file: by default 3,072. None takes all.
        window: The most tokens in one context, if the model allows as many.
        revision: A branch, tag or commit on the Hub.
        subfolder: The folder that holds the model.
        file: The one file to read, if a folder holds several models.
        progress: Called with a stage's name, the work that it has done, and its total.

    >>> evaluate("any", schemes="tile")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    ValueError: scheme must be one of 'tensor', 'channel', ..., 'mxfp4'; got 'tile'
    """
    kinds = [schemes] if isinstance(schemes, str) else list(schemes)
    known = list(map(Format.of, formats if isinstance(formats, list | tuple) else [formats]))  # type: ignore[arg-type]
    for kind in kinds:
        require_choice("scheme", kind, get_args(SchemeName))
    if against is not None and (kinds or known or max_kl is not None):
        raise ValueError(
            "`against` measures a checkpoint as it is: drop `schemes`, `formats` and `max_kl`"
        )
    if max_kl is not None and not 0 < max_kl < math.inf:
        raise ValueError(f"`max_kl` must be a positive number; got {max_kl}")
    if tokens is None and text is None:
        tokens = _TOKENS
    for option, count in (("tokens", tokens), ("window", window)):
        if count is not None and require_integer(option, count) < 2:
            raise ValueError(f"`{option}` must be at least 2; got {count}")
    if text is not None and not expanded(text).is_file():
        raise FileNotFoundError(
            f"{text} is not a file: the text is read several times, so it must be one"
        )

    require_transformers("evaluate")
    from fp8kit.torch._evaluation.run import run

    kinds = kinds or ["tensor", "channel", "block", "mxfp8"]
    pairs = [(kind, format) for kind in kinds for format in known or [Scheme.of(kind).format]]
    report = progress or (lambda *_: None)
    return run(
        Location(model, revision, subfolder, file),
        text,
        pairs,
        bool(weights_only),
        against,
        max_kl,
        bool(mixes),
        tokens,
        window,
        report,
    )
