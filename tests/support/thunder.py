"""The real Lightning Thunder, imported on a torch that has lost some methods which it lists."""

import contextlib
import importlib
from unittest import mock

import torch

_REMOVED = "align_as", "align_to", "has_names", "refine_names", "rename", "rename_"


def _stub(name):
    def method(*arguments, **options):
        raise NotImplementedError(name)

    method.__name__ = name
    return method


def import_thunder():
    """The stubs last only as long as the import."""
    with contextlib.ExitStack() as stack:
        for name in _REMOVED:
            if not hasattr(torch.Tensor, name):
                stack.enter_context(mock.patch.object(torch.Tensor, name, _stub(name), create=True))
        return importlib.import_module("thunder")
