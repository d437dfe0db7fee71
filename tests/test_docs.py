"""Every example in the docstrings and the manual runs, and prints what it says."""

import doctest
import importlib

import pytest
import torch

import fp8kit as fp8

from support.needs import ROOT

PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if ">>>" in page.read_text()
]
PUBLIC = [name for name in fp8.__all__ if callable(getattr(fp8, name))]


def run(examples):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    results = [runner.run(example) for example in examples]
    assert sum(result.attempted for result in results)
    assert not sum(result.failed for result in results)


@pytest.mark.parametrize("name", PUBLIC)
def test_docstrings(name):
    public = getattr(fp8, name)
    names = vars(importlib.import_module(public.__module__))
    run(doctest.DocTestFinder().find(public, module=False, globs=names))


RESULTS = {"Evaluation", "LayerCost", "SchemeCost", "TensorCost"}
RESULTS |= {"Calibration", "OperandStats", "Watch"}


@pytest.mark.parametrize("name", sorted({*fp8.torch.__all__} - {"thunder_executor", *RESULTS}))
def test_torch_docstrings(name):
    names = {"torch": torch, "nn": torch.nn} | vars(fp8.torch)
    run(doctest.DocTestFinder().find(getattr(fp8.torch, name), module=False, globs=names))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text().replace("```", "\n")
    run([doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)])
