"""Divides a program into *segments*, each of which the backward pass computes again.

What is kept is then the arrays that cross from one segment to the next, and one segment's own.
"""

import collections
import functools
import itertools
import math
from collections.abc import Sequence

import jax
from jax.extend import core

from jaxaccum.base.compat import Equation
from jaxaccum.jaxpr import interpreter, primitives
from jaxaccum.jaxpr.graph import Program, bytes_of, within
from jaxaccum.jaxpr.interpreter import Scope
from jaxaccum.passes.recompute.provenance import Provenance, count_products, must_run_once
from jaxaccum.passes.recompute.tile_loop import KEPT

_POLICY = jax.checkpoint_policies.save_only_these_names(KEPT)


def run_in_segments(program: Program, scope: Scope, repeats: int) -> None:
    """Runs `program`, which the loops around it run so many times before the backward pass."""
    graph = Provenance(program)
    equations = [eqn for eqn in program.equations if graph.remade.keys().isdisjoint(eqn.outvars)]
    # An array is remade where it is used, so an equation reads what it is made from.
    work = [Program([*graph.remaking(eqn.invars), eqn], ()) for eqn in equations]
    last_work = Program(graph.remaking(program.results), program.results)
    last_read = {var: index for index, each in enumerate(work) for var in each.inputs}
    last_read.update(dict.fromkeys(last_work.inputs, len(work)))
    crossing = [repeats * size for size in _crossing_bytes(equations, last_read)]

    def run_bare(equations: Sequence[Equation]) -> None:
        scope.run([x for x in equations if not (x.outvars and x.outvars[0] in scope.values)])

    # Around a loop or a checkpoint that recomputes its own work, another would do it a third time.
    is_alone = repeats == 1 or sum(count_products(eqn) > 0 for eqn in equations) == 1
    apart = [must_run_once(x) or (is_alone and _recomputes_itself(x)) for x in equations]
    for is_apart, group in itertools.groupby(range(len(equations)), apart.__getitem__):
        indices = list(group)
        first, stop = indices[0], indices[-1] + 1
        if is_apart:
            run_bare([eqn for each in work[first:stop] for eqn in each.equations])
            continue
        weights = [sum(map(_own_bytes, each.equations)) for each in work[first:stop]]
        for start, end in itertools.pairwise(_best_bounds(weights, crossing[first:stop])):
            own = slice(first + start, first + end)
            steps = {id(eqn): eqn for each in work[own] for eqn in each.equations}
            made = (var for eqn in equations[own] for var in eqn.outvars)
            segment = Program(
                [*steps.values()], [x for x in made if last_read.get(x, 0) >= own.stop]
            )
            run = jax.checkpoint(
                functools.partial(interpreter.run_segment, segment), policy=_POLICY
            )
            scope.write(segment.results, run(scope.read(segment.inputs)))
    run_bare(last_work.equations)


def _recomputes_itself(eqn: Equation) -> bool:
    """A checkpoint of one product is not a layer's, but one such as `autocast` makes."""
    name = interpreter.name_of(eqn)
    fewest = {primitives.CHECKPOINT: 2, "scan": 1, "shard_map": 1}.get(name, math.inf)
    return count_products(eqn) >= fewest


def _own_bytes(eqn: Equation) -> float:
    """About what the backward pass holds for `eqn`. XLA fuses most element-wise work away."""
    shares = {
        **dict.fromkeys(primitives.ELEMENTWISE, 0.25),
        **dict.fromkeys(primitives.KEEPING_NOTHING | primitives.CALLS, 0),
    }
    inner = within(eqn)
    return sum(shares.get(x.primitive.name, 1) * sum(map(bytes_of, x.outvars)) for x in inner)


def _crossing_bytes(equations: Sequence[Equation], last_read: dict[core.Var, int]) -> list[int]:
    """For each equation, the bytes that were made before it and are read by it or later."""
    changes = [0] * (len(equations) + 2)
    for index, eqn in enumerate(equations):
        for var in last_read.keys() & eqn.outvars:
            changes[index + 1] += bytes_of(var)
            changes[last_read[var] + 1] -= bytes_of(var)
    return list(itertools.accumulate(changes))


def _best_bounds(weights: list[float], crossing: list[int]) -> list[int]:
    """The bounds with the least sum of the bytes that cross them and of the heaviest segment."""
    totals = [0.0, *itertools.accumulate(weights)]

    def need(bounds: list[int]) -> float:
        heaviest = max(totals[end] - totals[start] for start, end in itertools.pairwise(bounds))
        return heaviest + sum(crossing[bound] for bound in bounds[1:-1])

    budgets = (totals[-1] / 1.3**step for step in itertools.count())
    worth_trying = itertools.takewhile(lambda budget: budget > max(weights), budgets)
    return min(
        (_shortest_path(x, totals, crossing) for x in (*worth_trying, max(weights))), key=need
    )


def _shortest_path(budget: float, totals: list[float], crossing: list[int]) -> list[int]:
    """The bounds that the fewest bytes cross, if no segment may outweigh `budget`.

    This is the shortest path from the first equation to the last, in steps of at most that weight.
    A monotonic queue gives the cheapest start within reach, so it takes linear time.
    """
    count = len(totals) - 1
    costs, previous = [0], [0]  # Of the best bounds that end at each position.
    starts = collections.deque([0])  # Those within reach, the cheapest first.
    for end in range(1, count + 1):
        while len(starts) > 1 and totals[end] - totals[starts[0]] > budget:
            starts.popleft()
        previous.append(starts[0])
        costs.append(costs[starts[0]] + (crossing[end] + 1 if end < count else 0))
        while starts and costs[starts[-1]] >= costs[end]:
            starts.pop()
        starts.append(end)
    bounds = [count]
    while bounds[-1]:
        bounds.append(previous[bounds[-1]])
    return bounds[::-1]
