"""`Recipe`: how a linear layer's three tensors are quantized."""

from __future__ import annotations

import functools
import json
import warnings
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from fp8kit._spec import geometry
from fp8kit._spec.cast import ROUNDINGS, Rounding
from fp8kit._spec.options import require_choice, require_integer
from fp8kit._spec.scheme import Scheme, SchemeLike, scale_type, scheme_from_key, scheme_of

Preset = Literal["current", "delayed", "rowwise", "blockwise", "mxfp8", "nvfp4"]
Role = Literal["input", "weight", "gradient"]

ROLES: tuple[Role, ...] = get_args(Role)
_E5M2 = Scheme.of("tensor", format="e5m2")
_NVFP4_SQUARES = replace(Scheme.of("nvfp4"), block=(16, 16), packed=False)
# A scheme for each of `ROLES`, and the options.
_PRESETS: dict[str, tuple[SchemeLike, SchemeLike, SchemeLike, dict[str, Any]]] = {
    "current": ("tensor", "tensor", _E5M2, {}),
    "delayed": ("tensor", "tensor", _E5M2, {"history": 1024}),
    "rowwise": ("channel", "channel", "channel", {}),
    "blockwise": ("tile", "block", "tile", {}),
    "mxfp8": ("mxfp8", "mxfp8", "mxfp8", {}),
    "nvfp4": (
        "nvfp4",
        _NVFP4_SQUARES,
        "nvfp4",
        {"gradient_rounding": "stochastic", "hadamard": 16},
    ),
}
_HADAMARD_SIZES = 0, 16, 32, 64, 128
_HADAMARD_SIGNS = "+++-+------+-+--"  # Transformer Engine's


