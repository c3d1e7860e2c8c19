"""`GradientAccumulation`, the optax transformation."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from jaxaccum.base import arguments, nnx_objects, trees
from jaxaccum.base.trees import PyTree
from jaxaccum.core import cell, microstep, settings
from jaxaccum.core.applying import Request, working_dtypes
from jaxaccum.core.buffer import clear_buffer
from jaxaccum.core.loss_scale import DynamicLossScale
from jaxaccum.core.state import AccumulationState
from jaxaccum.core.update import Update, check_state
from jaxaccum.parallel.layouts import AxisName, layout_of


def GradientAccumulation(
    optimizer: optax.GradientTransformation,
    steps: int | settings.StepsSchedule,
    *,
    clip_norm: float | None = None,
    nonfinite: str | None = None,
    loss_scale: DynamicLossScale | float | None = None,
    handlers: Sequence[settings.Handler] = (),
    buffer_dtype: DTypeLike | None = None,
    axis_name: AxisName | None = None,
    mesh: jax.sharding.Mesh | None = None,
    mesh_axis: str = "data",
    shard_optimizer: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Wraps `optimizer` so that `steps` micro-batches give the update of one large batch.

    `update` returns exact zeros until a window of `steps` calls closes. Then `optimizer` runs once,
    on the weighted mean of the gradients. Transformations chained outside the wrapper run on every
    call, so put clipping, weight decay and schedules inside.

    `update(grads, state, params)` takes these keywords, and passes on the others:

    - `weight`: how many tokens or examples the micro-batch's mean loss covers. The default is 1.
    - `value`: the micro-batch's unscaled loss, for `report` and for the optimizer.
    - `flush`: whether this micro-batch closes the window early.

    Args:
        optimizer: An optax transformation.
        steps: The number of micro-batches per update, or a function of the number of updates so
            far, which is read when a window opens.
        clip_norm: Clips the global norm of the mean gradient, after the handlers.
        nonfinite: What NaN or infinity in a gradient does: `"propagate"` (the default),
            `"skip_window"` (the default with a loss scale, and in the Engine) or
            `"skip_microbatch"`.
        loss_scale: A `DynamicLossScale`, or a number for a fixed scale. See `scale_loss`.
        handlers: Functions `grads -> grads` or optax transformations. They run in order on the
            unscaled mean gradient of each window that is applied.
        buffer_dtype: The dtype of the sums, by default at least float32. bfloat16 halves their
            memory. It rounds the sums stochastically, and the updates to 8 bits.
        axis_name: Inside `pmap` or `shard_map`, the axis to reduce over once per window.
        mesh: Under `jit`, keeps one sum per replica and reduces them once per window. Gradients,
            `weight` and `value` then come from `per_replica`.
        mesh_axis: The data-parallel axis of `mesh`.
        shard_optimizer: Splits the optimizer's state over that axis. The results are the same.

    Returns:
        An optax transformation whose state is an `AccumulationState`.

    Raises:
        ValueError: From `update`, if a gradient does not match its parameter, a weight that can be
            read is negative or not finite, or the state was made with other options.

    Example:
        >>> tx = jaxaccum.GradientAccumulation(optax.sgd(1.0), steps=2)
        >>> state = tx.init(jnp.zeros(()))
        >>> for grad, tokens in (4.0, 1), (0.0, 3):
        ...     updates, state = tx.update(jnp.array(grad), state, weight=tokens)
        ...     print(updates)
        0.0
        -1.0
    """
    layout_of(mesh, mesh_axis, axis_name)  # Raises if they do not go together.
    if shard_optimizer and mesh is None:
        raise ValueError(
            "shard_optimizer=True splits the optimizer's state over the replicas of a mesh, so it "
            "needs mesh=."
        )
    update = Update(
        steps=settings.checked_steps(steps),
        optimizer=settings.checked_optimizer(optimizer),
        clip_norm=settings.checked_clip_norm(clip_norm),
        loss_scale=settings.checked_loss_scale(loss_scale),
        nonfinite=settings.checked_nonfinite(nonfinite, loss_scale),
        handlers=settings.checked_handlers(handlers),
        buffer_dtype=settings.checked_buffer_dtype(buffer_dtype),
        axis_name=axis_name,
        mesh=mesh,
        mesh_axis=mesh_axis,
        shard_optimizer=shard_optimizer,
    )
    return optax.GradientTransformationExtraArgs(update.init, update)


def settings_of(tx: object, name: str = "tx") -> Update:
    """The settings of a transformation that `GradientAccumulation` returned."""
    update = getattr(tx, "update", None)
    if not isinstance(update, Update):
        raise TypeError(
            f"{name} must be the result of GradientAccumulation, got {arguments.describe(tx)}. "
            "Put a chain inside the wrapper, not around it."
        )
    return update


def flush(
    tx: optax.GradientTransformation,
    state: AccumulationState,
    params: optax.Params,
    **extra: object,
) -> tuple[PyTree, AccumulationState]:
    """Closes the open window without a new gradient, dividing by the weight that it has seen.

    Args:
        tx: The result of `GradientAccumulation`.
        state: Its state, which may be the `opt_state` of an `nnx.Optimizer`.
        params: The parameters.
        **extra: Keywords for the wrapped optimizer.

    Returns:
        The updates and the next state. For an empty window the updates are zeros.

    Example:
        >>> tx = jaxaccum.GradientAccumulation(optax.sgd(1.0), steps=4)
        >>> params = jnp.zeros(())
        >>> _, state = tx.update(jnp.array(3.0), tx.init(params))
        >>> updates, state = jaxaccum.flush(tx, state, params)
        >>> float(updates)
        -3.0
    """
    if nnx_objects.is_box(getattr(state, "micro_step", None)):
        plain_state, plain_params = nnx_objects.without_boxes((state, params))
        updates, new = flush(tx, plain_state, plain_params, **extra)
        return trees.with_leaves(params, jax.tree.leaves(updates)), trees.with_leaves(
            state, jax.tree.leaves(new)
        )
    update = settings_of(tx)
    check_state(update, state, params)
    state = microstep.without_outcome(state)
    if not update.keeps_buffer:  # Then no window is ever open.
        return jax.tree.map(_no_update, params), state
    is_open = state.micro_step > 0
    # This changes no value, but a CPU copies a buffer that goes straight into the loop.
    buffer = trees.map_inexact(lambda x: jnp.where(is_open, x, 0), state.buffer)
    dtypes = working_dtypes(buffer, buffer if params is None else params)
    request = Request(params, dtypes, extra, passes_value=None, knows_gradients=False)
    return cell.apply_and_clear(update, state._replace(buffer=buffer), is_open, request)


def _no_update(param: object) -> jax.Array | None:
    return clear_buffer(param) if trees.is_array(param) or trees.is_inexact(param) else None
