"""An estimate of a compiled step's time on a T4, for comparing one step with another.

A kernel is taken to be as slow as its traffic to memory or as its product, whichever is slower.
Caches and the cost of launching are left out, and so is all that runs only under a condition.
"""

import math
import re
from typing import NamedTuple

BYTES_PER_SECOND = 320e9
FLOPS_PER_SECOND = {16: 65e12, 32: 8.1e12}  # By the bits of the operands.

_KERNELS = {"fusion", "copy", "custom-call"}
_READS_A_PART = {"slice", "dynamic-slice", "gather"}
_WRITES_A_PART = {"dynamic-update-slice": 1, "scatter": 2}  # The position of that part.


class Array(NamedTuple):
    bits: int
    shape: list[int]

    @property
    def bytes(self) -> float:
        return math.prod(self.shape) * self.bits / 8


class Instruction(NamedTuple):
    kind: str
    results: list[Array]
    operands: list[str]
    attributes: str


Body = dict[str, Instruction]


def seconds_on_a_t4(hlo: str, open_passes: int = 0) -> float:
    """A loop whose length the data decide is taken to make `open_passes` passes."""
    found = re.findall(r"^(ENTRY )?%([\w.\-]+) \(.*?\n(.*?)^\}", hlo, re.M | re.S)
    bodies = {"" if is_entry else name: _parsed(text) for is_entry, name, text in found}

    def named(key: str, line: Instruction) -> Body:
        return bodies[re.findall(rf"{key}=%([\w.\-]+)", line.attributes)[0]]

    def seconds(line: Instruction, body: Body) -> float:
        if passes := re.search(r'"known_trip_count":\{"n":"(\d+)"', line.attributes):
            return int(passes[1]) * total(named("body", line))
        if line.kind == "while":
            return open_passes and open_passes * total(named("body", line))
        if line.kind == "call":
            return total(named("to_apply", line))
        if line.kind == "fusion":
            return _bytes_moved(named("calls", line)) / BYTES_PER_SECOND
        return _seconds_unfused(line, body) if line.kind in _KERNELS else 0

    def total(body: Body) -> float:
        return sum(seconds(line, body) for line in body.values())

    return total(bodies[""])


def _parsed(text: str) -> Body:
    lines = re.findall(r"%([\w.\-]+) = (.*?) ([a-z][a-z\-]*)\(([^)]*)(.*)", text)
    return {
        name: Instruction(kind, _arrays(results), re.findall(r"%([\w.#\-]+)", operands), rest)
        for name, results, kind, operands, rest in lines
    }


def _arrays(types: str) -> list[Array]:
    return [
        Array(int(bits or 8), [int(size) for size in sizes.split(",") if size])
        for bits, sizes in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", types)
    ]


def _array(name: str, body: Body) -> Array:
    """`name#1` is the second result of `name`."""
    name, _, index = name.partition("#")
    return body[name].results[int(index or 0)]


def _seconds_unfused(line: Instruction, body: Body) -> float:
    operands, result = [_array(name, body) for name in line.operands], line.results[0]
    moving = sum(x.bytes for x in (*operands, result)) / BYTES_PER_SECOND
    if not (axes := re.search(r'"lhs_contracting_dimensions":\[(.*?)\]', line.attributes)):
        return moving
    summed = math.prod(operands[0].shape[int(axis)] for axis in re.findall(r"\d+", axes[1]))
    return max(moving, 2 * summed * math.prod(result.shape) / FLOPS_PER_SECOND[operands[0].bits])


def _bytes_moved(fusion: Body) -> float:
    """A fusion reads its parameters and writes its last instruction, or only parts of them."""
    lines = list(fusion.values())

    def share_read(name: str) -> float:
        whole, shares = math.prod(_array(name, fusion).shape), []
        for reader, line in fusion.items():
            if name not in line.operands:
                continue
            is_first = line.operands[0] == name
            if line.kind in _READS_A_PART and is_first:
                shares.append(math.prod(line.results[0].shape) / whole)
            elif line.kind in ("bitcast", "convert"):
                shares.append(share_read(reader))
            else:
                shares.append(not (line.kind in _WRITES_A_PART and is_first))
        return min(sum(shares), 1) if shares else 1

    def written(line: Instruction) -> float:
        if line.kind in ("tuple", "bitcast"):
            return sum(written(fusion[name.partition("#")[0]]) for name in line.operands)
        if line.kind in _WRITES_A_PART:
            return _array(line.operands[_WRITES_A_PART[line.kind]], fusion).bytes
        return sum(x.bytes for x in line.results)

    parameters = (name for name, line in fusion.items() if line.kind == "parameter")
    return written(lines[-1]) + sum(_array(x, fusion).bytes * share_read(x) for x in parameters)
