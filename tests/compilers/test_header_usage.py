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
  basic_fp8<fp8_format<5, 2>> general = single;
  copied = general = 2;
  return !(listed.vals[1] == 0x40 && array.vals[1] == 0x40 && packed.vals[1] == 0x40 &&
           first_code(copied) == 0x40 && first_code(scale) == 129);
}
"""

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


def example(language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs/cpp.md").read_text(), re.S)[1]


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
    source = example("cpp")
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
    source, ptx = tmp_path / "kernel.cu", tmp_path / "kernel.ptx"
    source.write_text(PREAMBLE + KERNELS)
    options = ["-std=c++17", "-Werror=all-warnings", f"-I{fp8.get_include()}", f"-arch={arch}"]
    subprocess.run([tool("nvcc"), *options, "-ptx", source, "-o", ptx], check=True)
    kernels = ptx.read_text().split(".entry")[1:]
    found = [sorted(set(re.findall(r"cvt\.rn\.satfinite\.(e\dm\d)", text))) for text in kernels]
    assert found == [[] if arch == "sm_80" else ["e4m3", "e5m2"], []]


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
    assert errors(compiler, "\n".join(lines)) == []


@COMPILERS
def test_formats_that_python_refuses_do_not_compile(compiler):
    source = "".join(f"{spell(*fields)} x{at};\n" for at, fields in enumerate(REFUSED.values()))
    found = "\n".join(errors(compiler, source + "fp8_e4m3_x<4> wide;"))
    assert "one value or two" in found
    for message, fields in REFUSED.items():
        assert message in found
        with pytest.raises(ValueError, match=r"format|nan|zero|float32"):
            fp8.Scheme(fp8.Format(**fields._asdict()))


@pytest.mark.slow
def test_the_manuals_cuda_kernel_compiles_to_integer_instructions(tmp_path):
    source, ptx = tmp_path / "kernel.cu", tmp_path / "kernel.ptx"
    source.write_text(example("cuda"))
    options = ["-std=c++17", "-Werror=all-warnings", f"-I{fp8.get_include()}", "-arch=sm_80"]
    subprocess.run([tool("nvcc"), *options, "-ptx", source, "-o", ptx], check=True)
    text = ptx.read_text()
    assert re.search(r"\.entry.*st\.global", text, re.S)
    assert not re.findall(r"\.b?f(?:16|32|64)\b|\.local\b|\bcall\b", text)
