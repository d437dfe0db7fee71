"""Runs the text of a StableHLO module on NumPy arrays."""

import jax
import numpy as np
from jax.extend.backend import get_backend
from jax.interpreters import mlir
from jaxlib import xla_client
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from fp8kit.compilers.mlir import from_attribute


def in_xla(text, *arguments):
    backend = get_backend("cpu")
    devices = xla_client.DeviceList(tuple(backend.devices()[:1]))
    program = backend.compile_and_load(text, devices, xla_client.CompileOptions())
    return [np.asarray(result) for result in program.execute(list(map(jax.device_put, arguments)))]


def in_interpreter(text, *arguments):
    def attribute(x):
        kind = ir.RankedTensorType.get(x.shape, mlir.dtype_to_ir_type(x.dtype))
        return ir.Attribute.parse(f'dense<"0x{x.tobytes().hex()}"> : {kind}')

    def array(result):
        return (
            from_attribute(str(result))
            if result.type.element_type.width <= 8
            and isinstance(result.type.element_type, ir.FloatType)
            else np.array(result)
        )

    with mlir.make_ir_context(), ir.Location.unknown():
        results = stablehlo.eval_module(ir.Module.parse(text), list(map(attribute, arguments)))
        return list(map(array, results))


RUNNERS = {"XLA": in_xla, "interpreter": in_interpreter}
