"""What a C++ programmer meets: the manual's examples, SYCL's spellings, and compile errors."""

import re
import subprocess

import pytest

import fp8kit as fp8
from fp8kit._spec.catalogue import Fields

from support import inputs
from support.header import STRICT, spell
from support.needs import ROOT, tool

COMPILERS = pytest.mark.parametrize("compiler", ["g++", "clang++"])
PREAMBLE = "#include <fp8kit/fp8.hpp>\nusing namespace fp8kit;\n"

# As the extension's synopsis has them. Singles take arrays too, and each C type is its own.
SPELLINGS = """
template <class T, class... Integers>
bool survives() {
  return ((static_cast<Integers>(T(Integers(4))) == 4) && ...);
}

template <template <std::size_t> class X>
bool works() {
  const float one[] = {4}, two[] = {4, 8};
  std::uint32_t seed = 1;
  const stochastic_seed stream(&seed);
  const X<1> single(one, rounding::toward_zero), zero{};
  const X<2> pair(two), listed(4.0f, 8.0f), drawn(two, stream, saturation::none);
  return survives<X<1>, char, signed char, short, int, long, long long, unsigned char,
                  unsigned short, unsigned, unsigned long, unsigned long long>() &&
         single && zero.vals[0] == 0 && pair.vals[0] == single.vals[0] &&
         listed.vals[1] == pair.vals[1] && drawn.vals[1] == pair.vals[1] && *stream.pseed != 1;
}

int main() { return !(works<fp8_e4m3_x>() && works<fp8_e5m2_x>() && works<fp8_e8m0_x>()); }
"""

DEDUCED = """
template <class Format, std::size_t N>
int first_code(basic_fp8<Format, N> x) { return x.vals[0]; }

int main() {
  const float two[] = {1, 2};
  fp8_e4m3_x listed(1.f, 2.f), array(two), packed(std::array{1.0, 2.0}, rounding::upward);
  fp8_e5m2_x single(1.f, rounding::to_even, saturation::none), copied(single);
  fp8_e8m0_x scale(4);
  static_assert(std::is_same_v<decltype(listed), fp8_e4m3_x2> && sizeof(listed) == 2);
  static_assert(std::is_same_v<decltype(copied), fp8_e5m2> && std::is_trivial_v<fp8_e5m2>);
  static_assert(std::is_same_v<decltype(std::numeric_limits<fp8_e8m0>::max()), decltype(scale)>);
  fp8_e4m3_x four(1.f, 2.f, 3.f, 4.f);
  fp8_e4m3_x three(std::array{1.f, 2.f, 3.f});
  static_assert(std::is_same_v<decltype(four), fp8_e4m3_x<4>> && sizeof(three) == 3);
  basic_fp8<fp8_format<5, 2>> general = single;
  copied = general = 2;
  return !(listed.vals[1] == 0x40 && array.vals[1] == 0x40 && packed.vals[1] == 0x40 &&
           first_code(copied) == 0x40 && first_code(scale) == 129 &&
           four.vals[3] == 0x48 && three.vals[2] == 0x44);
}
"""

LAYOUTS = """
template <class T, std::size_t size, std::size_t alignment>
constexpr bool is_laid_out = sizeof(T) == size && alignof(T) == alignment && std::is_trivial_v<T>;
using Unpacked = basic_fp8<fp8_format<2, 1, nan_encoding::none>, 2>;
static_assert(is_laid_out<fp4_e2m1, 1, 1> && is_laid_out<Unpacked, 2, 2>);
static_assert(is_laid_out<fp4_e2m1_x2, 1, 1> && is_laid_out<fp4_e2m1_x<32>, 16, 16>);
static_assert(is_laid_out<fp8_e4m3_x<3>, 3, 1> && is_laid_out<fp6_e2m3_x<12>, 12, 4>);
static_assert(is_laid_out<fp8_e5m2_x<32>, 32, 16>);
static_assert(fp4_e2m1_x<4>::from_codes(0xF1, 0xF2, 3, 4).bytes[0] == 0x21);
static_assert(fp4_e2m1_x<4>::from_codes(1, 2, 3, 4).unpack().vals[3] == 4);
static_assert(fp4_e2m1_x2(Unpacked::from_codes(1, 2)).code(1) == 2);
static_assert(!std::is_constructible_v<fp8_e4m3_x<4>, float, float, float>);
static_assert(!std::is_constructible_v<fp8_e4m3_x<3>, float, float, double>);
static_assert(!std::is_constructible_v<fp4_e2m1_x<4>, std::array<float, 2>>);
"""
ALIASES = ["fp8_e4m3fnuz", "fp8_e5m2fnuz", "fp8_e4m3b11fnuz", "fp6_e2m3", "fp6_e3m2", "fp4_e2m1"]

