"""Attributes, against the parser and printer of the MLIR that jaxlib ships."""

import doctest
import pickle
import random
import re
import subprocess
import sys
import tracemalloc
from collections import Counter
from decimal import Decimal
from functools import cache

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir

import fp8kit as fp8
from fp8kit.compilers import mlir
from fp8kit.compilers.mlir import ParseError, from_attribute, to_attribute

NAMES = [
    *("f8E4M3FN", "f8E5M2", "f8E4M3", "f8E3M4", "f8E4M3FNUZ", "f8E5M2FNUZ", "f8E4M3B11FNUZ"),
    *("f8E8M0FNU", "f6E2M3FN", "f6E3M2FN", "f4E2M1FN"),
]
CONTEXT = make_ir_context()

every_type = pytest.mark.parametrize("name", NAMES)


def parse_in_list(text):
    """Alone, `Attribute.parse` refuses leading blanks, takes a stray quote and crashes on ''."""
    try:
        attributes = ir.Attribute.parse(f"[{text}\n]", CONTEXT)
    except ir.MLIRError:
        return None
    return attributes if len(attributes) == 1 else None


def reprint(text):
    """MLIR's own text for an attribute, or None if it refuses."""
    attributes = parse_in_list(text)
    return attributes and str(attributes)[1:-1]


@cache
def code_of(name):
    """By the text that MLIR prints for each code."""
    count = 2 ** int(name[1])
    table = {reprint(f"{code:#x} : {name}").split()[0]: code for code in range(count)}
    assert len(table) == count
    return table


PRINTED = [
    re.compile(pattern.replace("NAME", f"(?P<name>{'|'.join(NAMES)})"))
    for pattern in (
        r"dense<(?P<body>[^<>]*)> : \w+<(?P<sizes>(?:\[?\d+\]?x)*)NAME>",
        r"array<NAME\b(?P<body>[^<>]*)>",
    )
]


def mlirs_reading(text):
    """The type, shape and codes that MLIR finds, read off its printed text without our code."""
    printed = reprint(text) or ""
    if re.fullmatch(rf"[-+.\w]+ : ({'|'.join(NAMES)})", printed):
        # A scalar can print a sign or a NaN that its type lacks. As a tensor it is only bits.
        scalar = parse_in_list(text)[0]
        type = ir.Type.parse(f"tensor<{scalar.type}>", CONTEXT)
        printed = str(ir.DenseElementsAttr.get_splat(type, scalar))
    match = next(filter(None, (pattern.fullmatch(printed) for pattern in PRINTED)), None)
    if not match:
        return None
    name, body = match["name"], match["body"]
    if body.startswith('"'):
        codes = [byte % len(code_of(name)) for byte in bytes.fromhex(body[3:-1])]
    else:
        codes = [code_of(name)[literal] for literal in re.findall(r"[-+.\w]+", body)]
    if printed.startswith("array"):
        return name, (len(codes),), codes
    return name, tuple(map(int, re.findall(r"\d+", match["sizes"]))), codes


def compare(text):
    """Asserts that both parsers do the same with a text, and says what they did."""
    try:
        ours = np.asarray(from_attribute(text, max_elements=10**5))
    except ParseError as error:
        ours, reason, position = None, error.reason, error.position
    if ours is None:
        assert 0 <= position <= len(text)
        if re.search("max_elements|too large|at most 64", reason):
            return "over a limit"
        if "(" in text:  # MLIR takes complex pairs for a real type, and can crash on them
            return "not compared"
        assert mlirs_reading(text) is None, (text, reason)
        return "refused"
    theirs = mlirs_reading(text)
    assert theirs, text
    name, shape, codes = theirs
    assert (ours.dtype, ours.shape) == (fp8.Format.of(name).dtype, shape), text
    assert ours.tobytes() == bytes(codes * ours.size if len(codes) == 1 else codes), text
    return "accepted"


def every_code(name):
    format = fp8.Format.of(name)
    return np.arange(2**format.bits, dtype=np.uint8).view(format.dtype)


def assert_survives(x, **options):
    text = to_attribute(x, **options)
    assert reprint(text) == text
    assert compare(text) == "accepted"
    back = from_attribute(text)
    assert (type(back), back.dtype, back.shape) == (type(x), x.dtype, x.shape)
    assert back.tobytes() == x.tobytes()
    return text


