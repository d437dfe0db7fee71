from typing import Any

import numpy.typing as npt

def run(
    isa: int,
    threads: int,
    settings: bytes,
    source: npt.NDArray[Any],
    target: npt.NDArray[Any],
    scales: npt.NDArray[Any] | None,
    block: tuple[int, ...],
    random_bits: npt.NDArray[Any] | None,
    seed: int,
    offset: int,
    /,
) -> int: ...
def multiply(
    isa: int,
    threads: int,
    settings: bytes,
    a: tuple[npt.NDArray[Any], npt.NDArray[Any], tuple[int, ...]],
    b: tuple[npt.NDArray[Any], npt.NDArray[Any], tuple[int, ...]],
    result: npt.NDArray[Any],
    /,
) -> int: ...
def instruction_sets() -> tuple[str, ...]: ...
def prefer_huge_pages(memory: npt.NDArray[Any], /) -> None: ...
def borrow_team(size: int, /) -> None: ...
def kernels(isa: int, /) -> object: ...
def compiler() -> str: ...
