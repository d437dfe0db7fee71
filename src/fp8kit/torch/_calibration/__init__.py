"""Chooses codes and scales from a model's activations. Only `results` needs no transformers."""
