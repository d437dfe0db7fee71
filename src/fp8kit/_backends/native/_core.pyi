from collections.abc import Callable
from typing import Any, TypeAlias

from fp8kit._backends.protocol import Memory

_Pair: TypeAlias = tuple[Memory | None, Memory | None]
# The data, the scales, the tensor scale and the block.
_Factor: TypeAlias = tuple[Memory, Memory, Memory | None, tuple[int, ...]]

def run(
    isa: int,
    threads: int,
    settings: bytes,
    source: Memory,
    target: Memory,
    scales: Memory | None,
    block: tuple[int, ...],
    random_bits: Memory | None,
    seed: int,
    offset: int,
    squares: Memory | None = None,
    /,
) -> int: ...
def quantize_both(
    isa: int,
    threads: int,
    settings: bytes,
    source: Memory,
    block: tuple[int, ...],
    rows: _Pair,
    columns: _Pair,
    delay: _Pair,
    seed: int,
    /,
) -> int: ...
def multiply(
    isa: int,
    threads: int,
    settings: bytes,
    a: _Factor,
    b: _Factor,
    result: Memory,
    /,
) -> int: ...
def round_with_feedback(
    isa: int, threads: int, format: bytes, rows: int, /, *arrays_and_choice: object
) -> int: ...
def instruction_sets() -> tuple[str, ...]: ...
def product_features(isa: int, /) -> str: ...
def prefer_huge_pages(memory: Memory, /) -> None: ...
def watch_signals_in(thread: Any, /) -> None: ...
def borrow_team(size: int, /) -> None: ...
def kernels(isa: int, /) -> object: ...
def call_in_default_mode(function: Callable[[], None], /) -> None: ...
def compiler() -> str: ...
