"""Finds the *regions* of a program in which large arrays can exist one tile at a time.

A region starts at a large array, with one of its axes cut. It takes in that array's readers, and
theirs, until only small arrays leave it. A softmax and the product after it then lie inside.
"""

import collections
import dataclasses
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jax.extend import core

from jaxaccum.base.compat import Atom, Equation
from jaxaccum.jaxpr import interpreter, primitives
from jaxaccum.jaxpr.interpreter import Program
from jaxaccum.passes.recompute import tile_rules
from jaxaccum.passes.recompute.provenance import Sources, is_plain
from jaxaccum.passes.recompute.tile_loop import Piece, Region, Step, as_loop
from jaxaccum.passes.recompute.tile_rules import Cut

_DEEPEST = 64  # How far back an operand is followed, to be made inside the region.
_ALIKE = 3  # Arrays count as being of one size if they differ by no more than this factor.
_MOST_PRODUCTS = 12  # A tile's backward pass holds the arrays of all of them.
_WHOLE_SCOPE = "jaxaccum_whole"


def tiled(program: Program, tile_bytes: int) -> list[Equation]:
    """The equations of `program`, with a loop over tiles in the place of each region."""
    search = _Search(Sources.of(program.equations), program, tile_bytes)
    pending, done = list(reversed(program.equations)), []
    while pending:
        eqn = pending.pop()
        found = search.region_from(eqn, pending) if search.is_start(eqn) else None
        if isinstance(found, _Growth):
            del pending[len(pending) - found.passed :]
            pending += reversed(search.replace(found))
        else:
            done.append(eqn if found is None else _marked(eqn, found))
    return interpreter.split_off(done, program.results, with_effects=True)[0]


def why_whole(eqn: Equation) -> str | None:
    """The reason that `tiled` has left on an equation whose large result it could not cut."""
    found = re.search(rf"{_WHOLE_SCOPE}<(.*?)>", interpreter.scopes_of(eqn))
    return found and found[1]


def _marked(eqn: Equation, reason: str) -> Equation:
    names = eqn.source_info.name_stack.extend(f"{_WHOLE_SCOPE}<{reason}>")
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=names))


def pull(
    region: Region, piece: Piece, sources: Sources, wanted: Callable[[core.Var], bool]
) -> None:
    """Adds the steps that make `piece` to `region`, as far back as their results are `wanted`."""

    def visit(piece: Piece, depth: int) -> None:
        var, cut = piece
        if not cut or piece in region.made or var not in sources.makers or not wanted(var):
            return
        eqn = sources.makers[var]
        is_product = eqn.primitive.name in primitives.PRODUCTS
        if (is_product or is_plain(eqn)) and (step := Step.of(eqn, cut)):
            for operand in (
                () if (is_product and var in sources.late) or not depth else step.operands
            ):
                visit(operand, depth - 1)
            region.add(step)

    visit(piece, _DEEPEST)


class _Growth(NamedTuple):
    """A region, and the equations that lay between its first and its last."""

    region: Region
    own: list[Equation]  # The region replaces these. It only repeats its other steps.
    before: list[Equation]
    after: list[Equation]
    passed: int