def test_the_types_are_all_that_jaxlib_knows():
    classes = filter(None, (re.fullmatch(r"Float(\dE\w+)Type", name) for name in dir(ir)))
    assert {f"f{match[1]}" for match in classes} == set(NAMES)


@every_type
def test_every_code_survives_in_every_form(name):
    x = every_code(name)
    for code, scalar in enumerate(x):
        assert code_of(name)[assert_survives(scalar).removesuffix(f" : {name}")] == code
        assert_survives(x[code, ...])
        assert "[" not in assert_survives(np.broadcast_to(x[code, ...], (20, 30)))
    for part in x.reshape(-1, 2, 2, 4):
        assert assert_survives(part).startswith("dense<[[[")
        assert ": vector<" in assert_survives(part, kind="vector")
    assert assert_survives(np.tile(x, (7, 1))).startswith('dense<"0x000102')


@pytest.mark.parametrize(
    "shape", [(0,), (2, 0), (0, 3), (2, 0, 3), (1,), (1, 1), (100,), (101,), (1,) * 63 + (2,)]
)
def test_shapes(shape):
    assert_survives(every_code("f8E5M2")[: np.prod(shape)].reshape(shape))


def test_any_layout_is_written_in_c_order():
    x = every_code("f8E5M2").reshape(16, 16)
    for view in (x.T, x[::-1], x[::3, ::-2].T):
        assert_survives(view)


def test_the_type_that_jaxlib_lacks():
    x = every_code("f8E5M3FNU")
    for part in (x, *x.reshape(4, -1)):
        assert from_attribute(to_attribute(part)).tobytes() == part.tobytes()
    assert from_attribute("1.5 : f8E5M3FNU") == 1.5
    assert_refused_at_mark("dense<[1., ^-1., -2.]> : tensor<3xf8E5M3FNU>", "has no sign")


@every_type
def test_decimals_round_as_in_mlir(name):
    values = fp8.Format.of(name).values
    values = np.unique(np.abs(values[np.isfinite(values)]))
    # With the values that would come next, on both sides.
    step = values[-1] - values[-2]
    values = np.r_[values[0] / 2, values, values[-1] + step, values[-1] + 2 * step, 2 * values[-1]]
    ties = (values[1:] + values[:-1]) / 2
    near = np.r_[values, ties]
    near = np.r_[near, np.nextafter(near, 0), np.nextafter(near, np.inf)]
    literals = [f"{x:.17e}" for x in near]
    # Above a tie by less than float64 can tell, where rounding once would give another code.
    literals += [f"{Decimal(x):.130e}".replace("e", "1e") for x in ties]
    literals += ["0.", "1.e-400", "5.e-324", "1.e-310", "1.e308", "1.8e308", "1.e" + "9" * 30]
    literals += [f"-{literal}" for literal in literals]
    assert compare(f"dense<[{','.join(literals)}]> : tensor<{len(literals)}x{name}>") == "accepted"
    assert {compare(f"{literal} : {name}") for literal in literals} == {"accepted"}


@pytest.mark.parametrize(
    "text",
    [
        "2. : T",
        " - // why not\n 002.50E+1:T // é",
        "0x00007f : T",
        "dense<1.> : \0tensor <2 x 03 x T , >",
        "dense<1.> : tensor<0xT>",
        "dense<1.> : tensor<2x0x3xT>",
        "dense<> : tensor<9223372036854775807x0xT>",
        "dense<[[], []]> : tensor<2x0xT>",
        "dense<[1., 0xFF]> : vector<[2]xT>",
        "dense<1.> : vector<T>",
        "dense<[[1., -0.]]> : memref<1x2xT>",
        'dense<"0x"> : tensor<0xT>',
        'dense<"0xfF"> : tensor<2x3xT>',
        'dense<"0x21"> : tensor<2xf4E2M1FN>',
        'dense<"0xC1FF"> : tensor<2xf6E2M3FN>',
        "dense<tensor<2xT> : [1. : T, 0x7F : T]>",
        "dense<tensor<2xT> : -1. : T>",
        "dense<tensor<0x2xT> : []>",
        "array<T>",
        "array<T: 1., 0x7F>",
    ],
)
def test_accepted_by_both(text):
    assert compare(text.replace("T", "f8E4M3FN")) == "accepted"


