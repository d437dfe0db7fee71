"""Every example in the docstrings and the manual runs, and prints what it says."""

import code
import doctest
import importlib
import re
from pathlib import Path

import pytest
import torch

import fp8kit as fp8

from support import vulkan
from support.checkpoints import write_llama
from support.needs import ROOT, tool
from support.thunder import import_thunder

DOCS = ROOT / "docs"
BLOCK = re.compile(r"^ *```(python|pycon)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in (*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md")))
    if BLOCK.search(page.read_text())
]
# These pages run a real model, or need a card.
MARKS = dict.fromkeys(("fine-tuning.md", "loading.md", "ship.md"), pytest.mark.slow)
MARKS["gpu.md"] = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
PUBLIC = [name for name in fp8.__all__ if callable(getattr(fp8, name))]


def run(examples):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    results = [runner.run(example, clear_globs=False) for example in examples]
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


def prepare(page):
    """Give a page what it assumes that its reader has."""
    if page.name == "thunder.md":
        import_thunder()
    elif page.name == "spirv.md":
        tool("glslang")
        vulkan.device()
    elif page.name == "CONTRIBUTING.md":
        write_llama(Path("model"))


@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.name, marks=MARKS.get(page.name, ())) for page in PAGES]
)
def test_pages(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare(page)
    names = {"__name__": "__main__"}
    for language, block in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
        else:
            example = doctest.DocTestParser().get_doctest(block, {}, page.name, str(page), 0)
            example.globs = names
            run([example])
    if page.parent.name == "tutorials":
        assert (tmp_path / page.with_suffix(".png").name).exists()


@pytest.mark.parametrize("page", sorted(DOCS.glob("tutorials/*.md")), ids=lambda page: page.name)
def test_tutorials_can_be_pasted_at_the_prompt(page):
    """There, an indented suite needs an empty line after it, and cannot hold one."""
    for language, block in BLOCK.findall(page.read_text()):
        pending = []
        for line in [*block.splitlines(), ""] if language == "python" else ():
            pending.append(line)
            if code.compile_command("\n".join(pending), page.name):
                pending.clear()
        assert not pending


def test_no_example_is_in_a_block_that_is_not_run():
    for page in (*ROOT.glob("*.md"), *DOCS.rglob("*.md")):
        rest = BLOCK.sub("", page.read_text())
        assert not re.search(r">>>|```py", rest), page
