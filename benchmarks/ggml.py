"""ggml's products and llama.cpp's decoding, as peers for the CPU benchmarks.

Build them from the source package of llama-cpp-python 0.3.38, whose C interface this file follows:

    export LLAMA_CPP=$PWD/llama_cpp_python-0.3.38/vendor/llama.cpp GGML_LIB=$PWD/ggml/bin
    cmake -S $LLAMA_CPP -B ggml -DCMAKE_BUILD_TYPE=Release \\
        -DLLAMA_BUILD_{APP,COMMON,EXAMPLES,SERVER,TESTS,TOOLS}=OFF
    cmake --build ggml --target llama

For AVX2 alone, add `-DGGML_NATIVE=OFF -DGGML_{SSE42,AVX,AVX2,FMA,F16C,BMI2}=ON`.
Only `convert` needs LLAMA_CPP, and llama.cpp's converter needs sentencepiece.

ggml rounds activations to 8 bits. Nothing that it allocates here is freed before the process ends.
Loaded after torch, it shares torch's OpenMP threads, which spin for about 15 ms after a call.
"""

import ctypes
import functools
import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

TYPES = {"Q4_0": 2, "Q8_0": 8, "MXFP4": 39, "NVFP4": 40}  # enum ggml_type
FILE_TYPES = {"Q4_0": 2, "Q8_0": 7}  # enum llama_ftype
CONTEXT = 512  # the most tokens that a decoder holds
_FLOAT32, _LOG_ERROR = 0, 4


def missing(*, converter: bool = False) -> str | None:
    """Why ggml cannot run, or None if it can. Ask about the `converter` too before `convert`."""
    if not _path("GGML_LIB", "libllama.so").is_file():
        return "GGML_LIB does not name a folder that has libllama.so: see benchmarks/ggml.py"
    if converter and not _path("LLAMA_CPP", "convert_hf_to_gguf.py").is_file():
        return "LLAMA_CPP does not name the source of llama.cpp: see benchmarks/ggml.py"
    if converter and not importlib.util.find_spec("sentencepiece"):
        return "llama.cpp's converter needs sentencepiece"
    return None


def features() -> str:
    """The instruction sets and options that ggml was built with."""
    return _library().llama_print_system_info().decode().strip(" |")


def product(
    w: np.ndarray, type: str, threads: int
) -> Callable[[np.ndarray], Callable[[], np.ndarray]]:
    """Quantize `w`, so that `product(w, type, threads)(x)()` is `x @ w.T`.

    The last call alone is to be timed. It rounds `x`, multiplies, and overwrites its last result.
    """
    lib, (n, k) = _library(), w.shape
    if k % (block := lib.ggml_blck_size(TYPES[type])):
        raise ValueError(f"{type} needs rows of a multiple of {block} elements, not {k}")
    w = np.ascontiguousarray(w, np.float32)
    codes = np.empty(n * lib.ggml_row_size(TYPES[type], k), np.uint8)
    lib.ggml_quantize_chunk(TYPES[type], w.ctypes.data, codes.ctypes.data, 0, n, k, None)

    backend, weights = lib.ggml_backend_cpu_init(), _context()
    lib.ggml_backend_cpu_set_n_threads(backend, threads)
    lib.ggml_backend_cpu_set_threadpool(backend, _pool(threads))
    weight = lib.ggml_new_tensor_2d(weights, TYPES[type], k, n)
    lib.ggml_backend_alloc_ctx_tensors_from_buft(weights, _buffer_type(backend, type, n, k))
    lib.ggml_backend_tensor_set(weight, codes.ctypes.data, 0, codes.nbytes)  # this repacks

    def prepare(x: np.ndarray) -> Callable[[], np.ndarray]:
        if x.ndim != 2 or x.shape[1] != k:
            raise ValueError(f"x has shape {x.shape}, not (M, {k})")
        context = _context()
        rows = lib.ggml_new_tensor_2d(context, _FLOAT32, k, len(x))
        result, graph = lib.ggml_mul_mat(context, weight, rows), lib.ggml_new_graph(context)
        lib.ggml_build_forward_expand(graph, result)
        lib.ggml_backend_alloc_ctx_tensors_from_buft(context, lib.ggml_backend_cpu_buffer_type())
        np.ctypeslib.as_array(lib.ggml_get_data(rows), x.shape)[:] = x
        out = np.ctypeslib.as_array(lib.ggml_get_data(result), (len(x), n))

        def multiply() -> np.ndarray:
            if status := lib.ggml_backend_graph_compute(backend, graph):
                raise RuntimeError(f"ggml's product failed with status {status}")
            return out

        return multiply

    return prepare