@dataclasses.dataclass
class _Search:
    sources: Sources
    program: Program
    tile_bytes: int

    def __post_init__(self) -> None:
        self.results = set(interpreter.variables(self.program.results))
        self.reads = collections.Counter(self.results)
        for eqn in self.program.equations:
            self.reads.update(interpreter.variables(eqn.invars))
        self.gone: set[int] = set()  # The ids of equations that nothing reads any more.
        self.tried: set[core.Var] = set()

    def is_start(self, eqn: Equation) -> bool:
        """A weight's cast is none. Cutting that would leave its product's result whole."""
        if id(eqn) in self.gone or not eqn.outvars or (var := eqn.outvars[0]) in self.tried:
            return False
        return interpreter.bytes_of(var) > self.tile_bytes and var in self.sources.late

    def region_from(self, start: Equation, pending: list[Equation]) -> _Growth | str:
        """The region along the longest axis that gives one, or else what stands in its way."""
        var, reasons, reached = start.outvars[0], [], set[core.Var]()
        for cut in _candidates(var):
            if step := Step.of(start, cut):
                found = self._grow(step, pending, reached)
                if isinstance(found, _Growth):
                    return found
                reasons.append(found)
        # From a later array the same would be met, unless it is larger or has other axes.
        for later in reached:
            is_reshaped = self.sources.makers[later].primitive.name == "reshape"
            if interpreter.size_of(later) <= interpreter.size_of(var) and not is_reshaped:
                self.tried.add(later)
        return reasons[0] if reasons else f"{interpreter.name_of(start)} cannot make it in parts"

    def _grow(self, start: Step, pending: list[Equation], reached: set[core.Var]) -> _Growth | str:
        """Passes over the equations after `start`, until each large array has had its readers."""
        first = start.eqn.outvars[0]
        # Counted in elements, so that a mere cast to half precision does not end the region.
        most = max(
            self.tile_bytes // first.aval.dtype.itemsize, interpreter.size_of(first) // _ALIKE
        )
        steps: list[Step] = []
        inside: dict[core.Var, Cut] = {}
        unread = collections.Counter[core.Var]()  # How often each large array is still to be read.
        blocked: set[core.Var] = set()  # What can be computed only after the loop.
        before, passed, effects_wait = [], [], False
        for eqn in itertools.chain([start.eqn], reversed(pending)):
            passed.append(eqn)
            operands, has_effects = (
                interpreter.variables(eqn.invars),
                interpreter.has_side_effects(eqn),
            )
            if id(eqn) in self.gone:
                continue
            step = _joining(eqn, inside, blocked) if steps else start
            if step and not _loses_positions(step, steps):
                steps.append(step)
                large = [var for var in eqn.outvars if interpreter.size_of(var) > most]
                if large and (reason := self._overgrown(steps)):
                    return reason
                inside.update(dict.fromkeys(eqn.outvars, step.cut))
                reached.update(eqn.outvars)
                unread.update({var: self.reads[var] for var in large})
                unread -= collections.Counter(operands)
            elif any(var in unread for var in operands):
                return _obstacle(eqn, waits=not blocked.isdisjoint(operands))
            elif any(x in inside or x in blocked for x in operands) or (
                effects_wait and has_effects
            ):
                blocked.update(eqn.outvars)
                effects_wait |= has_effects
            else:
                before.append(eqn)
            if not unread:
                break
        return self._trimmed(steps, before, passed, most)

    def _overgrown(self, steps: list[Step]) -> str | None:
        """Why a region has failed whose last step has a large result, if it has."""
        first, last = steps[0].eqn, steps[-1].eqn
        if not self.results.isdisjoint(last.outvars) or steps[-1].cut.axis is None:
            return "it is needed whole for a result"
        if last.primitive.name not in primitives.PRODUCTS:
            return None
        # That array gets a region of its own, along an axis that suits it.
        if interpreter.size_of(last.outvars[0]) > _ALIKE * interpreter.size_of(first.outvars[0]):
            return "a much larger array is made from it"
        if sum(step.eqn.primitive.name in primitives.PRODUCTS for step in steps) > _MOST_PRODUCTS:
            return "the arrays of many layers after it are as large"
        return None

    def _trimmed(
        self, steps: list[Step], before: list[Equation], passed: list[Equation], most: int
    ) -> _Growth:
        """Leaves out the steps on which no large array depends, and adds those that make some."""

        def is_large(var: core.Var | None) -> bool:
            return var is not None and interpreter.size_of(var) > most

        def is_made_inside(var: core.Var) -> bool:
            source = self.sources.largest_source(var)
            return self.sources.is_blown_up(var) or (
                is_large(source) and source in self.sources.late
            )

        large = {var for step in steps for var in step.eqn.outvars if is_large(var)}
        readers = (
            x.eqn for x in steps if not large.isdisjoint(interpreter.variables(x.eqn.invars))
        )
        needed = [var for eqn in readers for var in eqn.outvars]
        own, _ = interpreter.split_off([step.eqn for step in steps], needed)
        region, taken = Region(), set(map(id, own))
        for step in steps:
            if id(step.eqn) in taken:
                for operand in step.operands:
                    pull(region, operand, self.sources, is_made_inside)
                region.add(step)
        taken |= set(map(id, before))
        after = [eqn for eqn in passed if id(eqn) not in taken and id(eqn) not in self.gone]
        return _Growth(region, own, before, after, len(passed) - 1)

    def replace(self, found: _Growth) -> list[Equation]:
        """The equations that stand for all that the region has passed."""
        region, own, before, after, _ = found
        read_inside = collections.Counter(
            x for eqn in own for x in interpreter.variables(eqn.invars)
        )
        cut_of = {id(step.eqn): step.cut for step in region.steps}
        exits = [
            Piece(var, cut_of[id(eqn)])
            for eqn in own
            for var in eqn.outvars
            if self.reads[var] > read_inside[var]
        ]
        loop = as_loop(own[0], region, exits, self.sources, self.tile_bytes, tiled)
        self.sources.note(loop)
        self.tried.update(loop.outvars)
        self.reads.update(loop.invars)
        self._drop(own)
        return [*before, loop, *after]

    def _drop(self, equations: Sequence[Equation]) -> None:
        """Forgets these equations, and the ones that only they have read."""
        dropped = list(equations)
        self.gone.update(map(id, dropped))
        while dropped:
            for var in interpreter.variables(dropped.pop().invars):
                self.reads[var] -= 1
                eqn = self.sources.makers.get(var)
                if eqn is None or id(eqn) in self.gone or interpreter.has_side_effects(eqn):
                    continue
                if not any(self.reads[x] for x in eqn.outvars):
                    self.gone.add(id(eqn))
                    dropped.append(eqn)