def assert_refused_at_mark(marked, reason):
    marked = marked.replace("T", "f8E4M3FN")
    text = marked.replace("^", "")
    with pytest.raises(ParseError, match=re.escape(reason)) as caught:
        from_attribute(text)
    assert caught.value.position == marked.index("^")
    return text


@pytest.mark.parametrize(
    ("marked", "reason"),
    [
        ("^", "got the end"),
        ("^2 : T", "needs a point"),
        ("^1e3 : T", "needs a point"),
        ("^.5 : T", "expected a decimal"),
        ("^+2. : T", "expected a decimal"),
        ("^nan : T", "got 'nan'"),
        ("^\u0661. : T", "expected a decimal"),
        ("^-0x7F : T", "no minus"),
        ("^0x100 : T", "have 8 bits"),
        ("2. : ^f8e4m3fn", "got 'f8e4m3fn'"),
        ("2. : T ^x", "expected the end"),
        ("dense<[0xF, ^0x10, 0x10]> : tensor<3xf4E2M1FN>", "have 4 bits"),
        ("dense<[1., ^]> : tensor<1xT>", "expected a decimal"),
        ("dense<[1. ^2.]> : tensor<2xT>", "expected ',' or ']'"),
        ("dense<[[1.], ^2.]> : tensor<2x1xT>", "shape (), and the first has (1,)"),
        ("dense<^[1.]> : tensor<2xT>", "shape (1,), and the type has (2,)"),
        ("dense<^[1.]> : tensor<T>", "the type has ()"),
        ("dense<^[]> : tensor<0x2xT>", "the type has (0, 2)"),
        ("dense<^> : tensor<T>", "no elements"),
        ("dense<1.>^", "':' and a type"),
        ("dense<1.> : ^T", "expected 'tensor'"),
        ("dense<1.> : tensor<2x^?xT>", "static"),
        ("dense<1.> : tensor<2^T>", "expected 'x'"),
        ("dense<1.> : tensor<^[2]xT>", "expected a float type"),
        ("dense<1.> : vector<^0xT>", "positive"),
        ("dense<1.> : vector<[^]xT>", "expected a size"),
        ('dense<"^01"> : tensor<1xT>', "expected '0x'"),
        ('dense<"0x01^ "> : tensor<1xT>', "expected a hex digit"),
        ('dense<^"0x010"> : tensor<2xT>', "two digits"),
        ('dense<^"0x0102"> : tensor<4xf4E2M1FN>', "has 2 bytes, and needs 4"),
        ("dense<tensor<2xT> : [1. : T, ^1. : f8E5M2]>", "must be f8E4M3FN"),
        ("dense<tensor<2xT> : ^[1. : T]>", "the type has (2,)"),
        ("array<^f4E2M1FN: 1.>", "whole bytes"),
    ],
)
def test_refused_by_both_with_the_position(marked, reason):
    assert reprint(assert_refused_at_mark(marked, reason)) is None


@pytest.mark.parametrize(
    ("marked", "reason"),
    [
        ("2.^", "':' and a type"),
        ("2. : ^f32", "at most 8 bits"),
        ("^sparse<[[0]], [1.]> : tensor<2xT>", "not supported"),
        ("^dense_resource<blob> : tensor<2xT>", "not supported"),
        ('dense<1.> : tensor<2xT, ^"encoding">', "not supported"),
        ("dense<^(1., 2.)> : tensor<2xT>", "expected a decimal"),
    ],
)
def test_valid_mlir_that_is_out_of_scope(marked, reason):
    assert reprint(assert_refused_at_mark(marked, reason))


def test_the_error_has_line_and_column_and_pickles():
    with pytest.raises(ValueError, match=r"^line 2, column 3: a decimal needs") as caught:
        from_attribute("dense<[1.,\n  2]> : tensor<2xf8E5M2>")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.position, copy.line, copy.column, str(copy)) == (13, 2, 3, str(caught.value))


