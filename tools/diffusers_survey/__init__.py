"""Surveys the model classes of diffusers. See `__main__.py`."""
