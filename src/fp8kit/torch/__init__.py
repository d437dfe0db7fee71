"""Training, running and evaluating FP8 models. It registers the ops that exported programs hold."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    _error.add_note("fp8kit.torch needs PyTorch: install fp8kit with the extra [torch].")
    raise

from fp8kit._bridges import torch_ops as _torch_ops  # noqa: F401  # registers the verbs' ops
from fp8kit._spec.recipe import Recipe
from fp8kit.torch import _stored_names  # noqa: F401  # first, as it amends modules on import
from fp8kit.torch._calibrate import calibrate
from fp8kit.torch._calibration.results import Calibration
from fp8kit.torch._evaluate import evaluate
from fp8kit.torch._evaluation.results import Evaluation, LayerCost, SchemeCost, TensorCost
from fp8kit.torch._export import export
from fp8kit.torch._load import load
from fp8kit.torch._training.convert import convert
from fp8kit.torch._training.linear import Linear
from fp8kit.torch._training.matmul import matmul
from fp8kit.torch._training.state import load_scaling_state, scaling_state
from fp8kit.torch._training.thunder import thunder_executor
from fp8kit.torch._training.watch import OperandStats, Watch, watch

__all__ = [
    "Calibration",
    "Evaluation",
    "LayerCost",
    "Linear",
    "OperandStats",
    "Recipe",
    "SchemeCost",
    "TensorCost",
    "Watch",
    "calibrate",
    "convert",
    "evaluate",
    "export",
    "load",
    "load_scaling_state",
    "matmul",
    "scaling_state",
    "thunder_executor",
    "watch",
]