def _candidates(var: Atom) -> Iterator[Cut]:
    """The longest axis first, which for attention is that of the queries.

    Any axis may be split over a mesh. So if it can, every tile takes a part of each device's share.
    """
    mesh, shape = var.aval.sharding.mesh, var.aval.shape
    sizes = [size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes]
    shares = sorted({1, *sizes, math.prod(sizes)}, reverse=True)
    for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
        for outer in shares:
            if shape[axis] % outer == 0 and shape[axis] > outer:
                yield Cut(axis, 0, shape[axis] // outer, outer)


def _joining(eqn: Equation, inside: dict[core.Var, Cut], blocked: set[core.Var]) -> Step | None:
    given = [inside.get(x) if isinstance(x, core.Var) else None for x in eqn.invars]
    cut = next(filter(None, given), None)
    if not cut or not eqn.outvars or not blocked.isdisjoint(interpreter.variables(eqn.invars)):
        return None
    if any(own and own.axis is None for own in given):  # Such a sum is complete only at the end.
        return None
    if tile_rules.sums_over(eqn, given):
        return Step(eqn, cut._replace(axis=None), given)
    steps = filter(None, (Step.of(eqn, result) for result in tile_rules.result_cuts(eqn, cut)))
    return next(
        (x for x in steps if all(a in (None, b) for a, b in zip(given, x.operand_cuts))), None
    )


def _loses_positions(step: Step, earlier: list[Step]) -> bool:
    """A backward rule may add a term of its own, so it must run for the unread positions too."""
    narrows = any(cut and cut.length > step.cut.length for cut in step.operand_cuts)
    return narrows and any(x.eqn.primitive.name == "custom_vjp_call" for x in earlier)


def _obstacle(eqn: Equation, *, waits: bool) -> str:
    line = interpreter.users_line(interpreter.lines_of(eqn))
    reader = interpreter.name_of(eqn) + (f" at {os.path.basename(line)}" if line else "")
    return f"{reader} {'also needs a result of all of it' if waits else 'needs it whole'}"