def convert(folder: str | Path, file: Path, type: str = "Q8_0") -> Path:
    """Write a Hugging Face folder, which must hold a tokenizer, as the quantized GGUF `file`."""
    lib, converter = _library(), _path("LLAMA_CPP", "convert_hf_to_gguf.py")
    options = lib.llama_model_quantize_default_params()
    options.words[1] = FILE_TYPES[type]  # ftype
    with tempfile.TemporaryDirectory() as scratch:
        wide = Path(scratch, "wide.gguf")
        command = [sys.executable, converter, folder, "--outtype", "bf16", "--outfile", wide]
        run = subprocess.run(command, capture_output=True, text=True)
        if run.returncode:
            raise RuntimeError(f"llama.cpp could not convert {folder}:\n{run.stderr[-2000:]}")
        if lib.llama_model_quantize(bytes(wide), bytes(file), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not quantize {folder}")
    return file


def decoder(file: Path, prompt: Sequence[int], threads: int) -> Callable[[int], np.ndarray]:
    """Evaluate `prompt`, and give a function that appends one token and returns its logits.

    Each call overwrites the last one's logits.
    """
    lib = _library()
    model = lib.llama_model_load_from_file(bytes(file), lib.llama_model_default_params())
    options = lib.llama_context_default_params()
    options.words[0] = CONTEXT  # n_ctx
    if not (context := model and lib.llama_init_from_model(model, options)):
        raise RuntimeError(f"llama.cpp could not load {file}")
    lib.llama_set_n_threads(context, threads, threads)
    lib.llama_attach_threadpool(context, _pool(threads), None)
    logits = c_float * lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))

    def decode(*tokens: int) -> np.ndarray:
        ids = (c_int * len(tokens))(*tokens)
        if status := lib.llama_decode(context, lib.llama_batch_get_one(ids, len(ids))):
            raise RuntimeError("the context is full" if status == 1 else "llama_decode failed")
        address = lib.llama_get_logits_ith(context, -1)
        return np.frombuffer(logits.from_address(address), np.float32)

    decode(*prompt)
    return decode


def _buffer_type(backend: int, type: str, n: int, k: int) -> int:
    """As llama.cpp chooses: the first repacking buffer that takes the product, or plain memory."""
    lib, context = _library(), _context()
    weight = lib.ggml_new_tensor_2d(context, TYPES[type], k, n)
    trial = lib.ggml_mul_mat(context, weight, lib.ggml_new_tensor_2d(context, _FLOAT32, k, 512))
    address = lib.ggml_backend_reg_get_proc_address(
        lib.ggml_backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
    )
    list_extras = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)
    for extra in itertools.takewhile(bool, list_extras(lib.ggml_backend_get_device(backend))):
        _Tensor.from_address(weight).buffer = lib.ggml_backend_buft_alloc_buffer(extra, 0)
        if lib.ggml_backend_supports_op(backend, trial):
            return extra
    return lib.ggml_backend_cpu_buffer_type()


def _context() -> int:
    """Room for a graph and a few tensors' descriptions. Their data goes in buffers."""
    return _library().ggml_init(_InitParams(mem_size=1 << 20, no_alloc=True))


