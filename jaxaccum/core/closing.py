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
from jaxaccum.base.totals import Mean, mean_or
from jaxaccum.base.trees import PyTree, Tree
from jaxaccum.core import mark
from jaxaccum.core.buffer import check_gradients, global_norm, times
from jaxaccum.core.loss_scale import next_scale
from jaxaccum.core.settings import Settings
from jaxaccum.core.state import AccumulationState, WindowSums
from jaxaccum.parallel import mesh
from jaxaccum.parallel.layouts import Mapped


class Request(NamedTuple):
    """What the optimizer gets beside the mean gradient."""

    params: optax.Params
    dtypes: PyTree  # For each leaf of the buffer, the dtype that a bare optimizer would work in.
    keywords: dict[str, object]
    passes_value: bool | None  # With None, it gets the window's loss if the window has one.
    knows_gradients: bool = True  # If not, they may have been wider than `dtypes`.


def working_dtypes(buffer: PyTree, *like: PyTree) -> PyTree:
    """For each leaf that has a gradient, the widest dtype that it has in those trees."""
    return trees.map_with_none(
        lambda x, *like: jnp.result_type(*like) if trees.is_inexact(x) else None, buffer, *like
    )


class Verdict(NamedTuple):
    """What all replicas together have found of a window."""

    sums: WindowSums
    to_mean: jax.Array  # Turns the buffer into the unscaled mean gradient.
    value: jax.Array
    norm: jax.Array
    applies: jax.Array


def judge(settings: Settings, state: AccumulationState, dtypes: PyTree) -> tuple[PyTree, Verdict]:
    """Adds up the replicas' buffers and sums, and decides whether the optimizer runs."""
    buffer, sums = state.buffer, state.sums
    if not settings.layout.is_single:
        # Counts travel as floats, or they would need an all-reduce of their own.
        own = buffer, sums
        floats = settings.closing_layout.total(
            jax.tree.map(lambda x: x.astype(trees.widened(x)), own)
        )
        buffer, sums = jax.tree.map(lambda x, like: x.astype(like.dtype), floats, own)
        sums = settings.closing_layout.read_total(sums)
    dtype = sums.weight_sum.dtype
    has_weight = sums.weight_sum != 0
    to_mean = state.window_steps.astype(dtype) / jnp.where(has_weight, sums.weight_sum, 1)
    if state.loss_scale is not None:
        to_mean /= state.loss_scale.astype(dtype)
    mean = _times(settings.closing_layout.read_total(buffer), to_mean)
    norm, is_finite = global_norm(mean)
    if state.loss_scale is not None and settings.clip_norm is None:
        is_finite &= _fits_float16(mean, dtypes)
    # A norm is never negative, but testing it makes XLA measure the buffer before overwriting it.
    acceptable = ~(norm < 0) if settings.propagates else is_finite
    value = mean_or(Mean(sums.value_sum, sums.value_weight), jnp.nan)
    return buffer, Verdict(sums, to_mean, value, norm.astype(dtype), has_weight & acceptable)


def _fits_float16(mean: PyTree, dtypes: PyTree) -> jax.Array:
    """A gradient that float16 held under a scale below 1 may be too large without the scale."""
    leaves = zip(trees.pick(mean, trees.is_inexact)[0], jax.tree.leaves(dtypes))
    peaks = [jnp.abs(x).max(initial=0) for x, dtype in leaves if dtype == jnp.float16]
    # The 0 keeps the array from being empty, which crashes JAX 0.11's compiler under shard_map.
    return jnp.all(jnp.array([0, *peaks]) <= jnp.finfo(jnp.float16).max)


