"""Comparisons of bytes, which tell -0 from 0 and one NaN from another."""

import numpy as np


def words(x):
    x = np.asarray(x)
    return x.view(f"u{x.itemsize}")


def assert_same_bytes(actual, expected, inputs=None, note=""):
    actual, expected = words(actual), words(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), note
    wrong = np.argwhere(actual != expected)
    if len(wrong):
        at = tuple(wrong[0])
        source = "" if inputs is None else f" from {float(inputs[at]).hex()}"
        raise AssertionError(
            f"{note}: {len(wrong)} differ; at {at}{source}, {actual[at]:#x} != {expected[at]:#x}"
        )
