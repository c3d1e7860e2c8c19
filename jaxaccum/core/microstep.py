"""Adding one micro-batch to one replica's open window. Replicas exchange nothing here.

A gradient that exists whole goes through `add_gradient`. A backward pass that adds straight into
the buffer asks for its `gradient_factor` first, and calls `count_microbatch` afterwards.
"""

import chex
import jax
import jax.numpy as jnp

from jaxaccum.base import arguments, compat, trees
from jaxaccum.base.totals import Mean, Weight, as_weight, keeping_weight
from jaxaccum.base.trees import PyTree
from jaxaccum.core import rounding
from jaxaccum.core.buffer import accumulate_buffer, global_norm
from jaxaccum.core.settings import Settings
from jaxaccum.core.state import AccumulationState, WindowSums

SKIP_SCOPE = "jaxaccum.skip_microbatch"  # By which `fuse` can tell who reads a gradient.


def add_gradient(
    settings: Settings,
    state: AccumulationState,
    grads: PyTree,
    weight: Weight,
    value: chex.Numeric | None,
) -> AccumulationState:
    _check_unreduced(settings, grads)
    weight = as_weight(weight, state.sums.weight_sum.dtype)
    dropped = None
    if settings.nonfinite == "skip_microbatch":
        with jax.named_scope(SKIP_SCOPE):
            dropped = (weight != 0) & ~(global_norm(grads).is_finite & jnp.isfinite(weight))
        weight = jnp.where(dropped, 0, weight)
    factor, seed = gradient_factor(settings, state, weight), rounding_seed(settings, state)
    buffer = accumulate_buffer(state.buffer, grads, factor, seed=seed)
    state = count_microbatch(settings, state._replace(buffer=buffer), weight, value)
    return state if dropped is None else _count_drop(settings, state, dropped)


def gradient_factor(settings: Settings, state: AccumulationState, weight: Weight) -> jax.Array:
    """What the next micro-batch's gradient is multiplied by on its way into the buffer."""
    dtype = state.sums.weight_sum.dtype
    return as_weight(weight, dtype) / _window_steps(settings, state).astype(dtype)


def rounding_seed(settings: Settings, state: AccumulationState) -> jax.Array | None:
    """For a bfloat16 buffer. It comes from the counters, so a resumed run rounds the same way."""
    if not any(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(state.buffer)):
        return None
    counters = state.updates, state.skipped_windows, state.micro_step
    return rounding.mixed(0, *counters, settings.layout.index())


def count_microbatch(
    settings: Settings, state: AccumulationState, weight: Weight, value: chex.Numeric | None
) -> AccumulationState:
    """Moves the counter and the sums for a micro-batch whose gradient is in the buffer."""
    sums = state.sums
    dtype = sums.weight_sum.dtype
    weight = as_weight(weight, dtype)
    values = Mean(sums.value_sum, sums.value_weight)
    if value is not None:
        arguments.real_scalar("value", value, " Pass the micro-batch's mean loss.")
        values = jax.tree.map(jnp.add, values, keeping_weight(jnp.asarray(value, dtype), weight))
    return state._replace(
        micro_step=state.micro_step + 1,
        window_steps=_window_steps(settings, state),
        sums=WindowSums(sums.weight_sum + weight, values.total, values.count, sums.dropped),
        updated=jnp.zeros_like(state.updated),
        skipped=jnp.zeros_like(state.skipped),
    )


def _window_steps(settings: Settings, state: AccumulationState) -> jax.Array:
    """The length of the window that the next micro-batch joins. It is fixed when that opens."""
    opening = state.micro_step == 0
    return jnp.where(opening, settings.window_length(state.updates), state.window_steps)


def _count_drop(
    settings: Settings, state: AccumulationState, dropped: jax.Array
) -> AccumulationState:
    count = dropped.astype(jnp.int32)
    state = state._replace(sums=state.sums._replace(dropped=state.sums.dropped + count))
    if not settings.layout.is_single:
        # Replicas must report alike, so they learn of each other's drops when the window closes.
        return state
    return state._replace(skipped=dropped, skipped_microbatches=state.skipped_microbatches + count)


def _check_unreduced(settings: Settings, grads: PyTree) -> None:
    axes, name = settings.layout.checked_axes(), settings.axis_name
    for path, grad in trees.named_leaves(grads, "grads").items() if axes else ():
        if trees.is_inexact(grad) and not axes <= compat.varying_axes(grad):
            raise ValueError(
                f"{path} is already summed over {name!r}: shard_map(check_vma=True) reduces "
                "the gradient of replicated parameters on every micro-batch. Pass check_vma=False, "
                f"or differentiate jax.lax.pcast(params, {name!r}, to='varying')."
            )
