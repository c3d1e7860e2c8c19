"""What goes with adding one micro-batch: its weight, its loss, and the policy for NaN."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from jaxaccum.base import arguments, compat, trees
from jaxaccum.base.totals import Weight, as_weight, weighted
from jaxaccum.core import rounding
from jaxaccum.core.buffer import global_norm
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
