"""A dialect is described by its own file: no code outside `_dialects` knows one by its name."""

import ast
import dataclasses
import re
from pathlib import Path
from typing import get_args

import pytest

import fp8kit
from fp8kit import checkpoint
from fp8kit.checkpoint._checks.loaders.registry import LOADERS
from fp8kit.checkpoint._dialects import compressed_tensors, registry
from fp8kit.checkpoint._dialects.declaration import SchemeName
from fp8kit.checkpoint._dialects.support import InTransformers, InVllm, Support
from fp8kit.checkpoint._model import vllm

from support.checkpoints import edit_config, write_llama

PACKAGE = Path(fp8kit.__file__).parent
DIALECTS = PACKAGE / "checkpoint" / "_dialects"
MODULES = {module.__name__ for module in registry._DIALECTS}

# Names that are also those of a format, a scheme, a loader, a model type or this package. They
# count only where they are used as a dialect's.
AMBIGUOUS = {"fp8", "mxfp8", "mxfp4", "comfyui", "mistral", "fp8kit"}
HOLDS_A_DIALECT = re.compile(r"dialect|method|writer\w*\.name|^(WRITERS|SUPPORT)\b", re.IGNORECASE)

EXCEPTIONS = {
    ("checkpoint/_save.py", "own"),  # `save` is the writer of that dialect
}


def strings_in(node, constants=None):
    """The strings in an expression, with those of the module's constants that it names."""
    found = set()
    for each in ast.walk(node):
        if isinstance(each, ast.Constant) and isinstance(each.value, str):
            found.add(each.value)
        elif isinstance(each, ast.Name) and constants:
            found |= constants.get(each.id, set())
    return found


def declared_names():
    """What each dialect's file passes to `Declaration`, and the quant_methods that it looks for."""
    names = {*registry.WRITERS, *registry.SUPPORT}
    for path in DIALECTS.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "Declaration":
                names |= strings_in(node.args[0])
            elif isinstance(node, ast.Compare) and "quant_method" in strings_in(node.left):
                names |= strings_in(node.comparators[0])
    return names - {"none"}


NAMES = declared_names()


def operands(node):
    """Pairs of expressions of which one is compared with the other, or looked up in it."""
    match node:
        case ast.Compare():
            return [(node.left, other) for other in node.comparators]
        case ast.Subscript():
            return [(node.value, node.slice)]
        case ast.Call(func=ast.Attribute(attr="get" | "startswith" | "endswith"), args=[first, *_]):
            return [(node.func.value, first)]
        case ast.Match():
            return [(node.subject, case.pattern) for case in node.cases]
        case ast.Assign():
            return [(node.targets[0], node.value)] * isinstance(node.value, ast.Constant)
        case ast.keyword(arg="dialect"):
            return [(ast.Name("dialect"), node.value)]
    return []


def keys_of(node):
    match node:
        case ast.Dict():
            return node.keys
        case ast.DictComp():
            return [node.key]
        case ast.Set():
            return node.elts
    return []


def dialects_named_in(source):
    """The dialects that some code spells out, compares with, keys a table by, or imports."""
    tree = ast.parse(source)
    assignments = (node for node in tree.body if isinstance(node, ast.Assign))
    constants = {ast.unparse(node.targets[0]): strings_in(node.value) for node in assignments}
    found = strings_in(tree) & NAMES - AMBIGUOUS
    for node in ast.walk(tree):
        for pair in operands(node):
            for one, other in (pair, pair[::-1]):
                if HOLDS_A_DIALECT.search(ast.unparse(one)):
                    found |= strings_in(other, constants) & NAMES
        for key in keys_of(node):  # such as (dialect, scheme)
            if isinstance(key, ast.Tuple) and key.elts:
                found |= strings_in(key.elts[0]) & NAMES
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = getattr(node, "module", None)
            paths = {start, *(f"{start}.{x.name}" if start else x.name for x in node.names)}
            found |= {module.rpartition(".")[2] for module in paths & MODULES}
    return found


def test_no_code_outside_the_dialects_names_one():
    assert {"compressed-tensors", "modelopt", "quark", "fbgemm_fp8", "gpt-oss"} | AMBIGUOUS <= NAMES
    found = {
        (path.relative_to(PACKAGE).as_posix(), name)
        for path in PACKAGE.rglob("*.py")
        if DIALECTS not in path.parents
        for name in dialects_named_in(path.read_text())
    }
    assert found == EXCEPTIONS


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ('USUAL = "compressed-tensors"', {"compressed-tensors"}),
        ('parsed.dialect not in ("fp8", "mxfp8")', {"fp8", "mxfp8"}),
        ('settings.get("quant_method") == "fp8"', {"fp8"}),
        ('ODD = "fp8"\nparsed.dialect == ODD', {"fp8"}),
        ('writer.name.startswith("fp8")', {"fp8"}),
        ('WRITERS["comfyui"]', {"comfyui"}),
        ('{"fp8": 1}.get(dialect)', {"fp8"}),
        ('{("fp8", "block"): 1}', {"fp8"}),
        ('convert(a, b, dialect="fp8")', {"fp8"}),
        ('match dialect:\n case "mistral": pass', {"mistral"}),
        ("from fp8kit.checkpoint._dialects import quark", {"quark"}),
        ("from fp8kit.checkpoint._dialects.fp8 import read", {"fp8"}),
        ('layer.kind == "mxfp8" or gather == "fp8" or loader == "comfyui"', set()),
        ("survey.get(parsed.dialect) or parsed.dialect == writer.name", set()),
    ],
)
def test_each_way_to_name_a_dialect_is_found(code, names):
    assert dialects_named_in(code) == names


def test_what_dialects_declare_names_real_loaders_schemes_and_surveys():
    fields = [field.name for field in dataclasses.fields(Support)]
    assert fields == [name.replace(".", "_") for name in LOADERS]
    assert set(get_args(registry.Dialect)) == registry.WRITERS.keys()
    surveyed = {dialect for name in vllm.survey().lines for dialect in vllm._facts(name).skip}
    for support in registry.SUPPORT.values():
        kinds = {kind for name in LOADERS for kind in support.in_loader(name).scale_names}
        kinds |= {*support.transformers.raises_on_experts, *support.sglang.scale_parameters}
        kinds |= {*support.llama_cpp.untried_kinds}
        assert kinds <= set(get_args(SchemeName))
        assert support.vllm.skips_like in surveyed


def test_a_new_dialect_is_judged_by_what_its_own_file_declares(tmp_path, monkeypatch):
    out = checkpoint.quantize(write_llama(tmp_path / "source", layers=1), tmp_path / "out").out
    usual = compressed_tensors.read

    def faults(loader):
        return {f.code for f in checkpoint.check(out, loader=loader).findings if f.loader}

    def problems(source):
        if source.quantization.get("odd"):
            yield "wrong-setting", "raises on odd", "Remove it"

    monkeypatch.setattr(
        compressed_tensors, "read", lambda source: dataclasses.replace(usual(source), dialect="new")
    )
    assert faults("transformers") == faults("vllm") == {"unsupported-dialect"}
    names = {"channel": ("weight_scale",)}
    support = Support(
        transformers=InTransformers(names, config_problems=problems), vllm=InVllm(names)
    )
    monkeypatch.setitem(registry.SUPPORT, "new", support)
    assert checkpoint.check(out).verdicts == {"transformers": "loads", "vllm": "unverified"}
    edit_config(out, odd=True)
    assert faults("transformers") == {"wrong-setting"}
