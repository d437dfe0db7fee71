"""The names under which pickled models hold their amax histories. They must stay."""

from fp8kit.torch._training.history import History, HistoryGroup

__all__ = ["History", "HistoryGroup", "Ledger"]

Ledger = HistoryGroup  # its name in earlier releases
