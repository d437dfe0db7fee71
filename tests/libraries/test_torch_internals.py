"""torch's private API is used in one file, so that one file needs checking for a new torch."""

import ast

import pytest
import torch

from support.needs import ROOT

SOURCE = ROOT / "src/fp8kit"
# Private members that are reached through an object, and so without the word "torch".
MEMBERS = {*dir(torch.Tensor), *dir(torch.nn.Module()), *dir(torch.ops.aten.add.Tensor)}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(text):
    nodes = list(ast.walk(ast.parse(text)))
    imported = {}  # the dotted path of each local name that comes from torch
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = {alias.asname or alias.name: prefix + alias.name for alias in node.names}
            imported |= {k: path for k, path in paths.items() if path.split(".")[0] == "torch"}
    found = {path for path in imported.values() if any(map(is_private, path.split(".")))}
    for node in nodes if imported else ():
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            path = ast.unparse(node)
            if node.attr in MEMBERS or path.split(".")[0] in {"torch", *imported}:
                found.add(path)
    return found


def test_one_file_uses_it():
    users = [path for path in SOURCE.rglob("*.py") if private_uses(path.read_text())]
    assert users == [SOURCE / "_backends/libraries/torch_internals.py"]


@pytest.mark.parametrize(
    "text",
    [
        "import torch; torch._C._is_tracing()",
        "import torch as t; t.autograd.Variable._execution_engine",
        "from torch.utils import _pytree",
        "from torch._dynamo import config",
        "from torch.autograd import forward_ad; forward_ad._current_level",
        "from torch import nn; layer._parameters",
        "from torch import Tensor; cls._make_wrapper_subclass",
    ],
)
def test_each_way_to_reach_it_is_noticed(text):
    assert private_uses(text)
