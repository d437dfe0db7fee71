"""Lets `torch.load` take a `ScaledArray` under its default, `weights_only=True`."""

import sys

from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme


def _allow() -> bool:
    """Whether torch was there to be told. The classes check all that they are built from."""
    allow = getattr(sys.modules.get("torch.serialization"), "add_safe_globals", None)
    if allow:
        allow([ScaledArray, Scheme, Format])
    return bool(allow)


class _TorchWatcher:
    """A finder that finds nothing, and so notices torch if it is imported after fp8kit."""

    def find_spec(self, name: str, *_: object) -> None:
        if name.startswith("torch.") and _allow():
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


def allow_now_or_later() -> None:
    """Tell torch as soon as it has been imported. fp8kit never imports it for this."""
    if not _allow():
        sys.meta_path.insert(0, _TorchWatcher())
