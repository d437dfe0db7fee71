"""Follows converted FP8 codes through NVIDIA's machine code, to find stores of any other bytes.

Each register is four bytes, and each byte is a code's name, a known number, or None. Instructions
are read in a straight line, and one that is not known here makes None. Bytes that pass through
shared memory are judged where they are written to it. A subroutine's result is missed, so its
register may keep an old code, which then seems to be stored too often.
"""

import re
from collections import Counter
from typing import NamedTuple

_OTHER = (None,) * 4
_LINE = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([\w.]+)\s*([^;]*);")
_XOR, _AND, _OR = "0x3c", "0xc0", "0xfc"  # LOP3's tables, for its first two operands
_SIZES = {"U8": 1, "U16": 2, "64": 8, "128": 16}


class Trace(NamedTuple):
    """What one thread does."""

    stores: Counter  # of each code that the conversion made
    foreign: int  # the other bytes in the stores that hold codes


def trace(sass):
    machine = _Machine()
    for name, operands in _LINE.findall(sass):
        plain = re.sub(r"desc\[\w+\]|\.reuse|\s", "", operands)
        machine.run(*name.split("."), operands=plain.split(","))
    return Trace(machine.stores, machine.foreign)


class _Machine:
    def __init__(self):
        self.places = {"RZ": (0,) * 4, "URZ": (0,) * 4}
        self.stores, self.foreign = Counter(), 0

    def get(self, operand):
        if re.fullmatch(r"-?0x\w+", operand):
            return tuple((int(operand, 16) & 0xFFFFFFFF).to_bytes(4, "little"))
        return self.places.get(operand, _OTHER)

    def run(self, op, *modes, operands):
        # These write a predicate first, if any, and then their register.
        has_flag = op in ("SHFL", "LOP3", "ATOMG") and operands[0].startswith("P")
        target, *sources = operands[has_flag:]
        size = next((_SIZES[mode] for mode in modes if mode in _SIZES), 4)
        if op in ("STSM", "LDSM"):
            size = 4 * int(modes[-1]) if modes[-1] in ("2", "4") else 4
        if op in ("STG", "STS", "STSM"):
            self.store([b for r in _run_of(sources[0], size) for b in self.get(r)][:size])
        elif op in ("S2R", "S2UR") and sources == ["SR_CTAID.Z"]:
            self.places[target] = self.get("RZ")
        elif re.fullmatch(r"U?R\d+", target):
            result = self.result(op, modes, sources)
            size = 8 if op == "CS2R" or "WIDE" in modes else size
            self.places |= dict.fromkeys(_run_of(target, size), result or _OTHER)

    def store(self, data):
        if codes := [byte for byte in data if byte in self.stores]:
            self.stores.update(codes)
            self.foreign += len(data) - len(codes)

    def result(self, op, modes, sources):
        a, b, c = [*map(self.get, sources), _OTHER, _OTHER, _OTHER][:3]
        if op == "F2FP" and "SATFINITE" in modes:
            codes = [f"code {len(self.stores) + n}" for n in range(2)]
            self.stores.update(dict.fromkeys(codes, 0))
            return *codes, *c[:2]
        if op in ("MOV", "UMOV", "R2UR"):
            return a
        if op == "IMAD" and "MOV" in modes:
            return c
        if op == "PRMT" and {int} == set(map(type, b[:2])):
            picks = b[0] & 15, b[0] >> 4, b[1] & 15, b[1] >> 4
            return tuple((a + c)[pick] if pick < 8 else None for pick in picks)
        if op == "IMAD" and c == self.get("RZ") and b in ((0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1)):
            return ((0,) * b.index(1) + a)[:4]
        if op == "SHF" and "U32" in modes and b in ((8, 0, 0, 0), (16, 0, 0, 0), (24, 0, 0, 0)):
            count = b[0] // 8
            joined = (a + c + (0,) * 4)[count:] if "R" in modes else (0,) * count + a + c
            return joined[4:8] if "HI" in modes else joined[:4]
        if op == "LOP3" and sources[3] in (_XOR, _AND, _OR):
            return tuple(_logic(sources[3], *pair) for pair in zip(a, b, strict=True))
        return None


def _logic(table, a, b):
    neutral = 255 if table == _AND else 0
    if neutral in (a, b):
        return b if a == neutral else a
    return 0 if table == _AND and 0 in (a, b) else None


def _run_of(first, size):
    """The registers that hold `size` bytes."""
    kind, number = re.fullmatch(r"(U?R)(\d+|Z)", first).groups()
    count = max(size // 4, 1)
    return [first] * count if number == "Z" else [f"{kind}{int(number) + n}" for n in range(count)]
