"""Keeps a product's half-precision result for the backward pass, and not what follows from it.

An activation such as GELU would keep several float32 arrays of that size. Here each stretch of
element-wise work on such a result goes into a `jax.checkpoint`, which changes none of its values.
"""

import collections

import jax
import jax.numpy as jnp

from jaxaccum.base import compat, jaxprs
from jaxaccum.base.compat import Atom, Equation

_KEEPING_NOTHING = {
    *("add", "add_any", "sub", "neg", "convert_element_type", "copy", "stop_gradient", "pad"),
    *("broadcast_in_dim", "concatenate", "reshape", "rev", "slice", "split", "squeeze"),
    "transpose",
}
_CHEAP = _KEEPING_NOTHING | {
    *("mul", "div", "abs", "sign", "max", "min", "clamp", "square", "integer_pow", "pow"),
    *("exp", "exp2", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "logistic"),
    *("erf", "erfc", "select_n", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"),
}
_CALLS = "jit", "custom_jvp_call"


def recomputing(
    equations: list[Equation], results: list[Atom], products: dict[Atom, bool]
) -> list[Equation]:
    """The equations of a jaxpr with these `results`. `products` are those of its `Caster`."""
    rewritten = dict(enumerate(equations))
    for last, positions in _stretches(equations, results, set(products)).items():
        stretch = [equations[position] for position in sorted(positions)]
        in_half = [products[var] for eqn in stretch for var in eqn.outvars if var in products]
        works = (eqn for eqn in stretch if eqn.outvars[0] not in products)
        if in_half and any(eqn.primitive.name not in _KEEPING_NOTHING for eqn in works):
            for position in positions - {last}:
                del rewritten[position]
            rewritten[last] = as_checkpoint(stretch, is_enforced=any(in_half))
    return list(rewritten.values())


def _is_cheap(eqn: Equation) -> bool:
    if eqn.primitive.name not in _CALLS:
        return eqn.primitive.name in _CHEAP
    return all(_is_cheap(x) for body in compat.bodies_of(eqn) for x in compat.open_jaxpr(body).eqns)


def _stretches(
    equations: list[Equation], results: list[Atom], products: set[Atom]
) -> dict[int, set[int]]:
    """Groups the cheap work that follows products, by the position of each group's last equation.

    Only that equation's results are read outside the group.
    """
    following = set(products)
    for eqn in equations:
        if following.intersection(jaxprs.variables(eqn.invars)) and _is_cheap(eqn):
            following.update(eqn.outvars)

    stretches: dict[int, set[int]] = collections.defaultdict(set)
    readers: dict[Atom, set[int | None]] = collections.defaultdict(set)  # None is outside all.
    readers.update({var: {None} for var in jaxprs.variables(results)})
    for position, eqn in reversed(list(enumerate(equations))):
        own = None
        if following.intersection(eqn.outvars):
            found = {reader for var in eqn.outvars for reader in readers[var]}
            only = found.pop() if len(found) == 1 else None
            own = position if only is None else only
            stretches[own].add(position)
        for var in jaxprs.variables(eqn.invars):
            readers[var].add(own)
    return stretches


def as_checkpoint(stretch: list[Equation], *, is_enforced: bool) -> Equation:
    """Unless it is enforced, XLA may reuse the forward pass's values.

    That suits attention scores, which are float32 anyway. They are here only because JAX would
    otherwise broadcast a scanned layer's mask to their size, and keep that for the whole loop.
    """
    made = {var for eqn in stretch for var in eqn.outvars}
    read = (var for eqn in stretch for var in jaxprs.variables(eqn.invars))
    inputs = list(dict.fromkeys(var for var in read if var not in made))

    last = stretch[-1]
    with last.ctx.manager:
        stand_in = jax.checkpoint(
            lambda *_: [jnp.zeros(())] * len(last.outvars), prevent_cse=is_enforced
        )
        call = compat.traced_call(stand_in, *[0.0] * len(inputs))
    body = compat.replaced(call.params["jaxpr"], invars=inputs, outvars=last.outvars, eqns=stretch)
    return last.replace(
        primitive=call.primitive, params={**call.params, "jaxpr": body}, invars=inputs
    )