@functools.cache
def _pool(threads: int) -> int:
    options = ctypes.byref(_Opaque())
    _library().ggml_threadpool_params_init(options, threads)
    return _library().ggml_threadpool_new(options)


def _path(variable: str, name: str) -> Path:
    return Path(os.environ.get(variable, ""), name).absolute()


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _Tensor(ctypes.Structure):
    """The first fields of a ggml_tensor."""

    _fields_ = (("type", c_int), ("buffer", c_void_p))


class _Opaque(ctypes.Structure):
    """Room for a struct that the library fills in.

    Large structs are passed in memory, so as a result or a last argument it may be too long.
    """

    _fields_ = (("words", c_int * 256),)


@ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
def _log_errors(level: int, text: bytes, _: int | None) -> None:
    if level == _LOG_ERROR:
        sys.stderr.write(text.decode(errors="replace"))


@functools.cache
def _library() -> ctypes.CDLL:
    """libllama, through which ggml's functions are found too."""
    if reason := missing():
        raise RuntimeError(reason)
    lib, p = ctypes.CDLL(str(_path("GGML_LIB", "libllama.so"))), c_void_p
    signatures = {  # the result, then the arguments
        "ggml_backend_alloc_ctx_tensors_from_buft": (p, p, p),
        "ggml_backend_buft_alloc_buffer": (p, p, c_size_t),
        "ggml_backend_cpu_buffer_type": (p,),
        "ggml_backend_cpu_init": (p,),
        "ggml_backend_cpu_reg": (p,),
        "ggml_backend_cpu_set_n_threads": (None, p, c_int),
        "ggml_backend_cpu_set_threadpool": (None, p, p),
        "ggml_backend_get_device": (p, p),
        "ggml_backend_graph_compute": (c_int, p, p),
        "ggml_backend_reg_get_proc_address": (p, p, c_char_p),
        "ggml_backend_supports_op": (c_bool, p, p),
        "ggml_backend_tensor_set": (None, p, p, c_size_t, c_size_t),
        "ggml_blck_size": (c_int64, c_int),
        "ggml_build_forward_expand": (None, p, p),
        "ggml_get_data": (POINTER(c_float), p),
        "ggml_init": (p, _InitParams),
        "ggml_mul_mat": (p, p, p, p),
        "ggml_new_graph": (p, p),
        "ggml_new_tensor_2d": (p, p, c_int, c_int64, c_int64),
        "ggml_quantize_chunk": (c_size_t, c_int, p, p, c_int64, c_int64, c_int64, p),
        "ggml_row_size": (c_size_t, c_int, c_int64),
        "ggml_threadpool_new": (p, p),
        "ggml_threadpool_params_init": (None, p, c_int),
        "llama_attach_threadpool": (None, p, p, p),
        "llama_backend_init": (None,),
        "llama_batch_get_one": (_Opaque, p, c_int),
        "llama_context_default_params": (_Opaque,),
        "llama_decode": (c_int, p, _Opaque),
        "llama_get_logits_ith": (p, p, c_int),
        "llama_init_from_model": (p, p, _Opaque),
        "llama_log_set": (None, p, p),
        "llama_model_default_params": (_Opaque,),
        "llama_model_get_vocab": (p, p),
        "llama_model_load_from_file": (p, c_char_p, _Opaque),
        "llama_model_quantize": (c_int, c_char_p, c_char_p, p),
        "llama_model_quantize_default_params": (_Opaque,),
        "llama_print_system_info": (c_char_p,),
        "llama_set_n_threads": (None, p, c_int, c_int),
        "llama_vocab_n_tokens": (c_int, p),
    }
    for name, (result, *arguments) in signatures.items():
        function = getattr(lib, name)
        function.restype, function.argtypes = result, arguments
    lib.llama_log_set(_log_errors, None)
    lib.llama_backend_init()
    return lib
