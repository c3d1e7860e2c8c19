"""The cell: add, count, and if due apply and clear.

The state starts with a buffer of zeros and a counter. Each micro-batch adds its
`gradient * weight / steps` to the buffer, and moves the counter. When that reaches `steps`, the
optimizer runs on the mean, and both start again from zero.

This page is written for one device. `replicas.py` repeats its two halves on each of several,
`microstep.py` has the details of the first, and `closing.py` those of the second.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from jaxaccum.base import arguments, compat, trees
from jaxaccum.base.totals import Weight, as_weight, weighted
from jaxaccum.core import closing, replicas, rounding
from jaxaccum.core.buffer import accumulate_buffer, global_norm
from jaxaccum.core.closing import Condition, Request
from jaxaccum.core.settings import Settings
from jaxaccum.core.state import AccumulationState

SKIP_SCOPE = "jaxaccum.skip_microbatch"  # By which `fuse` can tell who reads a gradient.


class MicroBatch(NamedTuple):
    """The mean gradient and the mean loss of so many tokens or rows."""

    grads: optax.Updates
    value: chex.Numeric | None
    weight: Weight
    # A `Mean` may have a total and no count. The total then stands in for the mean.
    may_be_total: bool = False
    is_dropped: jax.Array | None = None

    @property
    def multiplier(self) -> Weight:
        """What turns the means into totals."""
        if not self.may_be_total:
            return self.weight
        stands_in = self.weight == 0
        if self.is_dropped is not None:
            stands_in &= ~self.is_dropped
        return jnp.where(stands_in, 1, self.weight)


def update(
    settings: Settings,
    state: AccumulationState,
    batch: MicroBatch,
    flush: chex.Numeric,
    request: Request,
) -> tuple[optax.Updates, AccumulationState]:
    """One micro-step. Its updates are zeros, unless it closes the window."""
    state = add_and_count(settings, state, batch)
    due = is_due(settings, state, flush)
    return apply_and_clear(settings, state, due, request)


@replicas.each_with_its_own_batch
def add_and_count(
    settings: Settings, state: AccumulationState, batch: MicroBatch
) -> AccumulationState:
    batch = screened(settings, state, batch)
    factor = gradient_factor(settings, state, batch.multiplier)
    seed = rounding_seed(settings, state)
    buffer = accumulate_buffer(state.buffer, batch.grads, factor, seed=seed)
    return count(settings, state._replace(buffer=buffer), batch)


def gradient_factor(
    settings: Settings, state: AccumulationState, weight: chex.Numeric
) -> jax.Array:
    """`weight / steps`, which multiplies a gradient on its way into the buffer."""
    dtype = state.sums.weight_sum.dtype
    return jnp.asarray(weight, dtype) / _steps(settings, state).astype(dtype)


def count(settings: Settings, state: AccumulationState, batch: MicroBatch) -> AccumulationState:
    """Counts a micro-batch whose gradient is in the buffer."""
    state = state._replace(micro_step=state.micro_step + 1, window_steps=_steps(settings, state))
    return with_figures_of(batch, settings, state)


def is_due(settings: Settings, state: AccumulationState, flush: chex.Numeric) -> Condition:
    """Whether the window closes with the micro-batch that it has just taken."""
    if flush is True or not settings.keeps_buffer:
        return True  # Known now, so the compiled step needs no loop for it.
    return (state.micro_step >= state.window_steps) | jnp.asarray(flush, bool)


@replicas.all_together
def apply_and_clear(
    settings: Settings, state: AccumulationState, due: Condition, request: Request
) -> tuple[optax.Updates, AccumulationState]:
    """If `due`, the optimizer's updates and an empty window. If not, zeros and the same window."""
    closed = closing.optimize_if(due, settings, state, request)
    updates, buffer = closing.hand_out(due, settings, closed, state.buffer, request)
    return updates, restart_if(due, settings, closed.state._replace(buffer=buffer))


