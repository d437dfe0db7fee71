import doctest

import pytest

import fp8kit.testing


@pytest.mark.parametrize("name", fp8kit.testing.__all__)
def test_docstrings(name):
    (example,) = doctest.DocTestFinder().find(
        getattr(fp8kit.testing, name), module=False, globs=vars(fp8kit.testing)
    )[:1]
    result = doctest.DocTestRunner().run(example)
    assert result.attempted
    assert not result.failed
