"""The structs that Python packs, against the core's declarations of them."""

import ctypes
import shutil
import subprocess

import pytest

import fp8kit as fp8
from fp8kit._backends.native import settings
from fp8kit._spec import scale_types
from fp8kit._spec.cast import make_cast

from support.needs import ROOT, tool

FORMAT = fp8.Format.of("e4m3fn")
CAST = make_cast(FORMAT, "nearest_even", "nonfinite")
SCALARS = {ctypes.c_bool: "bool", ctypes.c_int32: "std::int32_t", ctypes.c_int64: "std::int64_t"}
SCALARS[ctypes.c_float] = "float"


def spelled(kind):
    if issubclass(kind, ctypes.Array):
        return f"{spelled(kind._type_)}[{kind._length_}]"
    return SCALARS.get(kind, kind.__name__)


def no_other_members(enum, members):
    cases = " ".join(f"case {member}:" for member in members)
    return f"[]({enum} value) {{ switch (value) {{ {cases} break; }} }};"


def claims(kind):
    """Statements that compile only if C++ declares this type and its parts as Python does."""
    name = spelled(kind)
    yield f"static_assert(sizeof({name}) == {ctypes.sizeof(kind)});"
    if issubclass(kind, ctypes.Array):
        yield from claims(kind._type_)
    elif issubclass(kind, ctypes.Structure):
        # A binding must name every field, even one that hides in padding.
        yield f"{{ auto [{', '.join(field for field, _ in kind._fields_)}] = {name}{{}}; }}"
        for field, inner in kind._fields_:
            yield f"static_assert(offsetof({name}, {field}) == {getattr(kind, field).offset});"
            yield f"static_assert(std::is_same_v<decltype({name}::{field}), {spelled(inner)}>);"
            yield from claims(inner)
    elif kind not in SCALARS:
        yield no_other_members(name, (f"{name}::{member}" for member in kind.members))
        for value, member in enumerate(kind.members):
            yield f"static_assert(int({name}::{member}) == {value});"


def compile_claims(csrc):
    settings.pack("encode", CAST, "float32", True, "uint8", None)
    settings.pack_product("strips", ("float32", FORMAT), (None, None))
    found = {name.lower(): bit for name, bit in vars(settings).items() if name.startswith("FOUND_")}
    program = [
        "#include <cstddef>\n#include <type_traits>\n#include <product/product.hpp>",
        "using namespace fp8kit::core;\nint main() {",
        *claims(settings.STRUCTS["Settings"]),
        *claims(settings.STRUCTS["ProductSettings"]),
        *(f"static_assert({name} == {bit});" for name, bit in found.items()),
        no_other_members("Found", found),
        "}",
    ]
    flags = ["-std=c++17", "-fsyntax-only", "-Werror=switch", f"-I{csrc}", f"-I{fp8.get_include()}"]
    command = [tool("g++"), *flags, "-xc++", "-"]
    return subprocess.run(command, input="\n".join(program), text=True, capture_output=True)


@pytest.fixture
def csrc():
    if not (ROOT / "csrc").exists():  # as where a wheel is tested
        pytest.skip("the core's sources are absent")
    return ROOT / "csrc"


def test_both_sides_declare_the_same(csrc):
    done = compile_claims(csrc)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("Type target;", "Type result;", "target"),
        ("Type target;\n  ScaleType scale;", "ScaleType scale;\n  Type target;", "static assert"),
        ("bool streamed;", "char streamed;", "static assert"),
        ("bool powers_of_two;", "bool powers_of_two, packed;", "structured binding"),
        ("{ ceil, floor, nearest }", "{ floor, ceil, nearest }", "static assert"),
        ("{ ceil, floor, nearest }", "{ ceil, floor, nearest, other }", "not handled"),
        ("found_nan = 1", "found_nan = 8", "static assert"),
    ],
    ids=["name", "order", "type", "new field", "enum order", "new enumerator", "bit"],
)
def test_a_change_that_keeps_the_size_is_caught(old, new, complaint, csrc, tmp_path):
    header = shutil.copytree(csrc, tmp_path / "csrc") / "request.hpp"
    header.write_text(header.read_text().replace(old, new))
    done = compile_claims(header.parent)
    assert done.returncode
    assert complaint in done.stderr


def test_a_scale_type_without_kernels_is_not_taken_for_another(monkeypatch):
    new = fp8.Format.of("e2m1fn")  # which has no NaN
    monkeypatch.setitem(scale_types.STORED_AS, new.name, scale_types.ScaleType("new", new))
    with pytest.raises(AssertionError, match="no kernel takes new scales"):
        settings.pack("round_scales", CAST, "float32", True, new, None)
