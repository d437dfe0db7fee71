"""Makes a `Plan` from options, from a trained model or from a checkpoint, and has it written.

Besides the public verbs, this package is all that `fp8kit.torch` sees of `fp8kit.checkpoint`.
"""

from fp8kit.checkpoint._dialects.declaration import SchemeName
from fp8kit.checkpoint._dialects.registry import Dialect
from fp8kit.checkpoint._files import FileTensor, Location, ModelDtype, PathLike, Source, expanded
from fp8kit.checkpoint._model.vllm import fused_modules
from fp8kit.checkpoint._plan import InputRule, LayerPlan, Plan, Produced
from fp8kit.checkpoint._planning.budget import Budget
from fp8kit.checkpoint._planning.choosing import Draft, draft_of
from fp8kit.checkpoint._planning.departure import Departure, departure_from
from fp8kit.checkpoint._planning.fitting import fitted
from fp8kit.checkpoint._planning.from_checkpoint import read_plan
from fp8kit.checkpoint._planning.from_training import (
    InMemory,
    TrainedLayer,
    in_memory,
    prepare_trained,
)
from fp8kit.checkpoint._planning.ladder import Damage, Ladder, ladder_of
from fp8kit.checkpoint._planning.merging import instead_of_nearest, is_nearest
from fp8kit.checkpoint._planning.mixes import Schemes
from fp8kit.checkpoint._planning.nearest import (
    HEADROOM,
    RoundToNearest,
    Scales,
    require_scales,
    tensor_scale_for,
)
from fp8kit.checkpoint._planning.origin import load_original
from fp8kit.checkpoint._planning.prepared import Prepared, prepare
from fp8kit.checkpoint._planning.rescaling import Factors, rescaled_source
from fp8kit.checkpoint._planning.store import Store
from fp8kit.checkpoint._writing.evidence import Figure

__all__ = [
    "HEADROOM",
    "Budget",
    "Damage",
    "Departure",
    "Dialect",
    "Draft",
    "Factors",
    "Figure",
    "FileTensor",
    "InMemory",
    "InputRule",
    "Ladder",
    "LayerPlan",
    "Location",
    "ModelDtype",
    "PathLike",
    "Plan",
    "Prepared",
    "Produced",
    "RoundToNearest",
    "Scales",
    "SchemeName",
    "Schemes",
    "Source",
    "Store",
    "TrainedLayer",
    "departure_from",
    "draft_of",
    "expanded",
    "fitted",
    "fused_modules",
    "in_memory",
    "instead_of_nearest",
    "is_nearest",
    "ladder_of",
    "load_original",
    "prepare",
    "prepare_trained",
    "read_plan",
    "require_scales",
    "rescaled_source",
    "tensor_scale_for",
]