def restart_if(due: Condition, settings: Settings, state: AccumulationState) -> AccumulationState:
    """Sets the counter and the sums back, once the buffer is cleared."""
    micro_step, sums = closing.cleared_if(due, (state.micro_step, state.sums))
    buffer = state.buffer if settings.keeps_buffer else None
    return state._replace(micro_step=micro_step, sums=sums, buffer=buffer)


def _steps(settings: Settings, state: AccumulationState) -> jax.Array:
    """The length of the window that the next micro-batch joins. It is fixed when that opens."""
    opening = state.micro_step == 0
    return jnp.where(opening, settings.window_length(state.updates), state.window_steps)


def screened(settings: Settings, state: AccumulationState, batch: MicroBatch) -> MicroBatch:
    """The batch with a checked weight, which is 0 if `"skip_microbatch"` drops it."""
    _check_unreduced(settings, batch.grads)
    batch = batch._replace(weight=as_weight(batch.weight, state.sums.weight_sum.dtype))
    if settings.nonfinite != "skip_microbatch":
        return batch
    with jax.named_scope(SKIP_SCOPE):
        is_finite = global_norm(batch.grads).is_finite & jnp.isfinite(batch.weight)
    is_dropped = ~is_finite & (batch.multiplier != 0)
    return batch._replace(weight=jnp.where(is_dropped, 0, batch.weight), is_dropped=is_dropped)


def rounding_seed(settings: Settings, state: AccumulationState) -> jax.Array | None:
    """For a bfloat16 buffer. It comes from the counters, so a resumed run rounds the same way."""
    if not any(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(state.buffer)):
        return None
    counters = state.updates, state.skipped_windows, state.micro_step
    return rounding.mixed(0, *counters, settings.layout.index())


def with_figures_of(
    batch: MicroBatch, settings: Settings, state: AccumulationState
) -> AccumulationState:
    """Adds the batch's weight and loss to the window's, and starts the report of this call."""
    dtype = state.sums.weight_sum.dtype
    weight = jnp.asarray(batch.weight, dtype)
    sums = state.sums._replace(weight_sum=state.sums.weight_sum + weight)
    if batch.value is not None:
        arguments.real_scalar("value", batch.value, " Pass the micro-batch's mean loss.")
        total = weighted(jnp.asarray(batch.value, dtype), batch.multiplier)
        sums = sums._replace(
            value_sum=sums.value_sum + total, value_weight=sums.value_weight + weight
        )
    state = without_outcome(state._replace(sums=sums))
    return state if batch.is_dropped is None else _count_drop(settings, state, batch.is_dropped)


def without_outcome(state: AccumulationState) -> AccumulationState:
    """Forgets whether the last call updated or skipped."""
    return state._replace(
        updated=jnp.zeros_like(state.updated), skipped=jnp.zeros_like(state.skipped)
    )


def _count_drop(
    settings: Settings, state: AccumulationState, dropped: jax.Array
) -> AccumulationState:
    count = dropped.astype(jnp.int32)
    state = state._replace(sums=state.sums._replace(dropped=state.sums.dropped + count))
    if not settings.layout.is_single:
        # Replicas must report alike, so they learn of each other's drops when the window closes.
        return state
    return state._replace(skipped=dropped, skipped_microbatches=state.skipped_microbatches + count)


def _check_unreduced(settings: Settings, grads: optax.Updates) -> None:
    axes, name = settings.layout.checked_axes(), settings.axis_name
    for path, grad in trees.named_leaves(grads, "grads").items() if axes else ():
        if trees.is_inexact(grad) and not axes <= compat.varying_axes(grad):
            raise ValueError(
                f"{path} is already summed over {name!r}: shard_map(check_vma=True) reduces "
                "the gradient of replicated parameters on every micro-batch. Pass check_vma=False, "
                f"or differentiate jax.lax.pcast(params, {name!r}, to='varying')."
            )
