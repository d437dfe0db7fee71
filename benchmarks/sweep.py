"""Products of 1 to 2,048 rows by weights in each scheme: `python benchmarks/sweep.py`.

The first column is the rate of the faster float32 BLAS, in billions of multiply-adds a second, and
the others are multiples of it. Rows are taken on both sides of each change of method.
"""

import argparse

from products import BLAS, blas, describe_machine, ours
from rows import Row

COUNTS = (1, 2, 3, 4, 5, 8, 9, 15, 16, 32, 64, 65, 128, 512, 2048)
SCHEMES = ("tensor", "channel", "tile", "block", "mxfp8", "nvfp4", "mxfp4")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--width", type=int, default=4096, help="of the square of weights")
    parser.add_argument("--left", default="float32", help="float32, bfloat16 or a scheme")
    parser.add_argument("--schemes", nargs="+", default=SCHEMES)
    parser.add_argument("--rows", nargs="+", type=int, default=COUNTS)
    options = parser.parse_args()
    describe_machine()
    width, schemes = options.width, options.schemes
    print(f"\n| Rows | BLAS | {' | '.join(schemes)} |\n{'|---' * (len(schemes) + 2)}|")
    for count in options.rows:
        contenders = {scheme: ours(count, width, options.left, scheme) for scheme in schemes}
        row = Row("", count * width**2, contenders | blas(count, width), [], options.threads)
        row.measure()
        best = max(row.rates[name] for name in BLAS)
        ratios = " | ".join(f"{row.rates[scheme] / best:.2f}" for scheme in schemes)
        print(f"| {count} | {best:.1f} | {ratios} |", flush=True)
