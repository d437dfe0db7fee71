"""Keeps Thunder from computing a random value a second time."""

from typing import Any

from thunder.core.proxies import ProxyTag


class _NeverRecomputed(set[Any]):
    def add(self, tag: Any) -> None:
        if tag is not ProxyTag.RECOMPUTE_IN_BACKWARD:
            super().add(tag)


def never_recompute(proxy: Any) -> None:
    """A checkpoint marks all that it makes for recomputing, which would draw a seed again."""
    proxy._tags = _NeverRecomputed(proxy.tags)
