"""Matrix products on the CPU, beside their peers: `python benchmarks/matmul.py`.

Figures are billions of multiply-adds a second. NumPy and torch multiply float32 arrays, "bfloat16"
is torch with that type, and the names in capitals are types of ggml, which `ggml.py` sets up.
"""

from collections.abc import Iterator

import fp8kit as fp8

from products import describe_machine, normal, product
from rows import Row


def emulation(threads: int) -> Row:
    x, w = normal(2, 1024, 1024)
    scaled = fp8.quantize(x, "tile"), fp8.quantize(w, "block").T
    contenders = {"fp8kit": lambda: fp8.matmul(*scaled, accumulator="hopper", promote_every=128)}
    return Row("1024³ as Hopper", 1024**3, contenders, [], threads)


def rows(threads: int) -> Iterator[Row]:
    for scheme in "channel", "block", "mxfp8":
        yield product(1, 8192, "float32", scheme, threads, ["Q8_0"])
    for scheme in "nvfp4", "mxfp4":
        yield product(1, 8192, "float32", scheme, threads, ["Q4_0", scheme.upper()])
    for count, width in (16, 8192), (512, 8192), (2048, 2048):
        for scheme in "nvfp4", "mxfp4":
            yield product(count, width, scheme, scheme, threads, ["Q4_0"])
    yield product(2048, 2048, "tile", "nvfp4", threads)
    for left, scheme in ("channel", "channel"), ("tile", "block"), ("mxfp8", "mxfp8"):
        yield product(2048, 2048, left, scheme, threads, ["bfloat16"])
    yield emulation(threads)


if __name__ == "__main__":
    describe_machine()
    for threads in (1, 2):
        print(f"\nThreads: {threads}\n\n| Work | fp8kit | Peers | Ratio |\n|---|---|---|---|")
        for row in rows(threads):
            row.measure()
            print(row.markdown(), flush=True)
