"""One row of a benchmark's table.

Contenders take turns, so that a busy moment slows them alike, and each is given its median.
"""

import statistics
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from threadpoolctl import threadpool_limits

import fp8kit as fp8

ROUNDS = 21


@dataclass
class Row:
    """`size` is the work in a call. A ratio is given to the fastest of each of `groups`."""

    work: str
    size: int
    contenders: dict[str, Callable[[], object]]
    groups: list[tuple[str, ...]]
    threads: int = 1
    rates: dict[str, float] = field(default_factory=dict)

    def measure(self) -> None:
        fp8.set_num_threads(self.threads)
        torch.set_num_threads(self.threads)
        threadpool_limits(self.threads, "blas")
        pause = 0.2 * (self.threads > 1)  # for the last contender's threads to stop spinning
        calls = max(1, (1 << 23) // self.size)
        seconds: dict[str, list[float]] = {name: [] for name in self.contenders}
        for _ in range(ROUNDS):
            for name, call in self.contenders.items():
                if sum(seconds[name][1:]) + pause * len(seconds[name]) < 3:
                    if pause:
                        time.sleep(pause)
                    seconds[name].append(timeit.timeit(call, number=calls))
        for name, (_warm_up, *times) in seconds.items():
            self.rates[name] = self.size * calls / statistics.median(times) / 1e9

    def markdown(self) -> str:
        peers = ", ".join(f"{name} {_figure(rate)}" for name, rate in list(self.rates.items())[1:])
        fastest = [max(names, key=self.rates.__getitem__) for names in self.groups]
        ratios = [f"{self.rates['fp8kit'] / self.rates[name]:.2f}x {name}" for name in fastest]
        cells = self.work, _figure(self.rates["fp8kit"]), peers, "; ".join(ratios)
        return f"| {' | '.join(cells)} |"


def _figure(rate: float) -> str:
    return f"{rate:.3f}" if rate < 0.1 else f"{rate:.2f}" if rate < 10 else f"{rate:.1f}"
