"""The measures of a model's distance from its original. Results name them without transformers."""

from typing import Literal

# The mean KL divergence or, where outputs are no distribution, the relative squared error.
Measure = Literal["KL", "Squared error"]