MISUSES = {
    "at least one value": "fp8_e4m3_x<0> none;",
    "an even number": "fp4_e2m1_x<3> odd;",
    "at most 4 bits": "packed_fp4<fp6_e2m3::format_type, 2> wide;",
    "shorter than the block": "float few[16]; auto a = quantize_mx<fp8_e4m3_x<32>>(few);",
    "floats or 16-bit floats": "double doubles[16]; auto b = quantize_nvfp4(doubles, 1);",
}

# The formats that CUDA converts to, with their types.
PAIRS = {
    "e4m3": "fp8_e4m3",
    "e5m2": "fp8_e5m2",
    "e2m3": "fp6_e2m3",
    "e3m2": "fp6_e3m2",
    "e2m1": "fp4_e2m1",
}
PAIR_KERNEL = "__global__ void to(float low, float high, T_x2* y) { *y = T_x2(low, high); }\n"
BLOCK_KERNEL = """
__global__ void to(const float* x, mx_block<T_x<32>>* y) { *y = quantize_mx<T_x<32>>(x); }
"""
NVFP4_KERNELS = """
__global__ void to(const __half* x, float amax, nvfp4_block* y) {
  *y = quantize_nvfp4(x, nvfp4_tensor_scale(amax));
}
__global__ void from(const nvfp4_block* x, float whole, float* y) {
  dequantize_nvfp4(*x, whole, y);
}
"""
# How many of PAIRS each target has an instruction for.
TARGETS = {"sm_80": 0, "sm_89": 2, "sm_90a": 2, "sm_100": 2, "sm_100a": 5, "sm_120f": 5}

KERNELS = """
__global__ void nearest(const float* x, const __half* h, fp8_e4m3* a, fp8_e5m2* b) {
  *a = *x;
  *b = fp8_e5m2(*h, rounding::to_even, saturation::none);
}
__global__ void others(const float* x, const double* d, fp8_e4m3* a, fp8_e5m2* b) {
  *a = fp8_e4m3(*x, rounding::toward_zero);
  *b = *d;
}
"""

REFUSED = {
    "needs ExponentBits >= 1": Fields(0, 3, 1, "all_ones"),
    "at most 8 bits": Fields(5, 3, 15, "all_ones"),
    "ieee needs infinity": Fields(4, 3, 7, "ieee"),
    "infinity needs a NaN": Fields(4, 3, 7, None, infinity=True),
    "an unsigned format needs": Fields(4, 3, 7, "negative_zero", signed=False),
    "Zero = false needs": Fields(4, 3, 7, "all_ones", zero=False),
    "no positive finite value": Fields(1, 0, 0, "all_ones"),
    "exact in float32": Fields(4, 3, 148, "all_ones"),
}


