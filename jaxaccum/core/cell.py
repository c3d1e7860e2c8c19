"""The cell: add, count, and if due apply and clear.

The state starts with a buffer of zeros and a counter. Each micro-batch adds its
`gradient * weight / steps` to the buffer, and moves the counter. When that reaches `steps`, the
optimizer runs on the mean, and both start again from zero.

This page is written for one device. `replicas.py` repeats its two halves on each of several,
`microstep.py` has the details of the first, and `closing.py` those of the second.
"""

import chex
import jax
import jax.numpy as jnp
import optax

from jaxaccum.core import closing, microstep, replicas
from jaxaccum.core.applying import Request
from jaxaccum.core.buffer import accumulate_buffer
from jaxaccum.core.closing import Condition
from jaxaccum.core.microstep import MicroBatch
from jaxaccum.core.settings import Settings
from jaxaccum.core.state import AccumulationState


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
    batch = microstep.screened(settings, state, batch)
    factor = gradient_factor(settings, state, batch.multiplier)
    seed = microstep.rounding_seed(settings, state)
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
    return microstep.with_figures_of(batch, settings, state)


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
