"""Finds the *regions* of a program in which large arrays can exist one tile at a time.

A region starts at a large array, with one of its axes cut. It takes in that array's readers, and
theirs, until only small arrays leave it. A softmax and the product after it then lie inside.

If no one axis suits all readers, as with a loss over both the rows and the columns of a matrix, the
region serves those that it can. The array is then made again for the others, in a region of theirs.
"""

import collections
import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jax.extend import core

from jaxaccum.base.compat import Atom, Equation
from jaxaccum.jaxpr import interpreter, primitives, scopes
from jaxaccum.jaxpr.graph import Program, bytes_of, has_side_effects, size_of, split_off, variables
from jaxaccum.passes.recompute import tile_rules
from jaxaccum.passes.recompute.explanation import Decision, Explanation
from jaxaccum.passes.recompute.provenance import Provenance, is_plain
from jaxaccum.passes.recompute.tile_loop import CutEquation, Piece, Region, as_loop
from jaxaccum.passes.recompute.tile_rules import Cut

_DEEPEST = 64  # How far back an operand is followed, to be made inside the region.
_ALIKE = 3  # Arrays count as being of one size if they differ by no more than this factor.
_MOST_MADE_AGAIN = 24  # Equations. More would be an iteration, whose cost grows with each pass.
_MOST_PRODUCTS = 12  # A tile's backward pass holds the arrays of all of them.


def tiled(program: Program, tile_bytes: int) -> tuple[Program, list[Explanation]]:
    """`program`, with a loop over tiles in the place of each region."""
    search = _Search(Provenance(program), tile_bytes)
    pending, done, decided = list(reversed(program.equations)), [], []
    while pending:
        eqn = pending.pop()
        found = search.region_from(eqn, pending) if search.is_start(eqn) else None
        if isinstance(found, _Growth):
            del pending[len(pending) - found.passed :]
            pending += reversed(search.replace(eqn, found))
            reason = f"cut along axis {found.axis}"
            decided.append(Explanation(tiled=(Decision.about(eqn, reason),)))
        else:
            done.append(eqn)
            decided += [Explanation(whole=(Decision.about(eqn, found),))] if found else []
    return Program(done, program.results).pruned(), decided


def pull(
    region: Region, piece: Piece, graph: Provenance, wanted: Callable[[core.Var], bool]
) -> None:
    """Adds the steps that make `piece` to `region`, as far back as their results are `wanted`."""

    def visit(piece: Piece, depth: int) -> None:
        var, cut = piece
        if not cut or piece in region.made or var not in graph.makers or not wanted(var):
            return
        eqn = graph.makers[var]
        is_product = eqn.primitive.name in primitives.PRODUCTS
        if (is_product or is_plain(eqn)) and (step := CutEquation.of(eqn, cut)):
            for operand in (
                () if (is_product and var in graph.activations) or not depth else step.operands
            ):
                visit(operand, depth - 1)
            region.add(step)

    visit(piece, _DEEPEST)


class _Growth(NamedTuple):
    """A region, and the equations that lay between its first and its last."""

    region: Region
    exits: list[Piece]  # What is read outside it.
    own: list[Equation]  # The region replaces these. It only repeats its other steps.
    before: list[Equation]  # These do not depend on it.
    after: list[Equation]  # These wait for its results.
    passed: int  # How many of the pending equations all these are.
    axis: int | None  # Along which its first array is cut.


