"""Cuts a call with a custom derivative, if its function and that derivative can both be cut.

JAX has traced the rule for the whole arrays. So a tile gets a new rule, which runs the jaxpr of the
old one on that tile.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jaxaccum.base import compat, jaxprs, primitives, trees
from jaxaccum.base.compat import Atom, Equation, Jaxpr
from jaxaccum.base.jaxprs import Program, Scope, Values
from jaxaccum.passes import cuts
from jaxaccum.passes.cuts import Cut, Cuts, Tile


class _CutJaxpr(NamedTuple):
    jaxpr: Jaxpr
    wanted: dict[core.Var, Cut | None]

    @classmethod
    def of(cls, jaxpr: Jaxpr, of_results: Cuts, of_inputs: Cuts) -> "_CutJaxpr | None":
        """Gives each variable one cut, if there is one that suits all its readers."""
        jaxpr = _without_calls(jaxpr)
        body, wanted = compat.open_jaxpr(jaxpr), dict[core.Var, Cut | None]()

        def agrees(atoms: Sequence[Atom], given: Cuts) -> bool:
            return all(
                wanted.setdefault(x, cut) == cut if isinstance(x, core.Var) else cut is None
                for x, cut in zip(atoms, given)
            )

        ends = [*body.invars[: len(of_inputs)], *body.constvars, *body.outvars]
        if not agrees(ends, [*of_inputs, *[None] * len(body.constvars), *of_results]):
            return None
        for eqn in reversed(jaxprs.split_off(body.eqns, body.outvars)[0]):
            cut = next(wanted[var] for var in eqn.outvars if var in wanted)
            whole: Cuts = [None] * len(eqn.invars)
            found = cuts.operand_cuts(eqn, cut) if cut else whole
            if found is None or not agrees(eqn.invars, found):
                return None
            if not agrees(eqn.outvars, [cut] * len(eqn.outvars)):
                return None
        return None if body.effects else cls(jaxpr, wanted)

    def run(self, inputs: Values, tile: Tile) -> Values:
        def apply(eqn: Equation, operands: Values) -> Values:
            if cut := self.wanted[eqn.outvars[0]]:
                return cuts.on_tile(eqn, operands, cut, tile)
            return jaxprs.as_written(eqn, operands)

        scope, program = Scope.of(self.jaxpr, inputs), Program.of(self.jaxpr)
        scope.run(jaxprs.split_off(*program)[0], apply)
        return scope.read(program.results)


class CustomCall(NamedTuple):
    eqn: Equation
    operand_cuts: Cuts
    function: _CutJaxpr
    derivative: _CutJaxpr

    @classmethod
    def of(cls, eqn: Equation, cut: Cut) -> "CustomCall | None":
        is_plain = not (eqn.params["num_consts"] or eqn.params["symbolic_zeros"])
        if not is_plain or not all(trees.is_inexact(x.aval) for x in eqn.outvars):
            return None
        of_results: Cuts = [cut] * len(eqn.outvars)
        if not (function := _CutJaxpr.of(jaxprs.bodies_of(eqn)[0], of_results, [])):
            return None
        # An operand that only the derivative reads is taken to lie like the result.
        inputs = zip(compat.open_jaxpr(function.jaxpr).invars, eqn.invars)
        found = [function.wanted.get(x, cut if cuts.can_have(y, cut) else None) for x, y in inputs]
        of_moving = [found[index] for index in _moving(eqn)]
        try:
            rule = _derivative(eqn)
        except Exception:  # As written, it raises this only if a derivative is really taken.
            return None
        if _is_forward(eqn):
            derivative = _CutJaxpr.of(rule, of_results, found + of_moving)
        else:  # A backward rule need not be linear, so no gradient may be a sum over the tiles.
            derivative = (
                _CutJaxpr.of(rule, of_moving, found + of_results) if all(of_moving) else None
            )
        return derivative and cls(eqn, found, function, derivative)

    def on_tile(self, operands: Values, tile: Tile) -> Values:
        moving = _moving(self.eqn)

        def function(start: jax.Array, operands: Values) -> Values:
            return self.function.run(operands, Tile(start, tile.size))

        def derivative(start: jax.Array, operands: Values, slopes: Values) -> Values:
            return self.derivative.run([*operands, *slopes], Tile(start, tile.size))

        def forward(at: Any, slopes: Any) -> tuple[Values, Values]:
            return call(*at), derivative(at[0], at[1], [slopes[1][index] for index in moving])

        def backward(at: Any, slopes: Values) -> tuple[None, Values]:
            found = dict(zip(moving, derivative(at[0], at[1], slopes)))
            return None, [found.get(index) for index in range(len(operands))]

        call: Any
        if _is_forward(self.eqn):
            call = jax.custom_jvp(function)
            call.defjvp(forward)
        else:
            call = jax.custom_vjp(function)
            call.defvjp(lambda *at: (call(*at), at), backward)
        return call(tile.start, operands)


def _is_forward(eqn: Equation) -> bool:
    return eqn.primitive.name == "custom_jvp_call"


def _moving(eqn: Equation) -> list[int]:
    return [index for index, x in enumerate(eqn.invars) if trees.is_inexact(x.aval)]


def _derivative(eqn: Equation) -> Jaxpr:
    """From the operands and the slopes on one side of the call, to those on its other side."""
    moving = _moving(eqn)

    def derivative(operands: Values, slopes: Values) -> Values:
        def call(*moved: jax.Array) -> Values:
            given = dict(zip(moving, moved))
            return jaxprs.as_written(eqn, [given.get(*x) for x in enumerate(operands)])

        at = [operands[index] for index in moving]
        return (
            jax.jvp(call, at, slopes)[1] if _is_forward(eqn) else [*jax.vjp(call, *at)[1](slopes)]
        )

    slopes = [eqn.invars[index] for index in moving] if _is_forward(eqn) else eqn.outvars
    with eqn.ctx.manager:
        return jax.make_jaxpr(derivative)([x.aval for x in eqn.invars], [x.aval for x in slopes])


def _without_calls(jaxpr: Jaxpr) -> Jaxpr:
    """The custom calls inside a rule are only evaluated, so their functions can stand for them."""
    calls = primitives.CUSTOM_RULES | {primitives.CHECKPOINT}
    apply = jaxprs.opening(lambda eqn: jaxprs.is_plain_jit(eqn) or eqn.primitive.name in calls)
    inputs = [var.aval for var in compat.open_jaxpr(jaxpr).invars]
    return jax.make_jaxpr(lambda inputs: jaxprs.evaluate(jaxpr, inputs, apply))(inputs)
