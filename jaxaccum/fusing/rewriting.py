"""Runs a traced step in an order in which its gradients can be added in place.

As written, a step makes its gradients, then their factor, and then adds them. Here the factor comes
first, and `gradients/in_place.py` runs the equations that the gradients need. A loop, a branch or a
`shard_map` with an addition inside gets the same treatment for its body.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxaccum.base import compat, jaxprs
from jaxaccum.base.compat import Equation, Jaxpr
from jaxaccum.base.jaxprs import Program, Scope, Values
from jaxaccum.core import mark
from jaxaccum.fusing import idle_passes, obstacles, replicas
from jaxaccum.fusing.obstacles import Obstacle
from jaxaccum.gradients.in_place import add_results
from jaxaccum.gradients.places import Sum

Equations = list[Equation]
# The parameter that holds the bodies, for each primitive whose bodies can simply be replaced.
_BODIES = {"jit": "jaxpr", "scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}


def has_addition(eqn: Equation) -> bool:
    return jaxprs.contains(eqn, mark.ADDITION.is_on)


def run_fused(jaxpr: Jaxpr, inputs: Values) -> tuple[Values, list[Obstacle]]:
    """The results of `jaxpr`, and whatever keeps a gradient whole in it."""
    flat = jax.make_jaxpr(lambda: jaxprs.evaluate(jaxpr, inputs, _inlining))()
    equations, results = Program.of(flat)
    # A norm that the step computes and then drops must not count as a reader of the gradient.
    pending, _ = jaxprs.split_off(equations, results, with_effects=True)
    pending = idle_passes.removed(Program(pending, results))
    step, scope, found = Program(pending, results), Scope(flat, []), []
    while first := next(filter(has_addition, pending), None):
        if mark.ADDITION.operands_of(first):
            pending, met = _run_additions(step, pending, scope)
        elif first.primitive.name == "shard_map":
            pending, met = replicas.run_joined(first, Program(pending, results), scope, run_fused)
        else:
            before, pending = _split_off_before([first], pending)
            fused, met = _with_fused_bodies(first)
            scope.run([*before, fused])
        found += met
    scope.run(pending)
    return scope.read(results), found


def _inlining(eqn: Equation, operands: Values) -> Values:
    """Opens the calls whose insides may have to run apart, such as a loss and its gradient."""
    if jaxprs.is_plain_jit(eqn) and not (mark.ADDITION.is_on(eqn) or mark.HANDOUT.is_on(eqn)):
        has_map = jaxprs.contains(eqn, lambda x: x.primitive.name == "shard_map")
        if len(eqn.outvars) > 1 or has_map or has_addition(eqn):
            with eqn.ctx.manager:
                return jaxprs.evaluate(eqn.params["jaxpr"], operands, _inlining)
    return jaxprs.as_written(eqn, operands)


def _run_additions(
    step: Program, pending: Equations, scope: Scope
) -> tuple[Equations, list[Obstacle]]:
    """Runs the additions that wait for no other, and what they need. Returns what is left to do."""
    calls = _independent_additions(pending)
    additions = [mark.Addition(*call.invars) for call in calls]
    known_first = [atom for x in additions for atom in (x.total, x.factor, x.seed)]
    early, pending = jaxprs.split_off(pending, known_first)
    late, pending = _split_off_before(calls, pending)
    read_later = jaxprs.variables([*step.results, *(x for eqn in pending for x in eqn.invars)])
    made_late = {var for eqn in late for var in eqn.outvars}
    backward = Program(
        late, [x.grad for x in additions] + [x for x in read_later if x in made_late]
    )

    def sum_of(addition: mark.Addition) -> Sum:
        total, factor = scope.read([addition.total, addition.factor])
        seed = None if addition.seed is None else scope.read([addition.seed])[0]
        return Sum(jnp.asarray(total), factor, seed)

    # With steps=1 the sum starts in this step, and then a chain around the wrapper does no harm.
    made = {var for eqn in step.equations for var in eqn.outvars}
    if any(x.total not in made for x in additions if jaxprs.variables([x.total])):
        obstacles.refuse_chained_clipping(backward)
    scope.run(early)
    sums = add_results([sum_of(x) for x in additions], backward, scope)
    scope.write([call.outvars[0] for call in calls], sums)
    return pending, obstacles.among(backward, len(additions), step)


def _independent_additions(equations: Equations) -> Equations:
    """The additions that depend on no other. A second `update` may need the first one's result."""
    additions, waiting, effects_wait = [], set[compat.Atom](), False
    for eqn in equations:
        has_effects = compat.has_side_effects(eqn)
        waits = not waiting.isdisjoint(jaxprs.variables(eqn.invars)) or (
            has_effects and effects_wait
        )
        if not waits and mark.ADDITION.operands_of(eqn):
            additions.append(eqn)
        if waits or has_addition(eqn):
            waiting.update(eqn.outvars)
            effects_wait |= has_effects
    return additions


def _split_off_before(
    chosen: Sequence[Equation], pending: Equations
) -> tuple[Equations, Equations]:
    """The equations that must run before the chosen ones, and those that need not."""
    ids = set(map(id, chosen))
    needed, others = jaxprs.split_off(pending, [var for eqn in chosen for var in eqn.outvars])
    return [eqn for eqn in needed if id(eqn) not in ids], others


def _with_fused_bodies(eqn: Equation) -> tuple[Equation, list[Obstacle]]:
    name = _BODIES.get(eqn.primitive.name)
    if name is None or mark.ADDITION.is_on(eqn):
        return eqn, [obstacles.out_of_reach(eqn)]

    def fused(body: Jaxpr) -> tuple[Jaxpr, list[Obstacle]]:
        trace = jax.make_jaxpr(lambda *xs: run_fused(body, list(xs)), return_shape=True)
        with eqn.ctx.manager:
            new, (_, found) = trace(*body.in_avals)
        return new, found

    old = eqn.params[name]
    bodies, found = zip(*map(fused, old if isinstance(old, tuple) else (old,)))
    new = bodies if isinstance(old, tuple) else bodies[0]
    return eqn.replace(params={**eqn.params, name: new}), [x for met in found for x in met]
