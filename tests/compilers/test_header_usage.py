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
            fp8.Format(**fields._asdict())


@pytest.mark.slow
def test_the_manuals_cuda_kernel_compiles_to_integer_instructions(tmp_path):
    source, ptx = tmp_path / "kernel.cu", tmp_path / "kernel.ptx"
    source.write_text(example("cuda"))
    options = ["-std=c++17", "-Werror=all-warnings", f"-I{fp8.get_include()}", "-arch=sm_80"]
    subprocess.run([tool("nvcc"), *options, "-ptx", source, "-o", ptx], check=True)
    text = ptx.read_text()
    assert re.search(r"\.entry.*st\.global", text, re.S)
    assert not re.findall(r"\.b?f(?:16|32|64)\b|\.local\b|\bcall\b", text)
