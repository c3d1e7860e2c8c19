"""Reads from a compiled program what runs on every call, and what only under a condition."""

import math
import re
from typing import NamedTuple

COLLECTIVES = "all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute"


class Operation(NamedTuple):
    kind: str
    elements: int
    in_branch: bool  # Under a condition: in a branch, or in a loop of zero or one pass.
    in_loop: bool  # In a loop that counts its passes, as a scan does.
    is_branch: bool
    passes: int  # How often it runs in one call, if every condition holds.
    result: str
    text: str


def operations(hlo):
    bodies = dict(re.findall(r"^(?:ENTRY )?%([\w.\-]+) \([^\n]*\{\n(.*?)^\}", hlo, re.M | re.S))

    def counts_passes(loop):
        condition = bodies[re.search(r"condition=%([\w.\-]+)", loop).group(1)]
        return bool(re.search(r"ROOT .* (compare|fusion)\(", condition))

    def visit(name, in_branch, in_loop, passes):
        for line in bodies[name].splitlines():
            if not (match := re.search(r" = (.*?) ([a-z][a-z\-]*)\(", line)):
                continue
            result, kind = match.group(1), match.group(2).removesuffix("-start")
            shapes = re.findall(r"\[([\d,]*)\]", result)
            elements = sum(math.prod(map(int, filter(None, s.split(",")))) for s in shapes)
            loop = kind == "while" and counts_passes(line)
            branch = kind in ("conditional", "while") and not loop
            yield Operation(kind, elements, in_branch, in_loop, branch, passes, result, line)
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            inner = passes * int(trips[1]) if trips else passes
            for called in set(re.findall(r"%([\w.\-]+)", line)) & bodies.keys():
                yield from visit(called, in_branch or branch, in_loop or loop, inner)

    return list(visit(re.search(r"^ENTRY %([\w.\-]+)", hlo, re.M).group(1), False, False, 1))


def waits(hlo):
    """How many conditions every call has to decide. For each, a GPU's host waits."""
    return sum(op.is_branch and not op.in_branch for op in operations(hlo))


def kernels_in(hlo):
    """The operations that write to memory, without the insides of fusions."""
    hollow = re.sub(r"(calls|to_apply)=%[\w.\-]+", "", hlo)
    return [op for op in operations(hollow) if op.kind in ("fusion", "copy", "custom-call")]


def collectives_in(hlo):
    return [op for op in operations(hlo) if op.kind in COLLECTIVES]


def bytes_sent(hlo):
    """The results of all collectives, with each loop's counted once for each pass."""
    moves = collectives_in(hlo)
    assert all(op.passes > 1 for op in moves if op.in_loop), "A loop does not state its passes."
    return sum(4 * op.elements * op.passes for op in moves)


def compiled_text(jitted, *args):
    return jitted.lower(*args).compile().as_text()


def collectives(jitted, *args):
    return collectives_in(compiled_text(jitted, *args))
