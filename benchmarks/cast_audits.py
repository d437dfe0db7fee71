"""Audit the casts of peers, and print the table of docs/testing.md."""

import functools
from importlib.metadata import version

import jax.numpy as jnp
import numkong
import numpy as np
import onnx
import onnxruntime
import torch

import fp8kit as fp8
from fp8kit.testing import audit_cast


def with_ml_dtypes(x, format):
    return x.astype(format.dtype)


def with_jax(x, format):
    if x.dtype == np.float64:
        raise TypeError("without jax_enable_x64, it would be narrowed before the cast")
    return jnp.asarray(x).astype(format.dtype)


def with_torch(x, format):
    tensor = torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))
    return tensor.to(getattr(torch, format.name))


@functools.cache
def onnx_session(format, **attributes):
    """A cast from float32 and back, because onnxruntime returns few formats as they are."""
    helper, wide = onnx.helper, onnx.TensorProto.FLOAT
    narrow = getattr(onnx.TensorProto, format.name_in("onnx"))
    nodes = [
        helper.make_node("Cast", ["x"], ["narrow"], to=narrow, **attributes),
        helper.make_node("Cast", ["narrow"], ["y"], to=wide),
    ]
    x, y = (helper.make_tensor_value_info(name, wide, [None]) for name in "xy")
    graph = helper.make_graph(nodes, "cast", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)], ir_version=12)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def with_onnxruntime(x, format, saturate):
    return onnx_session(format, saturate=saturate).run(None, {"x": x})[0]


def with_numkong(x, format):
    return numkong.astype(x, format.name.removeprefix("float8_").removesuffix("fn"))


OCP, FNUZ = ["e4m3fn", "e5m2"], ["e4m3fnuz", "e5m2fnuz"]
PEERS = [
    ("fp8kit", "", fp8.encode, [*OCP, *FNUZ, "e8m0fnu"]),
    ("ml_dtypes", "", with_ml_dtypes, [*OCP, *FNUZ, "e8m0fnu"]),
    ("jax", "", with_jax, [*OCP, *FNUZ, "e8m0fnu"]),
    ("torch", "", with_torch, [*OCP, *FNUZ, "e8m0fnu"]),
    ("onnxruntime", ", `saturate=1`", functools.partial(with_onnxruntime, saturate=1), OCP + FNUZ),
    ("onnxruntime", ", `saturate=0`", functools.partial(with_onnxruntime, saturate=0), OCP + FNUZ),
    ("numkong", "", with_numkong, OCP),
]


def fault(name, example):
    return f"{name}: {example.source} {example.input!r} gives {example.actual!r}"


def main():
    print("| Cast | Formats | Rounding | Overflow | Faults, each with its smallest example |")
    print("|---|---|---|---|---|")
    for package, option, function, names in PEERS:
        rows = {}
        for name in names:
            format = fp8.Format.of(name)
            audit = audit_cast(functools.partial(function, format=format), format)
            faults = "<br>".join(fault(*each) for each in audit.examples.items()) or "none"
            rows.setdefault(f"{audit.rounding} | {audit.overflow} | {faults}", []).append(name)
        peer = f"{package} {version(package).partition('+')[0]}{option}"
        for verdict, formats in rows.items():
            print(f"| {peer} | {', '.join(formats)} | {verdict} |")


if __name__ == "__main__":
    main()
