"""Checkpoints as transformers models. Only `load` may be imported without transformers."""
