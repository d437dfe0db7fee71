"""Every use of torch's private API. Check this file against each new release of torch.

Most names are aliases: a Python wrapper would slow each verb, and Dynamo would try to compile it.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self

import torch
from torch import Tensor, distributed, nn
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

pytree = _pytree

# Tracers and transforms

dispatch_mode_count = torch._C._len_torch_dispatch_stack  # export and make_fx each push a mode
dynamo_frame_hook = torch._C._dynamo.eval_frame.get_eval_frame_callback  # set in compiled calls
in_jit_trace = torch._C._is_tracing
in_func_transform = torch._C._are_functorch_transforms_active
is_func_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
is_functionalized = torch._is_functional_tensor


def in_grad_or_vmap() -> bool:
    """Whether `torch.func` is at work, with only such transforms as an op of ours has rules for."""
    if not in_func_transform():
        return False
    levels = torch._C._functorch.get_interpreter_stack()
    return all(level.key().name in ("Grad", "Vmap") for level in levels)


def is_batched(x: Tensor) -> bool:
    """Whether x may stand for many tensors: in `torch.func`, or as autograd's batched gradient."""
    return bool(in_func_transform() or torch._C._functorch.is_legacy_batchedtensor(x))


def in_forward_mode() -> bool:
    """Whether forward-mode differentiation is on."""
    return forward_ad._current_level >= 0


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Within the block, ops make ordinary tensors, whatever is tracing or transforming."""
    with _python_dispatch._disable_current_modes(), torch._C._DisableFuncTorch():
        yield


# The autograd engine

_RERUN = "_checkpoint_without_reentrant_generator.<locals>.recompute_fn"
backward_pass_id = torch._C._current_graph_task_id  # -1 outside a backward pass
call_after_backward = torch.autograd.Variable._execution_engine.queue_callback
running_node = torch._C._current_autograd_node  # None outside a backward pass
next_node_number = torch._C._autograd._get_sequence_nr  # each thread counts the nodes it makes


def node_number(node: Any) -> int:
    """What `next_node_number` was when the forward pass made this node."""
    number: int = node._sequence_nr()
    return number


def in_function_forward() -> bool:
    """Whether the `forward` of an `autograd.Function` is running, whose node exists already."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def in_function_backward(node: Any) -> bool:
    """Whether the `backward` of this node's `autograd.Function` has called us.

    That excludes the node's hooks, and a non-reentrant checkpoint that restores its saved tensors.
    """
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_qualname != _RERUN:
        if frame.f_code.co_qualname.startswith("BackwardCFunction.apply"):
            return frame.f_locals["self"] is node
        frame = frame.f_back
    return False


def in_compiled_autograd() -> bool:
    """Whether the running backward pass is compiled. It avoids Dynamo's slow import."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and module.in_compiled_autograd_region


# Tensors and ops

to_dlpack = torch._C._to_dlpack_versioned
autocast_disabled = torch._C._DisableAutocast
no_torch_function: Any = torch._C._disabled_torch_function_impl
tensor_without_storage = Tensor._make_wrapper_subclass


def was_written_to(x: Tensor) -> bool:
    """Whether an in-place op has changed a tensor that was made outside inference mode."""
    return x._version > 0


def is_mutating(op: Any) -> bool:
    """Whether an op writes to one of its arguments."""
    return bool(op._schema.is_mutable)


def signature_of(op: Any) -> str:
    """An op's schema without its name, as `torch.library.define` takes it."""
    return str(op._schema).removeprefix(op._schema.name)


# Modules and process groups


# A module's own dictionaries, since its `__getattr__` takes as long as a small product.
# Dynamo cannot trace an `attrgetter` in their place.
def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


# What `torch.compile` and the checkpoint wrapper put in the names of modules.
WRAPPER_NAMES = {"_orig_mod", "_checkpoint_wrapped_module"}


def without_wrappers(name: str) -> str:
    """A module's name without the parts that torch's wrappers and peft's layers add."""
    added = WRAPPER_NAMES | {"_fsdp_wrapped_module", "base_layer"}
    return ".".join(part for part in name.split(".") if part not in added)


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP manages a module's parameters."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_resharded_to_fewer_ranks(module: nn.Module) -> bool:
    """Whether an integer `reshard_after_forward` leaves a module's parameters on a smaller mesh."""
    from torch.distributed._composable_state import _module_state_mapping

    # The module does not know which call of `fully_shard` took it. Older torch has one group each.
    states = [reference() for reference in _module_state_mapping.values()]
    return any(
        parameter._module_info.module is module
        for state in states
        for group in getattr(state, "_fsdp_param_groups", None)
        or [getattr(state, "_fsdp_param_group", None)]
        if group and group._use_post_forward_mesh
        for parameter in group.fsdp_params
    )


def process_group(name: Any) -> "distributed.ProcessGroup":
    """The group that has this `group_name`."""
    return distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined]


class LoadingModule(nn.Module):
    """A module with a `load_state_dict` pre-hook in its class, which needs no registering."""

    def _before_loading(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        raise NotImplementedError

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._before_loading(*arguments)
        super()._load_from_state_dict(*arguments)


class ConvertingModule(nn.Module):
    """A module that decides what `.to`, `.cuda`, `.type` and the like do to its tensors."""

    def _converted(self, tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(lambda tensor: self._converted(tensor, fn), recurse)  # type: ignore[no-untyped-call]
        return self


class WatchedModule(nn.Module):
    """A module that is told before anyone lists its parameters, or changes them all at once."""

    def _before_listing(self) -> dict[str, Any] | None:
        """What to list in place of the parameters, if anything."""
        raise NotImplementedError

    def _is_changed_by(self, convert: Callable[[Tensor], Tensor]) -> bool:
        """Whether a call of `.to`, `.float` or the like has anything to do."""
        raise NotImplementedError

    @property
    def _parameters(self) -> dict[str, Any]:  # type: ignore[override]
        return self._before_listing() or unwatched_parameters(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return nn.Module._apply(self, fn, recurse) if self._is_changed_by(fn) else self


def unwatched_parameters(module: nn.Module) -> dict[str, Any]:
    """`parameters_of`, without telling a `WatchedModule`."""
    parameters: dict[str, Any] = vars(module)["_parameters"]
    return parameters
