"""Tensors that were not read, and on which a quantized weight's values may depend."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model.architecture import architecture_of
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
# What a quantized module may hold besides the tensors of its dialect: a bias, and records of how
# its activations are rounded or its training went. None changes what its weight means.
_HARMLESS = re.compile(
    r"(e_score_correction_)?bias|weight_shape|(\w+[._])?amax_history"
    r"|(input|output|activation)_(global_)?(scale(_2|_ub)?|amax)|scale_input|qscale_act"
    r"|(input|output)_quantizer\._?(amax|scale)"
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


def unnamed(
    source: Source, plain: Mapping[str, FileTensor], modules: Collection[str]
) -> Iterator[Finding]:
    """The tensors of `plain` that lie in a quantized module, and are not known to be harmless.

    Such a tensor may be a rotation or a smoothing factor, whatever it is called.
    """
    for name, tensor in plain.items() if modules else ():
        # A stack of experts is no module, so an underscore joins it to its other tensors.
        cuts = (cut.start() for cut in re.finditer(r"\.|(?<=_proj)_", name))
        for cut in (cut for cut in cuts if name[:cut] in modules):
            is_a_sibling = name[cut] == "_" and "." in name[cut:]
            if is_a_sibling or _HARMLESS.fullmatch(name[cut + 1 :]):
                continue
            if not ((known := architecture_of(source)) and known.own.loaded_as(name)):
                cause = (
                    f"fp8kit does not recognise this part of the quantized layer {name[:cut]}, "
                    "and it may change what the weight means"
                )
                yield not_understood(tensor, cause)
                break


def may_be_a_factor(name: str) -> bool:
    """Whether a tensor is named like a scale, a rotation or a zero point."""
    return bool(_FACTOR.search(name))


def has_scaled_integers(plain: Mapping[str, FileTensor]) -> bool:
    """Whether some weight is stored as integers or as bytes, beside its scale."""
    scales = (name for name in plain if name.endswith(".weight_scale"))
    return any(is_beside_codes(name, plain) for name in scales)


def is_beside_codes(scale: str, tensors: Mapping[str, FileTensor]) -> bool:
    """Whether a scale may belong to a weight that is stored as integers or as bytes."""
    module, stems = (
        scale.rpartition(".")[0],
        [scale[: cut.start()] for cut in re.finditer("_", scale)],
    )
    names = [module, f"{module}.weight", *stems, *(f"{stem}_blocks" for stem in stems)]
    return any(tensors[name].element in _INTEGER_CODES for name in names if name in tensors)


def strays(
    plain: Mapping[str, FileTensor],
    weights: Iterable[FileTensor],
    unscaled: Sequence[FileTensor],
    is_method_known: bool,
) -> Iterator[Finding]:
    """The tensors of `plain` that look like scales, given the quantized weights.

    `unscaled` has those of the weights for which no scale was found.
    """
    bare = {weight.name for weight in unscaled}
    owners = {_owner(weight): weight.name for weight in weights if len(weight.shape) > 1}
    parents = {_owner(w).rpartition(".")[0]: w.name for w in unscaled if len(w.shape) > 1}
    for name, tensor in plain.items():
        if not _FACTOR.search(name) or owners.get(_owner(tensor)) == name:
            continue
        module, _, leaf = name.rpartition(".")
        own = plain.get(f"{module}.weight")
        is_packed = any(f"{module}.{each}" in plain for each in _PACKED)
        if is_packed or is_beside_codes(name, plain):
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
            is_lost = is_method_known and scaled in bare  # loaders take that weight at scale 1
            yield (
                Finding("orphaned-scale", name, cause, remedy)
                if is_lost
                else not_understood(tensor, cause)
            )
        elif _OF_WEIGHTS.search(leaf) and not is_method_known:
            yield not_understood(tensor, "it is a scale in a method that fp8kit does not know")
        elif _OF_WEIGHTS.search(leaf):
            found = f"its weight is {own.element}, not FP8" if own else "it has no weight"
            yield Finding(
                "orphaned-scale", name, f"this scale is orphaned: {found}", QUANTIZE_AGAIN
            )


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
