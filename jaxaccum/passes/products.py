"""Which equations of a jaxpr `autocast` runs in half precision: products, and nothing else.

No element-wise operation is safe in half precision for every input. Near 1, a sigmoid has no digits
left for `1 - sigmoid(x)` or for its own slope, and a sum or a product of moderate values can pass
float16's 65504. So these stay in float32, and `recompute` keeps them out of the residuals.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxaccum.base import compat
from jaxaccum.base.compat import Atom, Equation, Jaxpr
from jaxaccum.passes.segments import as_checkpoint

FULL_PRECISION_SCOPE = "jaxaccum_full_precision"
HEAD_SCOPE = "jaxaccum_head"  # The products of `linear_cross_entropy`.
DONE_SCOPE = "jaxaccum_autocast"  # Of two nested autocasts, the inner one decides.

_PRODUCTS = "dot_general", "conv_general_dilated", "ragged_dot_general"
_FLOATS = {"float32", "float16", "bfloat16"}
# JAX's attention names these for operands in half precision, and means no more than the default.
_PRESETS = jax.lax.DotAlgorithmPreset.BF16_BF16_F32, jax.lax.DotAlgorithmPreset.F16_F16_F32


class Policy(NamedTuple):
    dtype: np.dtype
    only_heads: bool = False
    is_recomputed: bool = False  # Inside a checkpoint, where nothing is kept for the backward pass.


def _is_in(scope: str, eqn: Equation) -> bool:
    return scope in str(eqn.source_info.name_stack)


def stays_as_written(eqn: Equation) -> bool:
    return _is_in(FULL_PRECISION_SCOPE, eqn) or _is_in(DONE_SCOPE, eqn)


def _types(atoms: list[Atom]) -> set[str]:
    return {np.dtype(atom.aval.dtype).name for atom in atoms}


def is_cast(eqn: Equation, policy: Policy) -> bool:
    """Whether `eqn` is a matrix product or a convolution that the policy changes."""
    if eqn.primitive.name not in _PRODUCTS or (policy.only_heads and not _is_in(HEAD_SCOPE, eqn)):
        return False
    operands, results = _types(eqn.invars[:2]), _types(eqn.outvars)
    # With half operands and a float32 result, the backward products would still be float32.
    if not operands | results <= _FLOATS or operands | results == {policy.dtype.name}:
        return False
    precision = eqn.params["precision"]
    defaults = (None, jax.lax.Precision.DEFAULT, *(() if "float32" in operands else _PRESETS))
    if any(p not in defaults for p in (precision if type(precision) is tuple else (precision,))):
        return False
    if eqn.primitive.name != "dot_general":
        return True
    # A product of two vectors is how losses and norms write a sum. One that sums over a single
    # element is element-wise, as that of positions and frequencies is.
    (contracted, _), (batched, _) = eqn.params["dimension_numbers"]
    terms = math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
    return terms != 1 and eqn.outvars[0].aval.ndim > len(batched)


def has_wide_result(eqn: Equation) -> bool:
    """Whether a product's result stays float32, which the hardware sums it in anyway.

    Attention scores, which are products with batch axes, and logits grow large and then go through
    an exponential. Half precision would overflow there, or lose the digits that matter.
    """
    if eqn.primitive.name != "dot_general" or _types(eqn.outvars) != {"float32"}:
        return False
    _, (batched, _) = eqn.params["dimension_numbers"]
    was_asked_for = "float32" not in _types(eqn.invars)
    return bool(batched) or was_asked_for or _is_in(HEAD_SCOPE, eqn)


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
            source_info=source.replace(name_stack=source.name_stack.extend(DONE_SCOPE)),
        )
        half = self._half_like(result)
        if result.aval.dtype == jnp.float32:
            self.results[result] = not has_wide_result(eqn)
        if has_wide_result(eqn):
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