def test_limits():
    assert_refused_at_mark("dense<" + "[" * 64 + "^" + "[" * 10**5, "at most 64 deep")
    assert_refused_at_mark("dense<1.> : ^tensor<" + "1x" * 65 + "T>", "at most 64 dimensions")
    assert_refused_at_mark("dense<1.> : tensor<^" + "9" * 10**5 + "xT>", "too large")
    assert_refused_at_mark(f"dense<> : ^tensor<0x{2**62}x2xT>", "too large")
    assert_refused_at_mark("^0x" + "F" * 10**5 + " : T", "have 8 bits")
    assert from_attribute("dense<1.> : tensor<" + "0" * 10**5 + "2xf8E5M2>").shape == (2,)
    assert from_attribute("dense<1.> : tensor<2x3xf8E5M2>", max_elements=6).flags.writeable
    with pytest.raises(ParseError, match="6 elements are more than max_elements=5"):
        from_attribute("dense<1.> : tensor<2x3xf8E5M2>", max_elements=5)


@pytest.mark.parametrize("splat", ["1.", '"0x01"'])
def test_a_huge_splat_is_refused_before_it_is_made(splat):
    tracemalloc.start()
    try:
        assert_refused_at_mark(f"dense<{splat}> : ^tensor<{2**28 + 1}xT>", "max_elements")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_torch_jax_and_codes():
    x = every_code("f8E4M3FN").reshape(8, 32)
    tensor = torch.from_numpy(x.view(np.uint8)).view(torch.float8_e4m3fn).requires_grad_()
    for index in (np.s_[:], np.s_[1:3, ::2], np.s_[3, 31], np.s_[:0]):
        expected = to_attribute(np.asarray(x[index]))
        assert to_attribute(tensor[index]) == to_attribute(jnp.asarray(x[index])) == expected
    assert to_attribute(tensor[3, 31], kind="scalar") == "0x7F : f8E4M3FN"
    codes = fp8.encode(torch.tensor([1.0, -6.0]), "e2m1fn")
    assert to_attribute(codes, "e2m1fn") == reprint("dense<[1., -6.]> : tensor<2xf4E2M1FN>")


