"""Whether vLLM, which reads skip lists in its own way, keeps just the wide layers wide."""

from collections.abc import Iterator

from fp8kit.checkpoint._checks.loaders.loader import Loader
from fp8kit.checkpoint._dialects.declaration import Declaration
from fp8kit.checkpoint._dialects.parse import ParsedCheckpoint
from fp8kit.checkpoint._files import FileTensor
from fp8kit.checkpoint._model import structure, vllm
from fp8kit.checkpoint._results import Finding

# Roles that the rules for all loaders do not insist on finding in the skip list.
_OPTIONAL = ("router", "not a Linear", "fused experts", "Conv1D", "embedding", "norm")


def review(loader: Loader, parsed: ParsedCheckpoint, facts: vllm.Facts | None) -> Iterator[Finding]:
    """The layers that vLLM skips wrongly, or fails to skip.

    Without `facts`, every ordinary Linear is taken to have a place for a scale.
    """
    declaration = parsed.declaration
    for name, layer in parsed.layers.items() if declaration.skip_parts else ():
        module = layer.weight.module
        seen = structure.experts_of(module) or module  # a layer's experts are asked for as one
        entry = next((part for part in declaration.skip_parts if part in seen), None)
        if entry is not None and declaration.scaling_of(module):
            cause = f"skips every name that contains {entry!r}, and so has no place for this scale"
            remedy = f"Replace {entry!r} on the skip list by a pattern that ends in *"
            yield loader.fault(name, "wrongly-skipped", cause, remedy)
    for tensor in parsed.plain.values() if declaration.by_exception else ():
        if role := structure.role_of(tensor, parsed.source):
            yield from _wide_layer_findings(loader, parsed, facts, tensor, role)


def _wide_layer_findings(
    loader: Loader,
    parsed: ParsedCheckpoint,
    facts: vllm.Facts | None,
    tensor: FileTensor,
    role: structure.Role,
) -> Iterator[Finding]:
    declaration, module = parsed.declaration, tensor.module
    known = facts.known_as(vllm.pattern_of(module)) if facts else None
    if not (known in facts.scaled if facts else role == "linear"):
        return
    if declaration.scaling_of(module) and role not in _OPTIONAL:
        return  # no loader skips it, which is reported once for all
    needs = facts.skip_needs(parsed.support.vllm.skips_like, known) if facts and known else None
    if needs == []:
        cause = "looks it up under a name that no skip list is known to match, and expects a scale"
        remedy = "Quantize it too, with `include`, or use another loader"
        if _skips(declaration, f"other.{module}"):  # so loose a pattern may match vLLM's name too
            yield loader.doubt(tensor.name, f"{loader.name} {cause}", remedy)
        else:
            yield loader.fault(tensor.name, "cannot-be-skipped", cause, remedy)
        return
    wanted = vllm.filled(needs, module) if needs else [module]
    if not (absent := [name for name in wanted if not _skips(declaration, name)]):
        return
    remedy = f"Add {absent[0]} to the skip list"
    if not needs and _under_another_name(parsed, tensor):
        cause = "the skip list has it under another name, which vllm may not take for this one"
        yield loader.doubt(tensor.name, cause, remedy)
    else:
        cause = f"looks for {absent[0]} in the skip list, and without it expects a scale"
        yield loader.fault(tensor.name, "not-on-skip-list", cause, remedy)


def _skips(declaration: Declaration, module: str) -> bool:
    experts = structure.experts_of(module)
    if (listed := declaration.skip_list) is not None:
        return module in listed or experts in listed
    if declaration.skip_parts:
        seen = experts or module
        return not declaration.scaling_of(seen) or any(p in seen for p in declaration.skip_parts)
    return not declaration.scaling_of(module)


def _under_another_name(parsed: ParsedCheckpoint, tensor: FileTensor) -> bool:
    """Whether the list has a name that transformers gives the layer, or vLLM its fused matrix."""
    module, listed = tensor.module, parsed.declaration.skip_list or frozenset()
    parent = module.rpartition(".")[0]
    fused = len(vllm.fused_group(parsed.source, module)) > 1
    names = [f"{parent}.qkv_proj", f"{parent}.gate_up_proj"] * fused
    names += structure.aliases(tensor, parsed.source)
    return any(_skips(parsed.declaration, name) for name in names) or any(
        structure.unwrapped(entry) == structure.unwrapped(module) for entry in listed
    )
