"""A product's equation in half precision, between its casts."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxaccum.base import compat
from jaxaccum.base.compat import Atom, Equation, Jaxpr
from jaxaccum.precision import cast_rules
from jaxaccum.precision.recompute import as_checkpoint

# Products that share a cast add their cotangents in half precision. That is harmless for a query, a
# key and a value, but not for the weight of a recurrent layer in a long unrolled loop.
_PRODUCTS_PER_CAST = 3
_HALVES = {jnp.dtype(jnp.float16), jnp.dtype(jnp.bfloat16)}


@dataclasses.dataclass
class Caster:
    """Rewrites the products of one jaxpr, in their order."""

    dtype: np.dtype
    # For each value that has been cast, one entry for each product that may still share that cast.
    spare: dict[int, list[Atom]] = dataclasses.field(default_factory=dict)
    # The products' float32 results, and whether each is only a cast of a half-precision one.
    results: dict[Atom, bool] = dataclasses.field(default_factory=dict)

    # The jaxpr's inputs in the other half type, such as a layer's weights, and their float32 casts.
    # For each, the equations that make it from that input.
    halves: dict[int, list[Equation]] = dataclasses.field(default_factory=dict)

    def note_inputs(self, jaxpr: Jaxpr) -> None:
        inputs = *jaxpr.constvars, *jaxpr.invars
        other = _HALVES - {self.dtype}
        self.halves = {id(x): [] for x in inputs if getattr(x.aval, "dtype", None) in other}
        for eqn in jaxpr.eqns:
            if eqn.primitive.name == "convert_element_type" and id(eqn.invars[0]) in self.halves:
                self.halves[id(eqn.outvars[0])] = [*self.halves[id(eqn.invars[0])], eqn]

    def rewrite(self, eqn: Equation) -> list[Equation]:
        casts, recast, operands = [], list[Equation](), list(eqn.invars)
        for position, atom in enumerate(eqn.invars[:2]):
            if atom.aval.dtype == self.dtype:
                continue
            if id(atom) in self.halves:
                operands[position] = self._half_like(atom)
                recast += [*self.halves[id(atom)], _cast(eqn, atom, operands[position])]
                continue
            if not self.spare.get(id(atom)):  # By id, because a literal has no hash.
                self.spare[id(atom)] = [self._half_like(atom)] * _PRODUCTS_PER_CAST
                casts.append(_cast(eqn, atom, self.spare[id(atom)][0]))
            operands[position] = self.spare[id(atom)].pop()

        (result,), source = eqn.outvars, eqn.source_info
        product = eqn.replace(
            invars=operands,
            params={**eqn.params, "precision": None, "preferred_element_type": self.dtype},
            source_info=source.replace(name_stack=source.name_stack.extend(cast_rules.DONE_SCOPE)),
        )
        half = self._half_like(result)
        if result.aval.dtype == jnp.float32:
            self.results[result] = not cast_rules.has_wide_result(eqn)
        if cast_rules.has_wide_result(eqn):
            core_part, after = _with_wide_result(product, half), []
        else:
            core_part, after = [product.replace(outvars=[half])], [_cast(eqn, half, result)]
        if recast:  # Such a cast saves nothing. Kept for the backward pass, it would be a copy.
            core_part = [
                as_checkpoint([*{id(x): x for x in recast}.values(), *core_part], is_enforced=True)
            ]
        return [*casts, *core_part, *after]

    def _half_like(self, atom: Atom) -> core.Var:
        return core.Var(atom.aval.update(dtype=self.dtype, weak_type=False))


def _cast(beside: Equation, source: Atom, target: Atom) -> Equation:
    params = {"new_dtype": target.aval.dtype, "weak_type": target.aval.weak_type, "sharding": None}
    return beside.replace(
        primitive=jax.lax.convert_element_type_p, invars=[source], outvars=[target], params=params
    )


def _with_wide_result(product: Equation, half: Atom) -> list[Equation]:
    """The value is the float32 product's, and the derivative the half-precision product's.

    Otherwise the backward products would be float32. JAX drops the half-precision value as unused.
    """
    wide = core.Var(product.outvars[0].aval)
    in_float32 = {**product.params, "preferred_element_type": np.dtype("float32")}
    with product.ctx.manager:
        call = compat.traced_call(_with_derivative_of, wide.aval, half.aval)
    return [
        product.replace(outvars=[wide], params=in_float32),
        product.replace(outvars=[half]),
        product.replace(primitive=call.primitive, params=call.params, invars=[wide, half]),
    ]


@jax.custom_jvp
def _with_derivative_of(value: jax.Array, other: jax.Array) -> jax.Array:
    return value


@_with_derivative_of.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return primals[0], tangents[1].astype(primals[0].dtype)
