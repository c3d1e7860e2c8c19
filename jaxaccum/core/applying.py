"""What becomes of a window that closes: reduce, divide, unscale, check, handle, clip, optimize."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxaccum.base import trees
from jaxaccum.base.totals import Mean, mean_or
from jaxaccum.base.trees import PyTree, Tree
from jaxaccum.core.buffer import check_gradients, global_norm, times
from jaxaccum.core.loss_scale import next_scale
from jaxaccum.core.settings import Settings
from jaxaccum.core.state import AccumulationState, WindowSums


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
