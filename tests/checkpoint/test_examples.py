"""The examples in the docstrings of `fp8kit.checkpoint` run, and print what they say."""

import doctest
import inspect

import pytest

from fp8kit import checkpoint

FUNCTIONS = [name for name in checkpoint.__all__ if inspect.isfunction(getattr(checkpoint, name))]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstrings(name):
    function = getattr(checkpoint, name)
    (example,) = doctest.DocTestFinder().find(function, globs={name: function})
    result = doctest.DocTestRunner().run(example)
    assert result.attempted
    assert not result.failed
