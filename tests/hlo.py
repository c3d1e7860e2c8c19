"""Reads the collectives out of a compiled program."""

import math
import re
from typing import NamedTuple


class Collective(NamedTuple):
    kind: str
    elements: int
    in_branch: bool
    in_loop: bool


def collectives(jitted, *args):
    text = jitted.lower(*args).compile().as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?%([\w.\-]+) \(.*?\{\n(.*?)^\}", text, re.M | re.S))
    entry = re.search(r"^ENTRY %([\w.\-]+)", text, re.M).group(1)
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"

    def visit(name, in_branch, in_loop):
        for line in bodies[name].splitlines():
            if match := re.search(rf" = (.*?) ({kinds})(?:-start)?\(", line):
                shapes = re.findall(r"\[([\d,]*)\]", match.group(1))
                elements = sum(math.prod(map(int, filter(None, s.split(",")))) for s in shapes)
                yield Collective(match.group(2), elements, in_branch, in_loop)
            for called in set(re.findall(r"%([\w.\-]+)", line)) & bodies.keys():
                branch, loop = " conditional(" in line, " while(" in line
                yield from visit(called, in_branch or branch, in_loop or loop)

    return list(visit(entry, False, False))
