"""The shipped table of architectures is what the survey finds in the pinned transformers."""

import json
import runpy

import pytest
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from fp8kit.checkpoint._model import survey
from fp8kit.checkpoint._model.architecture import TABLE

from support.needs import ROOT

AGAIN = "the table is out of date: run tools/survey.py"


@pytest.fixture(scope="module")
def tool():
    return runpy.run_path(ROOT / "tools" / "survey.py")


@pytest.fixture(scope="module")
def shipped():
    return json.loads(TABLE.read_text())


def test_it_is_of_the_installed_versions_and_has_every_model_type(tool, shipped):
    assert shipped["versions"] == tool["versions"](), AGAIN
    assert shipped.keys() - {"versions", "common"} == set(CONFIG_MAPPING_NAMES), AGAIN


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "llama4_text", "llava", "t5", "vit"])
def test_a_sample_of_it_is_what_the_survey_gives(tool, shipped, model_type):
    with survey.quietly():
        found = tool["family"](model_type)
    assert found["classes"]
    assert shipped[model_type] == json.loads(json.dumps(found)), AGAIN


def test_surveying_one_type_keeps_the_other_lines(tool):
    assert tool["table"](["ctrl"]) == TABLE.read_text(), AGAIN


@pytest.mark.slow
def test_all_of_it_is_what_the_survey_gives(tool, shipped):
    found = json.loads(tool["table"]())
    assert [key for key in found if found[key] != shipped.get(key)] == [], AGAIN
