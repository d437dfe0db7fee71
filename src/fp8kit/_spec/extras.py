"""Whether the packages of the extra `models` are there, without importing them."""

import importlib.metadata
import importlib.util
import re

_LEAST_TRANSFORMERS = 5, 17  # as in pyproject.toml


def models_lack(*others: str) -> str | None:
    """What is missing or too old, with the remedy, to follow "needs" in a message."""
    remedy = "install fp8kit with the extra [models]"
    for package in ("torch", "transformers", *others):
        if not importlib.util.find_spec(package):
            return f"{package}: {remedy}"
    for found in importlib.metadata.distributions(name="transformers"):  # a checkout may have none
        if tuple(map(int, re.findall(r"\d+", found.version)[:2])) >= _LEAST_TRANSFORMERS:
            break
        least = ".".join(map(str, _LEAST_TRANSFORMERS))
        return f"transformers {least} or later, and {found.version} is installed: {remedy}"
    return None