def examples(language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs/cpp.md").read_text(), re.S)


def ptx_of(source, folder, arch, *options):
    """The PTX of each kernel, once ptxas has accepted it."""
    (folder / "kernel.cu").write_text(source)
    command = [tool("nvcc"), "-std=c++17", "-Werror=all-warnings", f"-I{fp8.get_include()}"]
    command += [f"-arch={arch}", *options, "-cubin", "--keep", "kernel.cu"]
    subprocess.run(command, cwd=folder, check=True)
    return (folder / "kernel.ptx").read_text().split(".entry")[1:]


def conversions(kernel):
    return re.findall(r"cvt\.rn\.satfinite\.(e\dm\d)", kernel)


def run(compiler, source, folder, *options):
    command = [tool(compiler), *STRICT, *options, "-xc++", "-", "-o", folder / "program"]
    subprocess.run(command, input=source, text=True, check=True)
    return subprocess.check_output([folder / "program"], text=True)


def errors(compiler, source):
    command = [tool(compiler), *STRICT, "-fsyntax-only", "-xc++", "-"]
    result = subprocess.run(command, input=PREAMBLE + source, text=True, capture_output=True)
    return [line for line in result.stderr.splitlines() if "error:" in line]


@COMPILERS
def test_the_manuals_program_prints_what_it_says(compiler, tmp_path):
    (source,) = examples("cpp")
    printed = run(compiler, source, tmp_path, "-O3", "-ffast-math")
    assert printed.splitlines() == re.findall(r"printf.*// (.*)", source)


@COMPILERS
def test_sycls_spellings_work(compiler, tmp_path):
    run(compiler, PREAMBLE + SPELLINGS, tmp_path, "-std=c++20", "-Wpedantic", "-Wshadow")


@COMPILERS
def test_the_count_is_deduced_in_cpp17(compiler, tmp_path):
    run(compiler, PREAMBLE + DEDUCED, tmp_path, "-Wpedantic", "-Wshadow")


def test_each_mode_calls_the_right_spirv_builtin(tmp_path):
    source = (ROOT / "tests/support/header/spirv_stand_ins.cpp").read_text()
    for flags, called in (
        (["-DFP8KIT_SPIRV_BUILTINS"], [1, 2, 3, 4, 5, 6, 7, 8]),
        ([], [56, 56, 60, 60] * 2),
    ):
        printed = run("g++", source, tmp_path, "-D__SYCL_DEVICE_ONLY__", *flags)
        # Then come `propagate`, another rounding, NaN and a float, which no builtin may take.
        assert list(map(int, printed.split())) == [*called, 56, 56, 0xFF, 56]


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90"])
def test_cuda_converts_in_hardware_where_it_can(tmp_path, arch):
    found = [sorted(set(conversions(text))) for text in ptx_of(PREAMBLE + KERNELS, tmp_path, arch)]
    assert found == [[] if arch == "sm_80" else ["e4m3", "e5m2"], []]


@pytest.mark.slow
@pytest.mark.parametrize("arch", TARGETS)
def test_cuda_converts_a_pair_in_one_instruction(tmp_path, arch):
    source = "".join(PAIR_KERNEL.replace("T_", f"{name}_") for name in PAIRS.values())
    kernels = ptx_of(PREAMBLE + source, tmp_path, arch)
    for at, (format, text) in enumerate(zip(PAIRS, kernels, strict=True)):
        assert conversions(text) == [format] * (at < TARGETS[arch])
        if conversions(text):
            # The first operand goes to the upper half. The result must pass through an xor.
            low, high = (re.search(rf"(%\w+), \[\w+_param_{n}\]", text)[1] for n in (0, 1))
            result = re.search(rf"x2\.f32 pair, {high}, {low}; cvt\S+ (%\w+),", text)[1]
            uses = re.findall(rf"^\s*([\w.]+)\s+%\w+,.*{result}\b", text, re.M)
            assert uses == ["xor.b32"]


@pytest.mark.slow
@pytest.mark.parametrize("arch", TARGETS)
def test_cudas_blocks_are_exact_under_fast_math_and_stay_in_registers(tmp_path, arch):
    source = "".join(BLOCK_KERNEL.replace("T_", f"{name}_") for name in PAIRS.values())
    kernels = ptx_of(PREAMBLE + source + NVFP4_KERNELS, tmp_path, arch, "--use_fast_math")
    known = list(PAIRS)[: TARGETS[arch]]
    expected = [*([format] * 16 for format in PAIRS), ["e4m3"] + ["e2m1"] * 8, []]
    for text, formats in zip(kernels, expected, strict=True):
        assert sorted(conversions(text)) == sorted(each for each in formats if each in known)
        exact = r"(ld|st|mov|selp)\..*|(mul|div)\.rn\.f32|cvt\.rn\.satfinite\.e\dm\dx2\.f32"
        for instruction in re.findall(r"\b[a-z][\w.]*\.b?f(?:16|32|64)\b", text):
            assert re.fullmatch(exact, instruction)
        assert not re.findall(r"\.local\b|\bcall\b", text)


@COMPILERS
def test_every_format_compiles_and_has_pythons_defaults(compiler):
    lines = [
        f"static_assert(std::numeric_limits<{spell(*format._fields)}>::max().vals[0] "
        f"== {format.values.tolist().index(format.max)});"
        for format in inputs.FORMATS
    ]
    for nan in ("ieee", "all_ones", "negative_zero", None):
        short = f"basic_fp8<fp8_format<3, 2, nan_encoding::{nan or 'none'}>>"
        full = spell(*fp8.Format(3, 2, nan=nan)._fields)
        lines.append(f"static_assert(std::is_same_v<{short}, {full}>);")
    for name in ALIASES:
        format = fp8.Format.of(name[4:] if name.endswith("fnuz") else name[4:] + "fn")
        lines.append(f"static_assert(std::is_same_v<{name}, {spell(*format._fields)}>);")
    assert errors(compiler, LAYOUTS + "\n".join(lines)) == []


@COMPILERS
def test_misuses_and_formats_that_python_refuses_do_not_compile(compiler):
    source = "".join(f"{spell(*fields)} x{at};\n" for at, fields in enumerate(REFUSED.values()))
    found = "\n".join(errors(compiler, source + "\n".join(MISUSES.values())))
    for message in MISUSES:
        assert message in found
    for message, fields in REFUSED.items():
        assert message in found
        with pytest.raises(ValueError, match=r"format|nan|zero|float32"):
            fp8.Scheme(fp8.Format(**fields._asdict()))


@pytest.mark.slow
def test_the_manuals_cuda_kernel_compiles_to_integer_instructions(tmp_path):
    (text,) = ptx_of(examples("cuda")[0], tmp_path, "sm_80")
    assert "st.global" in text
    assert not re.findall(r"\.b?f(?:16|32|64)\b|\.local\b|\bcall\b", text)


@pytest.mark.slow
def test_the_manuals_block_kernel_converts_in_pairs(tmp_path):
    (text,) = ptx_of(examples("cuda")[1], tmp_path, "sm_100a")
    assert conversions(text) == ["e2m1"] * 16
