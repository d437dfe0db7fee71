"""Scales that were paired with no weight, or not understood. Copying one would lose values."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fp8kit.checkpoint._files import FileTensor
from fp8kit.checkpoint._results import QUANTIZE_AGAIN, UNVERIFIED, Finding

_FACTOR = re.compile(
    r"scal(e|ing)|amax|absmax|zero|rotation|hadamard|smooth|dequant|g_idx"
    r"|multiplier|exponent|weight_sf?$",
    re.IGNORECASE,
)
_OF_ACTIVATIONS = re.compile(
    r"(^|[._])(input|output|act(ivation)?|[qkv]|kv)_\w*(scale|zero)"
    r"|(in|out)put_quantizer|_(act|input|ub)$"
)
# AWQ and SmoothQuant multiply the input by these, and have divided the weight by them.
_SMOOTHING = re.compile(r"pre_quant|smooth")
# Names that no unquantized model has.
_OF_WEIGHTS = re.compile(
    r"(^|_)(q?scales?_weights?|w(eight)?\d?_(\w+_)?scales?|scale_inv|qzeros)(_|$)"
)
_PACKED = ("weight_packed", "qweight")
_INTEGER_CODES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "F4", "F6_E2M3", "F6_E3M2")


def not_understood(tensor: FileTensor, cause: str) -> Finding:
    """Why a tensor's values are not known, where nothing shows that it is damaged."""
    remedy = "The file may well be valid: dequantize it with the tool that wrote it"
    return Finding(UNVERIFIED, tensor.name, cause, remedy, "warning")


def unusual_scale(scale: FileTensor, how: str) -> Finding:
    """A doubt about scales whose meaning is plain."""
    cause = f"only the loaders of some models take scales {how} here"
    remedy = "Compare the loaded weight with `fp8kit dequantize`'s"
    return Finding(UNVERIFIED, scale.name, cause, remedy, "warning")


def without_false_losses(
    faults: Sequence[Finding], plain: Mapping[str, FileTensor], stored: Mapping[str, FileTensor]
) -> Iterator[Finding]:
    """A weight has not lost its scale if a tensor of `plain` may be that, under another name."""
    owners = {_owner(stored[f.tensor]): f.tensor for f in faults if f.code == "missing-scale"}
    names = (name for name in plain if _FACTOR.search(name)) if owners else ()
    others = {_named_in(name, owners): name for name in names}
    for fault in faults:
        if fault.code == "missing-scale" and (other := others.get(fault.tensor)):
            cause = f"it lacks a scale that fp8kit expects, and {other} is not one that it knows"
            yield not_understood(stored[fault.tensor], cause)
        else:
            yield fault


def strays(
    plain: Mapping[str, FileTensor], weights: Iterable[FileTensor], unscaled: Iterable[FileTensor]
) -> Iterator[Finding]:
    """Findings on `plain`, given all the FP8 weights, and those of them that have no scale."""
    owners = {_owner(weight): weight.name for weight in weights if len(weight.shape) > 1}
    parents = {_owner(w).rpartition(".")[0]: w.name for w in unscaled if len(w.shape) > 1}
    for name, tensor in plain.items():
        if not _FACTOR.search(name) or owners.get(_owner(tensor)) == name:
            continue
        module, _, leaf = name.rpartition(".")
        own = plain.get(f"{module}.weight")
        is_packed = any(f"{module}.{each}" in plain for each in _PACKED)
        if is_packed or any(codes.element in _INTEGER_CODES for codes in _beside(name, plain)):
            cause = "it belongs to a weight that is quantized, in a way that fp8kit does not read"
            remedy = "Dequantize that with the tool that wrote it"
            yield Finding(UNVERIFIED, name, cause, remedy, "warning")
            continue
        scaled = _named_in(name, owners)
        if not scaled and leaf in ("scale", "scales") and isinstance(tensor.element, str):
            scaled = parents.get(module) if tensor.size == 1 else None
        if scaled:
            cause = f"it seems to scale {scaled}, and no known dialect has this name"
            remedy = "Dequantize the file with the tool that wrote it"
            yield Finding("orphaned-scale", name, cause, remedy)
        elif _OF_WEIGHTS.search(leaf):
            found = f"its weight is {own.element}, not FP8" if own else "it has no weight"
            yield Finding(
                "orphaned-scale", name, f"this scale is orphaned: {found}", QUANTIZE_AGAIN
            )


def _beside(scale: str, plain: Mapping[str, FileTensor]) -> list[FileTensor]:
    """What a scale may belong to: its module's weight, or a stack that its name starts with."""
    stems = [scale[: cut.start()] for cut in re.finditer("_", scale)]
    names = [f"{scale.rpartition('.')[0]}.weight", *stems, *(f"{stem}_blocks" for stem in stems)]
    return [plain[name] for name in names if name in plain]


def _owner(weight: FileTensor) -> str:
    """The module of `m.weight` or of `m.weight._data`; or a stack's own name."""
    return re.sub(r"\._?weight(?![^._]).*", "", weight.name)


def _named_in(name: str, owners: Mapping[str, str]) -> str | None:
    """The weight whose module starts or ends a name, if the rest of that speaks of a scale."""
    for cut in re.finditer(r"[._]", name):
        before, after = name[: cut.start()], name[cut.end() :]
        for owner, rest in ((before, after), (after.removesuffix(".weight"), before)):
            # After an underscore comes another module's name, unless the owner is a stack.
            joined = cut[0] == "." or owners.get(owner) == owner
            if (
                joined
                and owner in owners
                and _FACTOR.search(rest)
                and (_SMOOTHING.search(rest) or not _OF_ACTIVATIONS.search(rest))
            ):
                return owners[owner]
    return None