def test_bad_arguments():
    x, codes = every_code("f8E5M2"), np.uint8([1, 16])
    for call, error, message in [
        (lambda: to_attribute([1.0]), TypeError, "holds float64: cast"),
        (lambda: to_attribute(codes), TypeError, "uint8 codes with their format"),
        (lambda: to_attribute(x, "e4m3fn"), TypeError, "must be uint8"),
        (lambda: to_attribute(codes, fp8.Format(2, 5)), ValueError, "mlir has no type for"),
        (lambda: to_attribute(codes, fp8.formats()[-1]), ValueError, "mlir has no type for"),
        (lambda: to_attribute(codes, "e2m1fn"), ValueError, "have 4 bits"),
        (lambda: to_attribute(x, kind="matrix"), ValueError, "kind"),
        (lambda: to_attribute(x, kind="scalar"), ValueError, "needs shape"),
        (lambda: to_attribute(x[:0], kind="vector"), ValueError, "no empty vectors"),
        (lambda: from_attribute(b"1. : f8E5M2"), TypeError, "must be a str"),
        (lambda: from_attribute("", max_elements=1.0), TypeError, "max_elements"),
        (lambda: from_attribute("", max_elements=-1), ValueError, "negative"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_jaxlib_is_not_needed():
    program = (
        "import sys; sys.modules.update(jax=None, jaxlib=None, torch=None); import fp8kit;"
        "m = fp8kit.compilers.mlir; print(m.to_attribute(m.from_attribute('2. : f8E5M2')))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == "2.000000e+00 : f8E5M2\n"


@pytest.mark.parametrize("name", mlir.__all__)
def test_docstrings(name):
    (example,) = doctest.DocTestFinder().find(getattr(mlir, name), module=False, globs=vars(mlir))
    result = doctest.DocTestRunner().run(example)
    assert result.attempted
    assert not result.failed


def random_attribute(rng):
    name = rng.choice(NAMES)
    shape = [rng.choice([0, 1, 1, 2, 2, 3]) for _ in range(rng.randrange(4))]
    sizes = "".join(f"[{n}]x" if rng.random() < 0.05 else f"{n}x" for n in shape)
    type = f"{rng.choice(['tensor', 'tensor', 'vector', 'memref'])}<{sizes}{name}>"

    def number():
        if rng.random() < 0.3:
            return hex(rng.randrange(2 ** int(name[1])))
        exponent = rng.choice(["", f"e{rng.randint(-9, 5)}", f"E{rng.randint(-400, 400):+}"])
        fraction = rng.choice(["", "5", "25", rng.randrange(10**20)])
        return f"{rng.choice(['', '-'])}{rng.randrange(20)}.{fraction}{exponent}"

    def nested(shape, suffix=""):
        if not shape:
            return number() + suffix
        return f"[{', '.join(nested(shape[1:], suffix) for _ in range(shape[0]))}]"

    return rng.choice(
        [
            f"{number()} : {name}",
            f"dense<{rng.choice(['', number()])}> : {type}",
            f"dense<{nested(shape)}> : {type}",
            f'dense<"0x{rng.randbytes(rng.choice([1, int(np.prod(shape))])).hex()}"> : {type}',
            f"dense<{type} : {nested(rng.choice([[], shape]), f' : {name}')}>",
            f"array<{name}: {nested([rng.randrange(3)])[1:-1]}>",
        ]
    )


PIECES = [*'[]<>,:"-+.xXeE019fF?*\\/_$ \t\r\n\0\f\u00a0\u0661', "", "", "//", "0x", "[]", "dense"]


def mutate(rng, text):
    start = rng.randint(0, len(text))
    other = rng.randint(0, len(text))
    piece = rng.choice(PIECES) if rng.random() < 0.8 else text[other : other + rng.randrange(12)]
    return text[:start] + piece + text[start + rng.choice([0, 0, 1, 1, 3]) :]


@pytest.mark.parametrize("count", [20_000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_fuzz_against_mlir(count):
    rng, outcomes = random.Random(count), Counter()
    for _ in range(count):
        text = random_attribute(rng)
        for _ in range(rng.choice([0, 1, 1, 1, 2, 4])):
            text = mutate(rng, text)
        outcomes[compare(text)] += 1
    assert min(outcomes["accepted"], outcomes["refused"]) > count / 10, outcomes


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32"])
def test_float_types_are_written_as_mlir_writes_them(name):
    format, rng = fp8.Format.of(name), np.random.default_rng(0)
    anywhere = rng.integers(2**format.bits, size=600).astype(format._code_type).view(format.dtype)
    usual = rng.standard_normal(600) * 10.0 ** rng.integers(-6, 14, 600)
    x = np.concatenate(
        [anywhere, fp8.cast([*usual, 0, -0.0, np.inf, 0.1, 2**24 + 2, 1234567000], name)]
    )
    for part in (*np.array_split(x, 14), x, x[0]):
        assert reprint(text := to_attribute(part)) == text
    # A list and a blob of the same values are one attribute to MLIR.
    for part in np.array_split(x, 14):
        blob = f'dense<"0x{part.tobytes().hex()}"> :{to_attribute(part).rpartition(":")[2]}'
        assert reprint(blob) == to_attribute(part)


@pytest.mark.parametrize("adopt", [np.asarray, torch.from_numpy, jnp.asarray])
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "channel", "tensor"])
def test_mlir_reads_the_parts_of_a_scaled_array_back(scheme, adopt):
    x = np.random.default_rng(0).standard_normal((5, 64), np.float32)
    ours = fp8.quantize(x, scheme).T
    text = to_attribute(fp8.quantize(adopt(x), scheme).T)
    assert reprint(text) == text
    parts = ir.DictAttr(ir.Attribute.parse(text, CONTEXT))

    def values(name):
        is_float32 = str(parts[name].type).endswith("f32>")
        return (
            np.array(parts[name]) if is_float32 else from_attribute(str(parts[name])).astype("f4")
        )

    scale = values("scale") * (values("tensor_scale") if scheme == "nvfp4" else 1)
    for axis, size in enumerate(parts["block"]):
        scale = scale.repeat(size, axis)
    np.testing.assert_array_equal(values("data") * scale, fp8.dequantize(ours))


@pytest.mark.parametrize("rows", [2, 50])
def test_mlir_reads_packed_bytes_back(rows):
    data = fp8.quantize(np.random.default_rng(0).standard_normal((rows, 16)), "nvfp4").data
    text = to_attribute(data, "uint8")
    assert reprint(text) == text
    np.testing.assert_array_equal(np.array(ir.Attribute.parse(text, CONTEXT)), data, strict=True)
