"""When a window closes, and how one replica closes it without copying anything.

All the work is inside one `run_if`, so a micro-step that does not close makes a GPU's host wait
only once. There are two ways out for the result. The transform has to return updates, which leave
the loop in the buffer's place. The Engine owns the parameters, and changes them inside the loop.
"""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxaccum.base import compat, control, trees
from jaxaccum.base.trees import PyTree
from jaxaccum.core import mark
from jaxaccum.core.applying import Request, Verdict, judge, optimize, record
from jaxaccum.core.settings import Settings
from jaxaccum.core.state import AccumulationState
from jaxaccum.parallel import mesh

Condition = bool | jax.Array


def is_due(settings: Settings, state: AccumulationState, flush: chex.Numeric) -> Condition:
    """Whether the window closes with the micro-batch that it has just taken."""
    if flush is True or not settings.keeps_buffer:
        return True  # Known now, so the compiled step needs no loop for it.
    return (state.micro_step >= state.window_steps) | jnp.asarray(flush, bool)


def close_onto_params(
    settings: Settings, state: AccumulationState, request: Request
) -> tuple[PyTree, AccumulationState]:
    """Closes a window that is due. Returns the updated parameters and the next state."""
    buffer, verdict = judge(settings, state.buffer, state.sums, state, request.dtypes)

    def apply(carry: tuple[PyTree, AccumulationState]) -> tuple[PyTree, AccumulationState]:
        params, state = carry
        updates, state = optimize(settings, state, verdict, request._replace(params=params))
        return optax.apply_updates(params, updates), state

    start = request.params, state._replace(buffer=buffer)
    params, state = control.run_if(verdict.applies, apply, start)
    # Plain zeros would not have to wait until the buffer has been read, and would need a second.
    closing = state.micro_step > 0
    buffer = _cleared_if(closing, state.buffer, control.hidden_zero())
    return params, _emptied_if(closing, record(settings, state, verdict))._replace(buffer=buffer)


class _Carry(NamedTuple):
    # This comes first because a CPU schedules the readers of a loop's results in their order. If it
    # cleared the buffer before it had read the updates there, it would need a second buffer.
    applied: jax.Array
    state: AccumulationState


def close_into_updates(
    settings: Settings, state: AccumulationState, closing: Condition, request: Request
) -> tuple[PyTree, AccumulationState]:
    """Returns the updates and the next state. Where `closing` is false: zeros and `state`."""
    # Under check_vma, the updates cannot take the place of a buffer that differs between replicas.
    checked_axes = settings.layout.checked_axes()

    def shared_zeros(x: jax.Array) -> jax.Array:
        return compat.vary(jnp.zeros(x.shape, x.dtype), compat.varying_axes(x) - checked_axes)

    def close(carry: _Carry) -> _Carry:
        own = state.buffer if checked_axes else carry.state.buffer
        buffer, verdict = judge(settings, own, carry.state.sums, carry.state, request.dtypes)
        closed = _with_updates(settings, carry.state._replace(buffer=buffer), verdict, request)
        return _Carry(verdict.applies, record(settings, closed, verdict))

    room = jax.tree.map(shared_zeros, state.buffer) if checked_axes else state.buffer
    start = _Carry(jnp.zeros_like(state.updated), state._replace(buffer=room))
    applied, closed = control.run_if(closing, close, start)

    updates, buffer = _handed_out(closed.buffer, applied, closing, request)
    if checked_axes:
        buffer = _cleared_if(closing, state.buffer, control.hidden_zero())
    return updates, _emptied_if(closing, closed)._replace(buffer=buffer)


def _with_updates(
    settings: Settings, state: AccumulationState, verdict: Verdict, request: Request
) -> AccumulationState:
    """If the verdict allows, runs the optimizer and leaves its updates in the buffer's place."""

    def apply(passes_value: bool, state: AccumulationState) -> AccumulationState:
        asked = request._replace(passes_value=passes_value)
        updates, state = optimize(settings, state, verdict, asked)
        buffer = trees.map_inexact(lambda old, new: new.astype(old.dtype), state.buffer, updates)
        return state._replace(buffer=buffer)

    if request.passes_value is not None:
        return control.run_if(
            verdict.applies, functools.partial(apply, request.passes_value), state
        )
    has_value = verdict.sums.value_weight != 0
    try:
        state = control.run_if(verdict.applies & ~has_value, functools.partial(apply, False), state)
    except TypeError as error:
        if "value" not in str(error):
            raise
        has_value = jnp.ones_like(has_value)  # This optimizer cannot be called without a value.
    return control.run_if(verdict.applies & has_value, functools.partial(apply, True), state)


def _cleared_if(closing: Condition, tree: PyTree, zero: chex.Numeric = 0) -> PyTree:
    return jax.tree.map(lambda x: jnp.where(closing, jnp.asarray(zero, x.dtype), x), tree)


def _emptied_if(closing: Condition, state: AccumulationState) -> AccumulationState:
    """Starts the next window's counts."""
    micro_step, sums = _cleared_if(closing, (state.micro_step, state.sums))
    return state._replace(micro_step=micro_step, sums=sums)


def _handed_out(
    held: PyTree, applied: jax.Array, closing: Condition, request: Request
) -> tuple[PyTree, PyTree]:
    """The updates and the next buffer, from what the closing loop left in the buffer's place."""
    zero = control.hidden_zero()
    params = jax.tree.map(lambda _: None, held) if request.params is None else request.params

    def both(x: PyTree, dtype: np.dtype | None, param: PyTree) -> tuple[PyTree, PyTree]:
        if dtype is None:  # An integer's place holds zeros throughout.
            return x, x
        is_one_array = mesh.is_on_one_device(x) and not compat.varying_axes(x)
        waits = dtype.itemsize == 2 and x.size > 0 and is_one_array
        return _hand_out(x, applied, closing, zero, param if waits else None, dtype=dtype)

    pairs = trees.map_with_none(both, held, request.dtypes, params)
    buffer, updates = (trees.map_with_none(lambda _, x, i=i: x[i], held, pairs) for i in (0, 1))
    return updates, buffer


@functools.partial(mark.HANDOUT.on, static_argnames="dtype")
def _hand_out(
    held: jax.Array,
    applied: jax.Array,
    closing: jax.Array,
    zero: jax.Array,
    param: jax.Array | None,
    *,
    dtype: np.dtype,
) -> tuple[jax.Array, jax.Array]:
    """One leaf's next sum and its update.

    With half-precision parameters, a TPU applies the updates and clears in two passes, and needs a
    second buffer if it clears first. So given a `param`, the zero that clears seems to depend on an
    element of `param + update`, which XLA recognises as the sum that the caller computes.
    """
    update = jnp.where(applied, held, zero.astype(held.dtype)).astype(dtype)

    def once_applied() -> jax.Array:
        return jnp.where(zero > 0, (param + update)[(0,) * update.ndim], zero)

    late = (
        zero
        if param is None
        else jax.lax.platform_dependent(tpu=once_applied, default=lambda: zero)
    )
    # A CPU computes the last result first, and must read `held` before it clears it.
    return _cleared_if(closing, held, late), update
