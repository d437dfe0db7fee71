"""Budgets, against a search of all choices."""

import itertools
import random

import pytest

from fp8kit.checkpoint._planning.budget import Budget, Option, least_damage


@pytest.mark.parametrize(
    ("size", "count"),
    [
        ("12GB", 12_000_000_000),
        ("1.5 GiB", 3 << 29),
        ("800mb", 800_000_000),
        ("1.001kB", 1001),
        ("2TB", 2 * 10**12),
        ("4096", 4096),
        ("77B", 77),
        (4096, 4096),
        (12e9, 12 * 10**9),
    ],
)
def test_sizes(size, count):
    assert Budget.of(None, size) == (None, count)


@pytest.mark.parametrize("size", ["12G", "12 gigs", "-1GB", "", "1.5", 1.5, True, "1e9"])
def test_unclear_sizes_are_refused(size):
    with pytest.raises(ValueError, match="`size` must be a whole number of bytes, or have a unit"):
        Budget.of(None, size)


@pytest.mark.parametrize("bits", [0, -5, float("nan"), float("inf"), "5", True])
def test_senseless_bits_are_refused(bits):
    with pytest.raises(ValueError, match="`bits` must be a positive number"):
        Budget.of(bits, None)


def test_the_choice_fits_and_is_the_best():
    generator = random.Random(0)
    for _ in range(60):
        sizes = [(generator.choice([2, 4, 16]), generator.lognormvariate(0, 1)) for _ in range(7)]
        menus = {
            str(n): [Option("a", 9 * size, harm), Option("b", 16 * size, harm / 12)]
            + [Option(None, 32 * size, 0)] * (n > 0)
            for n, (size, harm) in enumerate(sizes)
        }
        least = sum(9 * size for size, _ in sizes)
        assert least_damage(menus, least - 1) is None
        room = generator.randrange(least, 2 * least)
        chosen = least_damage(menus, room)
        assert all(chosen[key] in menu for key, menu in menus.items())
        assert sum(option.nbytes for option in chosen.values()) <= room
        fitting = (
            x for x in itertools.product(*menus.values()) if sum(y.nbytes for y in x) <= room
        )
        best = min(sum(option.damage for option in each) for each in fitting)
        assert sum(option.damage for option in chosen.values()) == pytest.approx(best)


def test_many_layers_of_odd_sizes_come_near_the_bound():
    """No choice beats that of layers which could be split, taken by their damage for each byte."""
    generator = random.Random(0)
    layers = [
        (generator.randrange(10**6, 10**8), generator.lognormvariate(0, 1)) for _ in range(200)
    ]
    menus = {
        str(n): [Option("a", 0, harm), Option("b", size, 0)]
        for n, (size, harm) in enumerate(layers)
    }
    chosen, bound, left = least_damage(menus, room := 3 * 10**9).values(), 0, 3 * 10**9
    for size, harm in sorted(layers, key=lambda layer: layer[0] / layer[1]):
        bound, left = bound + harm * max(0, 1 - left / size), max(0, left - size)
    assert sum(option.nbytes for option in chosen) <= room
    assert bound <= sum(option.damage for option in chosen) < 1.02 * bound