@dataclass(frozen=True, init=False)
class Recipe:
    """A scheme and a rounding for a layer's input, its weight, and the gradient of its output.

    Each tensor enters two products. In both, the last axis of its scheme's block lies along the
    axis that is summed over.

    Args:
        input: A `Scheme`, a scheme preset's name, or None to leave this tensor unquantized.
        weight: The weight's scheme, given in the same way.
        gradient: The scheme of the output's gradient, given in the same way.
        input_rounding: As for `cast`.
        weight_rounding: As for `cast`.
        gradient_rounding: As for `cast`. `"stochastic"` draws from torch's generator, and in JAX is
            seeded by the values.
        history: For delayed scaling, how many past amax values a scale is taken from. It needs
            schemes with one scale for the tensor. With 0, scales come from the tensor at hand.
        hadamard: 16, 32, 64 or 128 mixes each run of so many tokens by a Hadamard transform, before
            the input and the gradient are quantized for the weight's gradient. 0 does not.

    >>> Recipe("tile", "block", "tile") == Recipe.of("blockwise")
    True
    """

    __module__ = "fp8kit"

    input: Scheme | None
    weight: Scheme | None
    gradient: Scheme | None
    input_rounding: Rounding
    weight_rounding: Rounding
    gradient_rounding: Rounding
    history: int
    hadamard: int

    if TYPE_CHECKING:  # hidden at run time, so that the dataclass does not make them fields
        _schemes: tuple[Scheme | None, ...]
        _roundings: tuple[Rounding, ...]
        _stochastic_roles: tuple[Role, ...]
        _key: str  # for `recipe_from_key`; exported programs hold these

    def __init__(
        self,
        input: SchemeLike | None,
        weight: SchemeLike | None,
        gradient: SchemeLike | None,
        *,
        input_rounding: Rounding = "nearest_even",
        weight_rounding: Rounding = "nearest_even",
        gradient_rounding: Rounding = "nearest_even",
        history: int = 0,
        hadamard: int = 0,
    ) -> None:
        schemes = tuple(None if x is None else scheme_of(x) for x in (input, weight, gradient))
        if not any(schemes):
            raise ValueError("a recipe must quantize at least one of its three tensors")
        roundings = input_rounding, weight_rounding, gradient_rounding
        if (history := require_integer("history", history)) < 0:
            raise ValueError(f"history must not be negative; got {history}")
        if (hadamard := require_integer("hadamard", hadamard)) not in _HADAMARD_SIZES:
            raise ValueError(f"hadamard must be 0, 16, 32, 64 or 128; got {hadamard}")
        for role, scheme, rounding in zip(ROLES, schemes, roundings, strict=True):
            require_choice(f"{role}_rounding", rounding, ROUNDINGS)
            if scheme:
                _require_usable(role, scheme, history)
            vars(self).update({role: scheme, f"{role}_rounding": rounding})
        keys = [scheme and scheme._key for scheme in schemes]
        key = json.dumps([keys, roundings, history, *[hadamard] * bool(hadamard)])
        vars(self).update(history=history, hadamard=hadamard)
        vars(self).update(_schemes=schemes, _roundings=roundings, _key=key)
        pairs = zip(ROLES, roundings, strict=True)
        vars(self)["_stochastic_roles"] = tuple(role for role, x in pairs if x == "stochastic")

    @staticmethod
    def of(name: Preset, **changes: Any) -> Recipe:
        """A preset, with any of its fields changed.

        >>> Recipe.of("delayed", gradient_rounding="stochastic").gradient
        Scheme('float8_e5m2', None)
        """
        require_choice("recipe", name, _PRESETS)
        *schemes, options = _PRESETS[name]
        preset: dict[str, Any] = dict(zip(ROLES, schemes, strict=True))
        return Recipe(**preset | options | changes)

    def _label(self) -> str:
        """The recipe for display: a preset's name, or else its fields."""
        return repr(next((name for name in get_args(Preset) if Recipe.of(name) == self), self))

    def __getstate__(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in state.items() if value or name != "hadamard"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Recipe.__init__(self, **state)


RecipeLike: TypeAlias = Recipe | Preset


def recipe_of(recipe: RecipeLike) -> Recipe:
    """A recipe as it is, or a preset by its name."""
    return recipe if isinstance(recipe, Recipe) else Recipe.of(recipe)


@functools.lru_cache(maxsize=256)
def recipe_from_key(key: str) -> Recipe:
    """The inverse of `Recipe._key`."""
    schemes, roundings, *numbers = json.loads(key)
    options = {f"{role}_rounding": each for role, each in zip(ROLES, roundings, strict=True)}
    options |= zip(("history", "hadamard"), numbers, strict=False)
    return Recipe(*(key and scheme_from_key(key) for key in schemes), **options)


def hadamard_size(recipe: Recipe) -> int:
    """How many tokens the transform mixes, or 0. Between two wide operands it would only cancel."""
    return recipe.hadamard if recipe.input or recipe.gradient else 0


def hadamard_factors(size: int) -> list[float]:
    """What the tokens of a run are multiplied by, before Sylvester's matrix of 1 and -1 is.

    The transform works in float32, on runs that zeros fill up. It takes the sums and differences
    of tokens that are 1 apart, then of those that are 2 apart, and so on.
    """
    return [float(f"{sign}1") * size**-0.5 for sign in _HADAMARD_SIGNS * (size // 16)]


def _require_usable(role: str, scheme: Scheme, history: int) -> None:
    if scheme.block and set(scheme.block[:-2]) - {1}:
        raise ValueError(f"the {role} is a matrix, so its block cannot be {scheme.block}")
    if history and geometry.block_at_rank(scheme, 2) != (-1, -1):
        raise ValueError(
            f"delayed scaling keeps one scale for a tensor, and the {role} has {scheme!r}: "
            "use Scheme.of('tensor'), or history=0"
        )
    if scheme.scale_rule == "search":
        raise ValueError(f"a search is too slow for every step: give the {role} another scale_rule")
    if history and scale_type(scheme).is_narrow:
        raise ValueError(
            f"delayed scaling needs wider scales than the {role}'s {scheme.scale_format}"
        )
    if not scheme.format.signed:
        warnings.warn(
            f"{scheme.format} has no sign, so every negative value of the {role} will be lost",
            stacklevel=3,
        )
