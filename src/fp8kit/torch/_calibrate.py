"""`calibrate`: a checkpoint whose codes and scales are chosen by running the model."""

from collections.abc import Callable, Sequence

import torch

from fp8kit._spec.options import require_choice, require_integer
from fp8kit.checkpoint._planning import (
    Budget,
    Dialect,
    Location,
    PathLike,
    Scales,
    Schemes,
    expanded,
    prepare,
    require_scales,
)
from fp8kit.torch._calibration.options import Options
from fp8kit.torch._calibration.results import Calibration
from fp8kit.torch._requirements import require_transformers, usable_device

_FEWEST_TOKENS = 1024


def calibrate(
    source: PathLike,
    out: PathLike,
    *,
    text: PathLike | None = None,
    tokens: int | None = None,
    static: bool = False,
    kv_cache: bool = False,
    bits: float | None = None,
    size: float | str | None = None,
    rescale: bool = False,
    device: torch.device | str | int | None = None,
    scheme: Schemes | None = None,
    dialect: Dialect | None = None,
    skip: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    adapter: PathLike | None = None,
    scales: Scales | None = None,
    weights_only: bool = False,
    rehearse: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    file: str | None = None,
    copy: str | Sequence[str] = (),
    dry_run: bool = False,
    force: bool = False,
    overwrite: bool = False,
    scheduler: str | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Calibration:
    """As `checkpoint.quantize`, with less error in the same bytes. It needs the extra `models`.

    Each layer is rounded so as to keep its outputs on some text, and not its weights. If plain
    rounding does as well, that is written instead. An interrupted run resumes when it is called
    again. See `docs/calibration.md`.

    Args:
        source: A transformers model that reads text, as a folder or a name on the Hub.
        out: A folder, or for ComfyUI a `.safetensors` file.
        text: A UTF-8 file, or a `.jsonl` file of `text` or `messages` records. By default, a
            causal language model samples its own from a fixed seed.
        tokens: About how many to calibrate on. More take longer and give less error. By default
            it is 4,096 to 24,576, by the width of the model.
        static: Store a scale for each layer's input. NVFP4 quantizes inputs only with these.
            In the fp8 dialect, it makes `"tensor"` the default scheme.
        kv_cache: Store scales for the keys and values that attention caches.
        bits: The most bits for each weight of the linear layers, with their scales. Each group of
            layers gets NVFP4, FP8 or stays wide, so as to do the least damage. A `scheme` replaces
            the default of its width, and its patterns fix their layers' schemes.
        size: The same, given the most that all files may take: bytes, or a text such as `"12GB"`.
        rescale: Move factors between tensors, so that inputs and weights round better. Adapters
            for the original model then do not fit the result.
        device: Where the model runs: the CPU, which is the default, or a CUDA device.
        scales: By default `"search"`, wherever a weight has more than one scale.
        progress: Called with a stage's name, the work that it has done, and its total.

    The other arguments are those of `checkpoint.quantize`.

    >>> calibrate("any", "where", static=True, weights_only=True)
    Traceback (most recent call last):
    ValueError: `static` gives scales to the activations, which `weights_only` leaves wide
    """
    if static and weights_only:
        raise ValueError(
            "`static` gives scales to the activations, which `weights_only` leaves wide"
        )
    require_scales(scales, scheme)
    if tokens is not None and (tokens := require_integer("tokens", tokens)) < _FEWEST_TOKENS:
        raise ValueError(f"`tokens` must be at least {_FEWEST_TOKENS}; got {tokens}")
    budget = Budget.of(bits, size)
    if text is not None and not expanded(text).is_file():
        raise FileNotFoundError(f"{text} is not a file: the text is read twice, so it must be one")
    place = usable_device(device) or torch.device("cpu")
    require_choice("the type of `device`", place.type, ("cpu", "cuda"))
    require_transformers("calibrate")
    from fp8kit.torch._calibration.run import run

    prepared = prepare(
        Location(source, revision, subfolder, file, copy),
        out,
        scheme=scheme,
        dialect=dialect,
        skip=skip,
        include=include,
        activations="none" if weights_only else "static" if static else "dynamic",
        scales=scales,
        is_calibrated=True,
        for_budget=budget is not None,
        requantize=True,
        adapter=adapter,
        rehearse=rehearse,
        force=force,
    )
    path = None if text is None else expanded(text)
    options = Options(
        path, tokens, scales, bool(static), bool(kv_cache), budget, bool(rescale), place
    )
    return run(prepared, options, dry_run, overwrite, scheduler, progress or (lambda *_: None))
