"""An audit in words: the verdict, the causes, and where the errors lie."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from fp8kit.testing._matmul.diagnosis import Diagnosis
from fp8kit.testing._matmul.product import Product
from fp8kit.testing._matmul.survey import Survey

_RUNS = 6  # ranges of indices to list
_MAP = 16  # tiles along a side of the map
_FEW = 16  # finite outputs, below which a cause can fit by chance


def describe(
    product: Product, survey: Survey, diagnoses: list[Diagnosis], ok: bool, causes: tuple[str, ...]
) -> Iterator[str]:
    """The lines of a report, of which the first can stand alone."""
    count, unusual, size = int(survey.wrong.sum()), int(survey.unusual.sum()), survey.wrong.size
    if count:
        verdict = f"{count} of {size} outputs miss the float32 bound"
    else:
        verdict = f"the output is within the float32 bound{'' if ok else ', but has a mistake'}"
    if causes:
        verdict += f"; it fits {' or '.join(causes)}"
    elif count:
        verdict += "; no known cause fits"
    elif unusual:
        verdict += f", but {unusual} of {size} errors are unusually large, for no known cause"
    yield f"{'ok' if ok else 'FAILED'}: {verdict}"

    details = dict.fromkeys(f"{each.cause}: {each.detail}" for each in diagnoses if each.cause)
    yield from details
    yield from (each.detail for each in diagnoses if not each.cause)
    if len(details) > 1:
        yield "Each of these fits, and this output cannot tell them apart."
    if causes and np.isfinite(product.outputs(survey.spread)).sum() < _FEW:
        yield "Few outputs are finite numbers, so a cause can fit by chance."
    if survey.overflowed:
        yield f"{survey.overflowed} outputs are NaN or Inf where a float32 sum can overflow."
    if survey.ratio:
        yield _worst(product, survey)
    if unusual and not causes:
        yield from places(product, survey.wrong if count else survey.unusual)


def _worst(product: Product, survey: Survey) -> str:
    tile = product.tile(survey.worst)
    position = np.ravel_multi_index(survey.worst, survey.wrong.shape).item()
    index = tuple(map(int, np.unravel_index(position, product.shape)))
    size = f", {survey.ratio:.3g} times the bound" if np.isfinite(survey.ratio) else ""
    return f"worst at {index}: actual {tile.actual.item():.8g}, exact {tile.exact.item():.8g}{size}"


def places(product: Product, wrong: npt.NDArray[np.bool_]) -> Iterator[str]:
    """Lines that say where the wrong outputs lie."""
    for name, others in (("matrices", (1, 2)), ("rows", (0, 2)), ("columns", (0, 1))):
        hit = np.asarray(wrong.any(others))
        if hit.size > 1:
            yield f"{name}: {_ranges(hit)}"

    zeros = special = 0
    for region in product.regions():
        values = product.outputs(region)[wrong[np.ix_(*region)]]
        zeros, special = zeros + (values == 0).sum(), special + (~np.isfinite(values)).sum()
    for count, kind in ((zeros, "zero"), (special, "NaN or Inf")):
        if count:
            yield f"{count} of the wrong outputs are {kind}"

    if min(wrong.shape[1:]) > 1:
        yield from _map(np.asarray(wrong.any(0)))


def _ranges(hit: npt.NDArray[np.bool_]) -> str:
    if hit.all():
        return f"all {hit.size}"
    runs = np.flatnonzero(np.diff(hit, prepend=False, append=False)).reshape(-1, 2)
    listed = [f"{start}:{stop}" if stop > start + 1 else f"{start}" for start, stop in runs[:_RUNS]]
    return f"{', '.join(listed)}{', ...' * (len(runs) > _RUNS)} ({hit.sum()} of {hit.size})"


def _map(wrong: npt.NDArray[np.bool_]) -> Iterator[str]:
    """A picture of the wrong outputs, in tiles whose sides are powers of two, like a kernel's."""
    height, width = (max(16, 1 << ((size - 1) // _MAP).bit_length()) for size in wrong.shape)
    marks = [
        [
            "#" if tile.all() else "+" if tile.any() else "."
            for tile in np.split(band, range(width, wrong.shape[1], width), axis=1)
        ]
        for band in np.split(wrong, range(height, wrong.shape[0], height))
    ]
    if len({mark for line in marks for mark in line}) > 1:
        yield f"tiles of {height} x {width} (# all wrong, + some, . none):"
        yield from ("  " + " ".join(line) for line in marks)
