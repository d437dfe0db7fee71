"""Makes vLLM build its models for an H100, on the meta device of a machine that has no GPU.

This runs in vLLM's own environment. Only kernels, devices and media libraries get stand-ins:
the code that builds models and loads weights is vLLM's, unchanged.
"""

import importlib.abc
import importlib.machinery
import logging
import os
import re
import sys
import types
from pathlib import Path
from typing import Any
from unittest import mock

# Modules that are compiled for a GPU, or that only read images and sound.
_ABSENT = re.compile(
    r"(vllm\.(\w+\.)*_\w*C(_\w+)?|vllm\.third_party\.deep_gemm|flashinfer|"
    r"torchvision|torchaudio|torchcodec|cv2|xgrammar|numba|cutlass|cuda|quack)"
    r"(\..*)?"
)


class _Anything(types.ModuleType):
    """A module that has every name."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name.endswith("_bytes"):  # the size of a kernel's buffer
            return lambda *args, **kwargs: 0
        return mock.MagicMock(name=name)


class _StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        absent = _ABSENT.fullmatch(name)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if absent else None

    def create_module(self, spec: Any) -> types.ModuleType:
        return _Anything(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


def install(scratch: Path) -> None:
    """Import vLLM. Nothing may have imported it before."""
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        HF_HUB_OFFLINE="1",
        TRANSFORMERS_VERBOSITY="error",
        VLLM_PLUGINS="",
        CUDA_VISIBLE_DEVICES="",  # with this, vLLM keeps Triton although it finds no driver
        VLLM_LOGGING_LEVEL="CRITICAL",
        VLLM_CACHE_ROOT=str(scratch),
        VLLM_CONFIG_ROOT=str(scratch),
        VLLM_USE_DEEP_GEMM="0",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
    )
    logging.disable(logging.ERROR)
    import torch
    import transformers.modeling_utils  # noqa: F401  (it must see which packages are really there)

    sys.meta_path.insert(0, _StandIns())
    for name in ("Stream", "Event", "current_stream", "set_stream", "synchronize", "empty_cache"):
        setattr(torch.cuda, name, type(name, (mock.MagicMock,), {}))
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.get_device_properties = lambda device=None: types.SimpleNamespace(
        name="NVIDIA H100", major=9, minor=0, total_memory=80 << 30, multi_processor_count=132
    )

    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class H100(NonNvmlCudaPlatform):
        dist_backend = "gloo"

        @classmethod
        def is_pin_memory_available(cls) -> bool:
            return False

    vllm.platforms._current_platform = H100()
    _stand_in_for_kernels()

    import vllm.config.model

    # It asks whether a model transcribes speech, of a class that needs the media libraries.
    vllm.config.model.processor_has_attr = lambda *args, **kwargs: False


def _stand_in_for_kernels() -> None:
    """Layers look their kernels up when they are built, and ask them what the GPU supports."""
    import torch

    # vLLM gives a shape function to each kernel that it finds, and torch knows none of these.
    torch.library.register_fake = lambda *args, **kwargs: lambda function: function

    class Kernels:
        def __getattr__(self, name: str) -> Any:
            return mock.MagicMock(name=name, return_value=True)

    torch.ops._C = Kernels()


def start_process_group(scratch: Path) -> None:
    """The group of one process that vLLM's layers ask for. It does not survive a fork."""
    from vllm import distributed

    store = scratch / f"store-{os.getpid()}"
    distributed.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
    distributed.ensure_model_parallel_initialized(1, 1)


def stop_process_group() -> None:
    from vllm import distributed

    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()
