"""Runs vLLM's own loading code without a GPU or weights. `__main__.py` says how."""
