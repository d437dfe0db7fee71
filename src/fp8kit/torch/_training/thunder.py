"""`thunder_executor`: imports Lightning Thunder on first use, and explains a failure."""

import importlib
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from thunder.extend import OperatorExecutor


def thunder_executor() -> "OperatorExecutor":
    """An executor for `thunder.jit`, which runs FP8 dtype conversions and `Linear` layers.

    It also runs `fp8kit.cast`, `round`, `encode` and `decode`, which give the bytes of eager mode.

    A dtype conversion is `fp8kit.cast` with its defaults: NaN gives NaN, and overflow gives Inf, or
    NaN in a format without Inf. A layer gives the same bits as in eager mode.

    Raises:
        ImportError: Thunder is not installed, or cannot be imported with this torch.

    >>> executor = thunder_executor()
    >>> import thunder
    >>> narrow = thunder.jit(lambda x: x.to(torch.float8_e4m3fn), executors=[executor])
    >>> narrow(torch.tensor([0.3, 500.0])).tolist()
    [0.3125, nan]
    """
    try:
        importlib.import_module("thunder.extend")
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"Lightning Thunder cannot be imported ({error}). Install lightning-thunder with "
            "fp8kit's extra [thunder]. Its version 0.2.6 needs torch 2.12 or earlier; this is "
            f"torch {torch.__version__}"
        ) from error
    from fp8kit.torch._training import thunder_verbs  # noqa: F401  # adds the verbs to it
    from fp8kit.torch._training.thunder_ops import EXECUTOR

    return EXECUTOR
