"""Closing a window without copying anything.

All the work is inside one `run_if`, so a micro-step that does not close makes a GPU's host wait
only once. The updates leave that loop in the buffer's place, and are then handed out of it.
"""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxaccum.base import compat, control, trees
from jaxaccum.base.trees import PyTree, Tree
from jaxaccum.core import mark
from jaxaccum.core.applying import Request, Verdict, judge, optimize, record
from jaxaccum.core.settings import Settings
from jaxaccum.core.state import AccumulationState
from jaxaccum.parallel import mesh
from jaxaccum.parallel.layouts import Mapped

Condition = bool | jax.Array


class Closed(NamedTuple):
    # This comes first because a CPU schedules the readers of a loop's results in their order. If it
    # cleared the buffer before it had read the updates there, it would need a second buffer.
    applied: jax.Array
    state: AccumulationState  # If `applied`, its buffer holds the updates.


def optimize_if(
    due: Condition, settings: Settings, state: AccumulationState, request: Request
) -> Closed:
    """If the window is due, judges it, and runs the optimizer unless it is skipped."""
    # Under check_vma, the updates cannot take the place of a buffer that differs between replicas.
    layout = settings.closing_layout
    checked_axes = layout.checked_axes()

    def shared_zeros(x: jax.Array) -> jax.Array:
        return compat.vary(jnp.zeros(x.shape, x.dtype), compat.varying_axes(x) - checked_axes)

    def close(carry: Closed) -> Closed:
        own = state.buffer if checked_axes else carry.state.buffer
        buffer, verdict = judge(settings, carry.state._replace(buffer=own), request.dtypes)
        closed = _with_updates(settings, carry.state._replace(buffer=buffer), verdict, request)
        return Closed(verdict.applies, record(settings, closed, verdict))

    room = jax.tree.map(shared_zeros, state.buffer) if checked_axes else state.buffer
    start = Closed(jnp.zeros_like(state.updated), state._replace(buffer=room))
    return control.run_if(due, close, start)


def _with_updates(
    settings: Settings, state: AccumulationState, verdict: Verdict, request: Request
) -> AccumulationState:
    """If the verdict allows, runs the optimizer and leaves its updates in the buffer's place."""

    def apply(passes_value: bool, state: AccumulationState) -> AccumulationState:
        asked = request._replace(passes_value=passes_value)
        updates, state = optimize(settings, state, verdict, asked)
        updates = trees.map_with_none(
            lambda old, new: new.astype(old.dtype) if trees.is_inexact(old) else None,
            state.buffer,
            updates,
        )
        updates = settings.closing_layout.for_each(updates)
        buffer = trees.map_inexact(lambda _, new: new, state.buffer, updates)
        return state._replace(buffer=buffer)

    if request.passes_value is not None:
        return control.run_if(
            verdict.applies, functools.partial(apply, request.passes_value), state
        )
    has_value = verdict.sums.value_weight != 0
    try:
        state = control.run_if(verdict.applies & ~has_value, functools.partial(apply, False), state)
    except TypeError:  # It needs a value. Any other cause raises again below.
        has_value = jnp.ones_like(has_value)
    return control.run_if(verdict.applies & has_value, functools.partial(apply, True), state)


def cleared_if(due: Condition, tree: Tree, zero: chex.Numeric = 0) -> Tree:
    return jax.tree.map(lambda x: jnp.where(due, jnp.asarray(zero, x.dtype), x), tree)


def hand_out(
    due: Condition, settings: Settings, closed: Closed, buffer: PyTree, request: Request
) -> tuple[optax.Updates, PyTree]:
    """The updates, and the next buffer. `buffer` is the one from before `optimize_if`."""
    layout = settings.layout

    def on_one_replica(shared: tuple[Condition, jax.Array, Request], held: PyTree) -> Mapped:
        updates, cleared = _handed_out(layout.unstacked(held), *shared)
        return Mapped(updates, layout.stacked(cleared))

    if settings.shard_optimizer:  # Then the closing has not been on each replica.
        return layout.map(on_one_replica, (due, closed.applied, request), closed.state.buffer)
    updates, cleared = _handed_out(closed.state.buffer, due, closed.applied, request)
    if layout.checked_axes():  # Then the updates have had a place of their own.
        cleared = cleared_if(due, buffer, control.hidden_zero())
    return updates, cleared


def _handed_out(
    held: PyTree, due: Condition, applied: jax.Array, request: Request
) -> tuple[optax.Updates, PyTree]:
    zero = control.hidden_zero()
    params = held if request.params is None else request.params
    pairs = []
    for x, dtype, param in trees.side_by_side(held, request.dtypes, params):
        if dtype is None:  # An integer's place holds zeros throughout.
            pairs.append((x, x))
            continue
        is_one_array = mesh.is_on_one_device(x) and not compat.varying_axes(x)
        waits = request.params is not None and dtype.itemsize == 2 and x.size and is_one_array
        param = param if waits else None
        pairs.append(_hand_out_leaf(x, applied, due, zero, param, dtype=dtype))
    cleared, updates = (
        trees.with_leaves(held, (x[i] for x in pairs), keep_none=True) for i in (0, 1)
    )
    return updates, cleared


@functools.partial(mark.HANDOUT.on, static_argnames="dtype")
def _hand_out_leaf(
    held: jax.Array,
    applied: jax.Array,
    due: jax.Array,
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
    if param is not None:
        zero = jax.lax.platform_dependent(
            zero,
            tpu=lambda zero: jnp.where(zero > 0, (param + update)[(0,) * update.ndim], zero),
            default=lambda zero: zero,
        )
    # A CPU computes the last result first, and must read `held` before it clears it.
    return cleared_if(due, held, zero), update
