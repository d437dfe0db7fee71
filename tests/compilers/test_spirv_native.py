"""The native shaders are validated, and run with a model in place of the extension."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest

import fp8kit as fp8
from fp8kit.compilers import spirv
from fp8kit.compilers.spirv._glslang import compile_glsl

from support import oracle, vulkan
from support.compare import assert_same_bytes
from support.needs import tool

FORMATS = [fp8.Format.of("e4m3fn"), fp8.Format.of("e5m2")]
TYPES = {
    "float16": "16",
    "bfloat16": "16 BFloat16KHR",
    "float32": "32",
    FORMATS[0]: "8 Float8E4M3EXT",
    FORMATS[1]: "8 Float8E5M2EXT",
}
FLOATS = ["float16", "bfloat16", "float32"]
CAPABILITIES = {
    "float16": {"Float16", "Int16", "DenormPreserve"},
    "bfloat16": {"Float16", "Int16", "BFloat16TypeKHR"},
    "float32": set(),
}
# Each float type with each format and each overflow, and every mode of each format.
CASES = [
    (source, format, rounding, overflow)
    for (s, source), (f, format), (r, rounding), (o, overflow) in itertools.product(
        *map(
            enumerate, (FLOATS, FORMATS, ("nearest_even", "stochastic"), ("nonfinite", "saturate"))
        )
    )
    if (s + f + r + o) % 2
]


@pytest.fixture(scope="module")
def _float8_tools():
    vulkan.require_float8_tools()


def check_module(source, target, wide, **options):
    """It has one conversion, of the right types, which is decorated only if it saturates."""
    assembly = vulkan.validated(spirv.binary(source, target, form="native", **options))
    always = {"Shader", "Float8EXT", "Int8", "SignedZeroInfNanPreserve"}
    assert set(re.findall(r"OpCapability (\w+)", assembly)) == always | CAPABILITIES[wide]
    assert 'OpExtension "SPV_EXT_float8"' in assembly
    modes = set(re.findall(r"OpExecutionMode \S+ (\w+Preserve \d+)", assembly))
    assert modes == {f"SignedZeroInfNanPreserve {wide[-2:]}"} | (
        {"DenormPreserve 16"} if wide == "float16" else set()
    )

    made = {name: rest.split() for name, rest in re.findall(r"(%\w+) = (.*)", assembly)}
    [(result, (_, _, operand))] = [item for item in made.items() if item[1][0] == "OpFConvert"]
    for value, element in ((operand, source), (result, target)):
        vector = made[made[value][1]]
        assert " ".join(made[vector[1]]) == f"OpTypeFloat {TYPES[element]}"
    saturated = re.findall(r"OpDecorate (\S+) SaturatedToLargestFloat8NormalConv", assembly)
    assert saturated == [result] * (options.get("overflow") == "saturate")


@pytest.mark.usefixtures("_float8_tools")
@pytest.mark.parametrize(("source", "format", "rounding", "overflow"), CASES, ids=str)
def test_an_encoding_module(source, format, rounding, overflow):
    check_module(source, format, source, rounding=rounding, overflow=overflow)


@pytest.mark.usefixtures("_float8_tools")
@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("target", FLOATS)
def test_a_decoding_module(format, target):
    check_module(format, target, target)


# The extension as a table of the source's bits for each value, and one past the max. It takes
# only values that need no rounding, so what passes holds however a driver rounds.
MODEL = """
#define STEP(value) code += uint(magnitude >= value); exact += uint(magnitude == value);
uint model_one(uint bits, bool saturate) {{
  uint magnitude = bits & {sign}u - 1u, code = 0u, exact = uint(magnitude == 0u);
  {steps}
  if (magnitude > {infinity}u || (code <= {max}u && exact == 0u)) code = {nan}u;
  else if (code > {max}u) code -= uint(saturate);
  return code | (bits >= {sign}u ? 0x80u : 0u);
}}
uvec4 model(uvec4 bits, bool saturate) {{
  for (int i = 0; i < 4; i++) bits[i] = model_one(bits[i], saturate);
  return bits;
}}
#define u16vec4 uvec4
#define uint16BitsToFloat16(bits) (bits)
#define uintBitsToBFloat16EXT(bits) (bits)
#define uintBitsToFloat(bits) (bits)
#define float{name}BitsToUintEXT(codes) (codes)
#define saturatedConvertEXT(result, bits) result = model(bits, true)
"""


def modelled(source, format, overflow):
    """The native stochastic shader, with only the extension's types and functions replaced."""
    tool("glslang")
    dtype = np.dtype(getattr(ml_dtypes, source, source))
    with np.errstate(over="ignore"):
        *ladder, infinity = (
            np.append(oracle.ladder(format), np.inf).astype(dtype).view(f"u{dtype.itemsize}")
        )
    name = f"e{format.exponent_bits}m{format.mantissa_bits}"
    model = MODEL.format(
        name=name,
        steps=" ".join(f"STEP({bits}u)" for bits in ladder[1:]),
        sign=1 << 8 * dtype.itemsize - 1,
        infinity=infinity,
        max=len(ladder) - 2,
        nan=np.array(np.nan, format.dtype).view(np.uint8),
    )
    text = spirv.glsl(source, format, rounding="stochastic", overflow=overflow, form="native")
    text = re.sub(r"(?m)^(#extension|spirv_execution_mode).*", "", text)
    text = re.sub(r"TARGET_VECTOR\((.*)\);", r"model(\1, false);", text)
    text = text.replace(f"f{name}vec4", "uvec4").replace("#version 450", f"#version 450{model}")
    return vulkan.Shader(compile_glsl(text), np.uint8)


@pytest.mark.parametrize("overflow", ["nonfinite", "saturate"])
@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("source", FLOATS)
def test_the_stochastic_layer(source, format, overflow):
    run, x = modelled(source, format, overflow), vulkan.hard_inputs(format, source)
    stream = {"seed": 2**63 + 11, "offset": 2**35 - 1003}
    expected = fp8.encode(x, format, rounding="stochastic", overflow=overflow, **stream)
    assert_same_bytes(run(x, **stream), expected, x)
    if source == "float32":
        x, expected = vulkan.stochastic_thresholds(format, seed=7)
        assert_same_bytes(run(x, seed=7), expected, x)
