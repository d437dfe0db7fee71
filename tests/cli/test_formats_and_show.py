import pytest

import fp8kit as fp8

from support.commands import command as run


def rows(*arguments):
    """The cells of each output line, by its first."""
    done = run(*arguments)
    assert done.returncode == 0, done.stderr
    lines = [
        [cell.strip() for cell in line.split("  ") if cell] for line in done.stdout.splitlines()
    ]
    return {cells[0]: cells[1:] for cells in lines if cells}


def test_formats_lists_the_catalogue():
    table = rows("formats")
    wide = ["float16", "bfloat16", "tf32", "float32"]
    assert list(table)[1:45] == [*(format.name for format in fp8.formats()), *wide]
    assert table["float8_e5m2"] == ["1.5.2", "15", "57344", "2^-14", "2^-16", "yes", "ieee"]


def test_show_a_value_in_a_wide_format():
    table = rows("show", "float32", "-0.1")
    assert table["below"][:2] == ["0xbdcccccd", "1 01111011 10011001100110011001101"]
    assert table["above"][0] == table["toward_zero"][0] == "0xbdcccccc"
    assert table["to_odd"][0] == "0xbdcccccd"


def test_show_a_format():
    table = rows("show", "fp8e4nv")
    assert table["max"] == ["0x7e", "0 1111 110", "448.0"]
    assert table["mlir"] == ["f8E4M3FN"]
    assert rows("show", "e8m0fnu")["NaN"] == ["0xff", "11111111", "nan"]


def test_show_gives_neighbours_and_each_roundings_error():
    table = rows("show", "e4m3fn", "-0.3")
    assert table["below"] == table["nearest_even"] == table["toward_negative"]
    assert table["below"] == ["0xaa", "1 0101 010", "-0.3125", "-0.0125", "-0.0417"]
    assert table["above"] == table["toward_zero"] == table["stochastic, 40.001%"]
    assert table["above"][2] == "-0.28125"


@pytest.mark.parametrize(
    ("text", "row", "code"),
    [
        ("1.0625", "nearest_even", "0x38"),
        ("1.06250000000000000000000001", "nearest_even", "0x39"),  # a float64 would make it a tie
        ("1/3", "nearest_even", "0x2b"),
        ("0x1.8p3", "nearest_even", "0x54"),
        ("0x1.00000000000000001p0", "toward_positive", "0x39"),
        ("1e308", "toward_zero", "0x7e"),
        ("1e-30", "below", "0x00"),
        ("0x7e", "nearest_even", "0x7e"),
        ("-0", "nearest_even", "0x80"),
        ("-1e-30", "nearest_even", "0x80"),
        ("nan", "toward_zero", "0x7f"),
        ("-inf", "overflow=saturate", "0xfe"),
        ("500", "overflow=nonfinite", "0x7f"),
    ],
)
def test_show_reads_values_exactly(text, row, code):
    assert rows("show", "e4m3fn", text)[row][0] == code


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["e4m3"], "ambiguous"),
        (["e4m3fn", "one"], "'one' is neither"),
        (["e4m3fn", "1/0"], "'1/0' is neither"),
        (["e4m3fn", "1e999999999"], "float64's range"),
        (["e4m3fn", "1/1" + "0" * 400], "float64's range"),
        (["e2m1fn", "0x10"], "code of float4_e2m1fn"),
        (["e2m1fn", "nan"], "has no NaN"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause):
    done = run("show", *arguments)
    assert done.returncode == 1
    assert cause in done.stderr
    assert len(done.stderr.splitlines()) == 1