@dataclasses.dataclass
class _Search:
    graph: Provenance
    tile_bytes: int
    gone: set[int] = dataclasses.field(default_factory=set)  # The ids of unread equations.
    tried: set[core.Var] = dataclasses.field(default_factory=set)  # No region starts at these.

    def is_start(self, eqn: Equation) -> bool:
        """A weight's cast is none. Cutting that would leave its product's result whole."""
        if id(eqn) in self.gone or not eqn.outvars or (var := eqn.outvars[0]) in self.tried:
            return False
        return bytes_of(var) > self.tile_bytes and var in self.graph.activations

    def region_from(self, start: Equation, pending: list[Equation]) -> _Growth | str:
        """The region along the longest axis that gives one, or else what stands in its way."""
        var, reasons, reached = start.outvars[0], [], set[core.Var]()
        is_new = all(size_of(x) * _ALIKE < size_of(var) for x in start.invars)
        for may_repeat, cut in itertools.product((False, True)[: 1 + is_new], _candidates(var)):
            if step := CutEquation.of(start, cut):
                found = self._grow(step, pending, reached, may_repeat)
                if isinstance(found, _Growth):
                    return found
                reasons.append(found)
        # From a later array the same would be met, unless it is larger or has other axes.
        for later in reached:
            is_reshaped = self.graph.makers[later].primitive.name == "reshape"
            if size_of(later) <= size_of(var) and not is_reshaped:
                self.tried.add(later)
        return reasons[0] if reasons else f"{interpreter.name_of(start)} cannot make it in parts"

    def _grow(
        self, start: CutEquation, pending: list[Equation], reached: set[core.Var], may_repeat: bool
    ) -> _Growth | str:
        """Passes over the equations after `start`, until each large array has had its readers."""
        first = start.eqn.outvars[0]
        # Counted in elements, so that a mere cast to half precision does not end the region.
        most = max(self.tile_bytes // first.aval.dtype.itemsize, size_of(first) // _ALIKE)
        steps: list[CutEquation] = []
        inside: dict[core.Var, Cut] = {}
        unread = collections.Counter[core.Var]()  # How often each large array is still to be read.
        blocked: set[core.Var] = set()  # What can be computed only after the loop.
        before, passed, effects_wait = [], [], False
        for eqn in itertools.chain([start.eqn], reversed(pending)):
            passed.append(eqn)
            operands, has_effects = (variables(eqn.invars), has_side_effects(eqn))
            if id(eqn) in self.gone:
                continue
            step = _joining(eqn, inside, blocked) if steps else start
            if step and not _loses_positions(step, steps):
                steps.append(step)
                large = [var for var in eqn.outvars if size_of(var) > most]
                if large and (reason := self._overgrown(steps)):
                    return reason
                inside.update(dict.fromkeys(eqn.outvars, step.cut))
                reached.update(eqn.outvars)
                unread.update({var: self.graph.reads(var) for var in large})
                unread -= collections.Counter(operands)
            elif any(var in unread for var in operands):
                if not (may_repeat and eqn.primitive.name in tile_rules.RULES):
                    return _obstacle(eqn, waits=not blocked.isdisjoint(operands))
                unread -= collections.Counter(operands)
                blocked.update(eqn.outvars)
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

    def _overgrown(self, steps: list[CutEquation]) -> str | None:
        """Why a region has failed whose last step has a large result, if it has."""
        first, last = steps[0].eqn, steps[-1].eqn
        if not self.graph.results.keys().isdisjoint(last.outvars) or steps[-1].cut.axis is None:
            return "it is needed whole for a result"
        if last.primitive.name not in primitives.PRODUCTS:
            return None
        # That array gets a region of its own, along an axis that suits it.
        if size_of(last.outvars[0]) > _ALIKE * size_of(first.outvars[0]):
            return "a much larger array is made from it"
        if sum(step.eqn.primitive.name in primitives.PRODUCTS for step in steps) > _MOST_PRODUCTS:
            return "the arrays of many layers after it are as large"
        return None

    def _trimmed(
        self, steps: list[CutEquation], before: list[Equation], passed: list[Equation], most: int
    ) -> _Growth | str:
        """Leaves out the steps on which no large array depends, and adds those that make some."""

        def is_large(var: core.Var | None) -> bool:
            return var is not None and size_of(var) > most

        def is_made_inside(var: core.Var) -> bool:
            source = self.graph.largest_source(var)
            return self.graph.is_blown_up(var) or (
                is_large(source) and source in self.graph.activations
            )

        large = {var for step in steps for var in step.eqn.outvars if is_large(var)}
        readers = (x.eqn for x in steps if not large.isdisjoint(variables(x.eqn.invars)))
        needed = [var for eqn in readers for var in eqn.outvars]
        own, _ = split_off([step.eqn for step in steps], needed)
        region, cuts = Region(), {id(step.eqn): step.cut for step in steps}
        read_inside = collections.Counter(x for eqn in own for x in variables(eqn.invars))
        exits, again = list[Piece](), list[Equation]()
        for eqn in reversed(own):
            wanted = [var for var in eqn.outvars if self.graph.reads(var) > read_inside[var]]
            if any(map(is_large, wanted)):
                again.append(eqn)
                read_inside.subtract(variables(eqn.invars))
            else:
                exits[:0] = [Piece(var, cuts[id(eqn)]) for var in wanted]
        has_rule = any(eqn.primitive.name == "custom_vjp_call" for eqn in again)
        if has_rule or not exits or len(again) > _MOST_MADE_AGAIN:
            return "it cannot be made again for each of its readers"
        taken = set(map(id, own))
        for step in (step for step in steps if id(step.eqn) in taken):
            for operand in step.operands:
                pull(region, operand, self.graph, is_made_inside)
            region.add(step)
        # XLA fuses plain work, so a loop would only add a stack of slopes to that array.
        if all(is_plain(x.eqn) for x in region.steps) and any(
            cut
            and size_of(var) >= size_of(steps[0].eqn.outvars[0])
            and var in self.graph.activations
            for var, cut in region.inputs
        ):
            return "it is made from an array that is whole"
        taken -= set(map(id, again))
        own, taken = [eqn for eqn in own if id(eqn) in taken], taken | set(map(id, before))
        after = [eqn for eqn in passed if id(eqn) not in taken and id(eqn) not in self.gone]
        return _Growth(region, exits, own, before, after, len(passed) - 1, steps[0].cut.axis)

    def replace(self, start: Equation, found: _Growth) -> list[Equation]:
        """The equations that stand for all that the region has passed."""
        loop = as_loop(start, found.region, found.exits, self.graph, self.tile_bytes, tiled)
        self.graph.add(loop)
        self.tried.update(loop.outvars)
        self._drop(found.own)
        return [*found.before, loop, *found.after]

    def _drop(self, equations: Sequence[Equation]) -> None:
        """Forgets these equations, and the ones that only they have read."""
        dropped = list(equations)
        self.gone.update(map(id, dropped))
        while dropped:
            self.graph.remove(reader := dropped.pop())
            for var in variables(reader.invars):
                eqn = self.graph.makers.get(var)
                if eqn is None or id(eqn) in self.gone or has_side_effects(eqn):
                    continue
                if not any(self.graph.reads(x) for x in eqn.outvars):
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


def _joining(
    eqn: Equation, inside: dict[core.Var, Cut], blocked: set[core.Var]
) -> CutEquation | None:
    given = [inside.get(x) if isinstance(x, core.Var) else None for x in eqn.invars]
    cut = next(filter(None, given), None)
    if not cut or not eqn.outvars or not blocked.isdisjoint(variables(eqn.invars)):
        return None
    if any(own and own.axis is None for own in given):  # Such a sum is complete only at the end.
        return None
    if tile_rules.sums_over(eqn, given):
        return CutEquation(eqn, cut._replace(axis=None), given)
    steps = filter(
        None, (CutEquation.of(eqn, result) for result in tile_rules.result_cuts(eqn, cut))
    )
    return next(
        (x for x in steps if all(a in (None, b) for a, b in zip(given, x.operand_cuts))), None
    )


def _loses_positions(step: CutEquation, earlier: list[CutEquation]) -> bool:
    """A backward rule may add a term of its own, so it must run for the unread positions too."""
    narrows = any(cut and cut.length > step.cut.length for cut in step.operand_cuts)
    return narrows and any(x.eqn.primitive.name == "custom_vjp_call" for x in earlier)


def _obstacle(eqn: Equation, *, waits: bool) -> str:
    line = scopes.line_of(eqn)
    reader = interpreter.name_of(eqn) + (f" at {os.path.basename(line)}" if line else "")
    return f"{reader} {'also needs a result of all of it' if waits else 'needs it whole'}"
