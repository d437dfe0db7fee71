"""What transformers makes of a plan's source. Importing this imports torch."""

from fp8kit.checkpoint._model.architecture import is_spare
from fp8kit.checkpoint._model.survey import (
    model_class,
    model_config,
    only_cuts_rows,
    only_stacks,
    quietly,
)

__all__ = ["is_spare", "model_class", "model_config", "only_cuts_rows", "only_stacks", "quietly"]
