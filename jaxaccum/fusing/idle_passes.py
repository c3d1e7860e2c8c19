"""Spares a step whose window stays open its passes over the parameters and the buffer.

As written, such a step selects zero updates, adds them to the parameters, and selects the buffer
again. Where the updates go nowhere else, all that moves into a loop that runs only on closing.
"""

import collections
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxaccum.base import compat, control, jaxprs
from jaxaccum.base.compat import Atom, Equation
from jaxaccum.base.jaxprs import Program
from jaxaccum.base.trees import Arrays
from jaxaccum.core import mark


class _Application(NamedTuple):
    """The equations that take one leaf's update out of the buffer and add it to its parameter."""

    handout: Equation
    addition: Equation
    param: Atom


def removed(step: Program) -> list[Equation]:
    """The equations of `step`, with each optimizer's updates applied only when it has any."""
    groups = collections.defaultdict(list)
    for application in _applications(step):
        _, applied, closing, *_ = application.handout.invars
        groups[applied, closing].append(application)
    equations = list(step.equations)
    for group in groups.values():
        equations = _joined(group, equations)
    return equations


def _applications(step: Program) -> list[_Application]:
    readers = jaxprs.readers_in(step.equations)
    results, found = set(jaxprs.variables(step.results)), []
    for eqn in step.equations:
        operands = mark.HANDOUT.operands_of(eqn)
        if not operands or len(jaxprs.variables([operands.applied, operands.closing])) < 2:
            continue
        _, update = eqn.outvars
        if update in results or [x.primitive.name for x in readers[update]] != ["add"]:
            continue
        (addition,) = readers[update]
        (param,) = (atom for atom in addition.invars if atom is not update)
        if isinstance(param, core.Var) and param.aval == addition.outvars[0].aval == update.aval:
            found.append(_Application(eqn, addition, param))
    return found


def _joined(group: list[_Application], equations: list[Equation]) -> list[Equation]:
    """`equations`, with one in the place of the group's, if they allow that."""
    own = {id(eqn) for x in group for eqn in (x.handout, x.addition)}
    _, applied, closing, *_ = group[0].handout.invars
    params, held = [x.param for x in group], [x.handout.invars[0] for x in group]
    results = [x.addition.outvars[0] for x in group] + [x.handout.outvars[0] for x in group]
    operands = [applied, closing, *params, *held]
    before, after = jaxprs.split_off([x for x in equations if id(x) not in own], operands)
    # The loop overwrites the parameters, so XLA would copy one that something may read later.
    if set(results) & jaxprs.readers_in(before).keys() or (
        set(params) & jaxprs.readers_in(after).keys()
    ):
        return equations
    call = compat.traced_call(
        _apply_and_clear,
        applied.aval,
        closing.aval,
        *([x.aval for x in xs] for xs in (params, held)),
    )
    return [*before, call.replace(invars=operands, outvars=results), *after]


@jax.jit
def _apply_and_clear(
    applied: jax.Array, closing: jax.Array, params: Arrays, held: Arrays
) -> tuple[Arrays, Arrays]:
    def apply(carry: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        params, updates = carry
        return [x + update.astype(x.dtype) for x, update in zip(params, updates)], updates

    def close(carry: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        params, held = control.run_if(applied, apply, carry)
        # Plain zeros would not wait until the updates have been read, and would need a buffer.
        zero = control.hidden_zero()
        return params, [jnp.where(zero == 0, zero.astype(x.dtype), x) for x in held]

    return control.run_if(closing, close, (params, held))
