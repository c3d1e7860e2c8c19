"""Cuts a call with a custom derivative, if its function and its rules can all be cut.

JAX has traced the rules for the whole arrays. So a tile gets new rules, which run the jaxprs of the
old ones on that tile.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jaxaccum.base import compat, trees
from jaxaccum.base.compat import Atom, Equation, Jaxpr
from jaxaccum.jaxpr import interpreter, primitives, scopes
from jaxaccum.jaxpr.graph import Program, bodies_of, is_plain_jit, split_off
from jaxaccum.jaxpr.interpreter import Scope, Values
from jaxaccum.passes.recompute import tile_rules
from jaxaccum.passes.recompute.tile_rules import Cut, Cuts, Tile

# A rule may call its own function, so there is no last one. So many orders of derivative are known
# to be cut before an array is, and a higher one is looked at when somebody takes it.
_ORDERS = 2


class _CutJaxpr(NamedTuple):
    jaxpr: Jaxpr
    wanted: dict[core.Var, Cut | None]
    calls: dict[int, "CustomCall"]  # By the id of the equation.

    @classmethod
    def of(cls, jaxpr: Jaxpr, of_results: Cuts, of_inputs: Cuts, orders: int) -> "_CutJaxpr | None":
        """Gives each variable one cut, if there is one that suits all its readers."""
        jaxpr = _without_calls(jaxpr)
        body, wanted, calls = compat.open_jaxpr(jaxpr), dict[core.Var, Cut | None](), {}

        def agrees(atoms: Sequence[Atom], given: Cuts) -> bool:
            return all(
                wanted.setdefault(x, cut) == cut if isinstance(x, core.Var) else cut is None
                for x, cut in zip(atoms, given)
            )

        ends = [*body.invars[: len(of_inputs)], *body.constvars, *body.outvars]
        if not agrees(ends, [*of_inputs, *[None] * len(body.constvars), *of_results]):
            return None
        for eqn in reversed(split_off(body.eqns, body.outvars)[0]):
            cut = next(wanted[var] for var in eqn.outvars if var in wanted)
            found: Cuts | None = [None] * len(eqn.invars)
            if cut and eqn.primitive.name not in primitives.CUSTOM_RULES:
                found = tile_rules.operand_cuts(eqn, cut)
            elif cut:
                if not (call := CustomCall.of(eqn, cut, orders)):
                    return None
                calls[id(eqn)], found = call, call.operand_cuts
            if found is None or not agrees(eqn.invars, found):
                return None
            if not agrees(eqn.outvars, [cut] * len(eqn.outvars)):
                return None
        return None if body.effects else cls(jaxpr, wanted, calls)

    def run(self, inputs: Values, tile: Tile, results: slice = slice(None)) -> Values:
        def apply(eqn: Equation, operands: Values) -> Values:
            if id(eqn) in self.calls:
                return self.calls[id(eqn)].on_tile(operands, tile)
            if cut := self.wanted[eqn.outvars[0]]:
                return tile_rules.on_tile(eqn, operands, {cut: tile})
            return interpreter.as_written(eqn, operands)

        scope, program = Scope.of(self.jaxpr, inputs), Program.of(self.jaxpr)
        scope.run(split_off(program.equations, program.results[results])[0], apply)
        return scope.read(program.results[results])


class CustomCall(NamedTuple):
    eqn: Equation
    cut: Cut
    operand_cuts: Cuts
    function: _CutJaxpr
    rule: _CutJaxpr | None  # Gives the results, and then the slopes. None until it is needed.

    @classmethod
    def of(cls, eqn: Equation, cut: Cut, orders: int = _ORDERS) -> "CustomCall | None":
        is_plain = not (eqn.params["num_consts"] or eqn.params["symbolic_zeros"])
        if not is_plain or not all(trees.is_inexact(x.aval) for x in eqn.outvars):
            return None
        of_results: Cuts = [cut] * len(eqn.outvars)
        if not (function := _CutJaxpr.of(bodies_of(eqn)[0], of_results, [], 0)):
            return None
        # An operand that only the derivative reads is taken to lie like the result.
        inputs = zip(compat.open_jaxpr(function.jaxpr).invars, eqn.invars)
        found = [
            function.wanted.get(x, cut if tile_rules.can_have(y, cut) else None) for x, y in inputs
        ]
        if not orders:
            return cls(eqn, cut, found, function, None)
        of_moving = [found[index] for index in _moving(eqn)]
        # A backward rule need not be linear, so no gradient may be a sum over the tiles.
        if not (_is_forward(eqn) or all(of_moving)):
            return None
        try:
            whole = _rule(eqn)
        except Exception:  # As written, it raises this only if a derivative is really taken.
            return None
        given, made = (of_moving, of_results) if _is_forward(eqn) else (of_results, of_moving)
        rule = _CutJaxpr.of(whole, of_results + made, found + given, orders - 1)
        return rule and cls(eqn, cut, found, function, rule)

    def on_tile(self, operands: Values, tile: Tile) -> Values:
        moving, count = _moving(self.eqn), len(self.eqn.outvars)

        def function(start: jax.Array, operands: Values) -> Values:
            return self.function.run(operands, Tile(start, tile.size))

        def rule(at: Any, slopes: Values, results: slice = slice(None)) -> Values:
            return self._cut_rule().run([*at[1], *slopes], Tile(at[0], tile.size), results)

        def with_slopes(at: Any, slopes: Any) -> tuple[Values, Values]:
            both = rule(at, [slopes[1][index] for index in moving])
            return both[:count], both[count:]

        def backward(at: Any, slopes: Values) -> tuple[None, Values]:
            found = dict(zip(moving, rule(at, slopes, slice(count, None))))
            return None, [found.get(index) for index in range(len(operands))]

        call: Any
        if _is_forward(self.eqn):
            call = jax.custom_jvp(function)
            call.defjvp(with_slopes)
        else:
            call = jax.custom_vjp(function)
            call.defvjp(lambda *at: (rule(at, [], slice(count)), at), backward)
        return call(tile.start, operands)

    def _cut_rule(self) -> _CutJaxpr:
        call = self if self.rule else CustomCall.of(self.eqn, self.cut, 1)
        if call is None or call.rule is None:
            line = scopes.line_of(self.eqn)
            raise ValueError(
                "recompute cannot take a derivative of so high an order through the custom rule "
                f"at {line}. Raise tile_bytes above the size of its arrays."
            )
        return call.rule


def _is_forward(eqn: Equation) -> bool:
    return eqn.primitive.name == "custom_jvp_call"


def _moving(eqn: Equation) -> list[int]:
    return [index for index, x in enumerate(eqn.invars) if trees.is_inexact(x.aval)]


def _rule(eqn: Equation) -> Jaxpr:
    """From the operands and the slopes on one side of the call, to its results and the others.

    The results are the rule's own, which need not be the function's.
    """
    moving = _moving(eqn)

    def rule(operands: Values, slopes: Values) -> tuple[Values, Values]:
        def call(*moved: jax.Array) -> Values:
            given = dict(zip(moving, moved))
            return interpreter.as_written(eqn, [given.get(*x) for x in enumerate(operands)])

        at = [operands[index] for index in moving]
        if _is_forward(eqn):
            return jax.jvp(call, at, slopes)
        results, pullback = jax.vjp(call, *at)
        return results, list(pullback(slopes))

    slopes = [eqn.invars[index] for index in moving] if _is_forward(eqn) else eqn.outvars
    with eqn.ctx.manager:
        return jax.make_jaxpr(rule)([x.aval for x in eqn.invars], [x.aval for x in slopes])


def _without_calls(jaxpr: Jaxpr) -> Jaxpr:
    apply = interpreter.opening(
        lambda eqn: is_plain_jit(eqn) or eqn.primitive.name == primitives.CHECKPOINT
    )
    inputs = [var.aval for var in compat.open_jaxpr(jaxpr).invars]
    return jax.make_jaxpr(lambda inputs: interpreter.evaluate(jaxpr, inputs, apply))(inputs)
