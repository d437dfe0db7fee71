"""The tiny model and the text that the tests of calibration share."""

import pytest
import transformers

from support.calibration import SIZES
from support.language_models import save
from support.needs import ROOT


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save(tmp_path_factory.mktemp("llama"), transformers.LlamaConfig(**SIZES))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """Eighteen windows of 64 bytes, of which the fifth and the fourteenth are held out."""
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(" ".join((ROOT / "LICENSE").read_text().split())[: 18 * 64])
    return path