def optimize(
    settings: Settings, state: AccumulationState, verdict: Verdict, request: Request
) -> tuple[PyTree, AccumulationState]:
    """Runs the handlers, the clipping and the optimizer on the mean of the state's buffer."""
    params, keywords = settings.closing_layout.in_parts(request.params), request.keywords
    if request.passes_value:
        keywords = {"value": verdict.value, **keywords}

    def kept(new: PyTree, old: PyTree, name: str) -> PyTree:
        # optax starts the moments of an integer constant as integers, and they stay zero.
        has_constants = not all(map(trees.is_inexact, jax.tree.leaves(state.buffer)))
        return trees.cast_like(new, old, None if has_constants else name)

    total = settings.closing_layout.read_total(state.buffer)
    grads, handler_states = _times(total, verdict.to_mean), []
    for index, (handler, old) in enumerate(zip(settings.handlers, state.handler_states)):
        handled, new = handler.update(grads, old, params, **keywords)
        try:
            check_gradients(handled, grads)
        except ValueError as error:
            raise ValueError(f"handlers[{index}] must return gradients. {error}") from None
        grads = trees.map_inexact(lambda _, x: x, grads, handled)
        handler_states.append(kept(new, old, f"the state of handlers[{index}]"))

    if settings.clip_norm is not None:
        norm = global_norm(grads).norm if settings.handlers else verdict.norm
        grads = _times(grads, jnp.where(norm < settings.clip_norm, 1, settings.clip_norm / norm))

    updates, inner_state = _call_optimizer(
        settings, grads, state, request._replace(params=params, keywords=keywords)
    )
    inner_state = kept(inner_state, state.inner_state, "the optimizer's state")
    return updates, state._replace(handler_states=tuple(handler_states), inner_state=inner_state)


def _call_optimizer(
    settings: Settings, mean: PyTree, state: AccumulationState, request: Request
) -> tuple[PyTree, optax.OptState]:
    """Gives the optimizer the mean in the type that it would see bare, or in a wider one."""

    def as_given(x: jax.Array, dtype: np.dtype) -> jax.Array:
        # The small gradients that a loss scale has kept would underflow in float16 without it.
        was_scaled = dtype == jnp.float16 and state.loss_scale is not None
        return x if was_scaled or not request.knows_gradients else x.astype(dtype)

    def call(grads: optax.Updates) -> tuple[PyTree, optax.OptState]:
        return settings.optimizer.update(
            grads, state.inner_state, request.params, **request.keywords
        )

    grads = trees.map_inexact(as_given, mean, request.dtypes)
    try:
        return call(grads)
    except TypeError:
        like = request.dtypes if request.params is None else request.params
        narrow = trees.map_inexact(lambda x, like: x.astype(jnp.result_type(like)), mean, like)
        if all(x.dtype == y.dtype for x, y in zip(*map(jax.tree.leaves, (grads, narrow)))):
            raise
    # One that branches on its state, as `optax.apply_if_finite` does, takes only that state's type.
    result = call(narrow)
    pairs = zip(*map(jax.tree.leaves, (grads, narrow)))
    if any(x.dtype != y.dtype == jnp.float16 for x, y in pairs) and (
        request.knows_gradients or state.loss_scale is not None
    ):
        raise ValueError(
            "The optimizer cannot take a gradient that is wider than its float16 parameters, in "
            "which the mean's small values would become 0. Use float32 parameters. In the place of "
            "optax.apply_if_finite, use nonfinite='skip_window'."
        )
    return result


def record(settings: Settings, state: AccumulationState, verdict: Verdict) -> AccumulationState:
    """Moves the report and the loss scale. A window of pure padding counts as no skip."""
    applies, weight, dropped = verdict.applies, verdict.sums.weight_sum, verdict.sums.dropped
    skips = ~applies & ((weight != 0) | (dropped > 0))
    state = state._replace(
        updated=applies,
        skipped=state.skipped | skips,
        updates=state.updates + applies,
        skipped_windows=state.skipped_windows + skips,
        consecutive_skips=jnp.where(applies, 0, state.consecutive_skips + skips),
        last_value=verdict.value,
        last_weight=weight,
        last_grad_norm=verdict.norm,
    )
    if not settings.layout.is_single:
        state = state._replace(
            skipped=state.skipped | (dropped > 0),
            skipped_microbatches=state.skipped_microbatches + dropped,
        )
    if settings.loss_scale is None or state.loss_scale is None:
        return state
    scale, good_windows = next_scale(
        settings.loss_scale, state.loss_scale, state.good_windows, skips | (dropped > 0)
    )
    moves = applies | skips
    return state._replace(
        loss_scale=jnp.where(moves, scale, state.loss_scale),
        good_windows=jnp.where(moves, good_windows, state.good_windows),
    )


def _times(tree: Tree, factor: jax.Array) -> Tree:
    return trees.map_inexact(lambda x: times(x, factor), tree)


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
