"""What the transform did, for logs and for control flow."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxaccum.base.trees import PyTree
from jaxaccum.core.state import find_state, unboxed


class Report(NamedTuple):
    """The transform's counters and the figures of its last closed window, as scalar arrays.

    Attributes:
        updated: Whether the latest call ran the optimizer.
        skipped: Whether the latest call dropped its micro-batch or its window as non-finite.
        micro_step: The number of micro-batches in the open window.
        updates: The number of optimizer updates so far.
        skipped_windows: The number of windows dropped as non-finite.
        consecutive_skips: The number of those since the last update. If it grows while
            `loss_scale` stands at `min_scale`, the run is stuck and the scale is not the cause.
        skipped_microbatches: The number of micro-batches dropped by `"skip_microbatch"`.
        loss_scale: The scale in force, or 1 without one.
        value: The last closed window's weighted mean of `value=`, or NaN if it had none.
        weight: That window's total weight.
        grad_norm: The norm of its mean gradient: unscaled, before handlers and clipping.

    Example:
        >>> state = jaxaccum.GradientAccumulation(optax.sgd(1.0), steps=2).init(0.0)
        >>> jaxaccum.report(state)._asdict()["updates"].item()
        0
    """

    updated: jax.Array
    skipped: jax.Array
    micro_step: jax.Array
    updates: jax.Array
    skipped_windows: jax.Array
    consecutive_skips: jax.Array
    skipped_microbatches: jax.Array
    loss_scale: jax.Array
    value: jax.Array
    weight: jax.Array
    grad_norm: jax.Array


def report(state: PyTree) -> Report:
    """Reads the counters of the accumulation, in or out of `jit`.

    Args:
        state: An `AccumulationState`, or anything that holds exactly one: the state of a chain,
            a `TrainState`, an `nnx.Optimizer`.

    Returns:
        A `Report`. Its arrays are copies, so it outlives a state that is donated.

    Raises:
        ValueError: If `state` holds no accumulation state, or several.

    Example:
        >>> tx = jaxaccum.GradientAccumulation(optax.sgd(1.0), steps=2)
        >>> state = tx.init(jnp.zeros(()))
        >>> for loss in 1.0, 3.0:
        ...     _, state = tx.update(jnp.ones(()), state, value=loss)
        >>> bool(jaxaccum.report(state).updated), float(jaxaccum.report(state).value)
        (True, 2.0)
    """
    found = find_state(state)
    scale = found.loss_scale
    if scale is None:
        scale = jnp.ones_like(unboxed(found.updates), jnp.float32)
    fields = Report(
        updated=found.updated,
        skipped=found.skipped,
        micro_step=found.micro_step,
        updates=found.updates,
        skipped_windows=found.skipped_windows,
        consecutive_skips=found.consecutive_skips,
        skipped_microbatches=found.skipped_microbatches,
        loss_scale=scale,
        value=found.last_value,
        weight=found.last_weight,
        grad_norm=found.last_grad_norm,
    )
    return _copied(Report(*map(unboxed, fields)))


@jax.jit
def _copied(fields: Report) -> Report:
    return jax.tree.map(jnp.copy, fields)
