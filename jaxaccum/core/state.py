"""The transform's state, and how to find it inside a larger one."""

from typing import NamedTuple

import jax
import optax

from jaxaccum.base import arguments
from jaxaccum.base.trees import PyTree, Tree, nodes_of_type
from jaxaccum.core.buffer import clear_buffer


class WindowSums(NamedTuple):
    """What the open window has added up beside the gradients."""

    weight_sum: jax.Array
    value_sum: jax.Array
    value_weight: jax.Array  # The weight of the micro-batches that came with a value.
    dropped: jax.Array


class AccumulationState(NamedTuple):
    """The state of `GradientAccumulation`. Read its counters through `report`.

    Attributes:
        micro_step: The number of micro-batches in the open window.
        buffer: Their sum of `grads * weight / steps`, or `None` with `steps=1`.
        inner_state: The state of the wrapped optimizer.

    Example:
        >>> tx = jaxaccum.GradientAccumulation(optax.sgd(1.0), steps=4)
        >>> _, state = tx.update(2.0, tx.init(0.0))
        >>> int(state.micro_step), float(state.buffer)
        (1, 0.5)
    """

    # Users' checkpoints hold these names. None is `count`, `value` or `scale`, because
    # `optax.tree.get` has to find those in the inner state alone.
    micro_step: jax.Array
    buffer: PyTree
    inner_state: optax.OptState
    handler_states: tuple[optax.OptState, ...]
    window_steps: jax.Array
    sums: WindowSums
    loss_scale: jax.Array | None
    good_windows: jax.Array
    updated: jax.Array
    skipped: jax.Array
    updates: jax.Array
    skipped_windows: jax.Array
    consecutive_skips: jax.Array
    skipped_microbatches: jax.Array
    last_value: jax.Array
    last_weight: jax.Array
    last_grad_norm: jax.Array


def is_state(node: object) -> bool:
    return isinstance(node, AccumulationState)


def all_states(tree: PyTree) -> list[AccumulationState]:
    found = nodes_of_type(tree, AccumulationState)
    return found + [inner for state in found for inner in all_states(state.inner_state)]


def find_state(tree: PyTree) -> AccumulationState:
    """The one accumulation state in `tree`."""
    found = all_states(tree)
    if len(found) != 1:
        mend = "Pass the one you mean" if found else "Pass the state of GradientAccumulation"
        raise ValueError(
            f"Expected exactly one AccumulationState, found {len(found)} in "
            f"{arguments.describe(tree)}. {mend}."
        )
    return found[0]


def unboxed(field: PyTree) -> jax.Array:
    """A field's array. `nnx.Optimizer` keeps each one in a Variable."""
    return jax.tree.leaves(field)[0]


def reset(state: Tree) -> Tree:
    """Discards the open window. The optimizer's state, the loss scale and the totals stay.

    Args:
        state: An `AccumulationState`, or a pytree that holds exactly one.

    Returns:
        A new state of the same type. For NNX, assign `optimizer.opt_state = reset(...)`.

    Example:
        >>> tx = jaxaccum.GradientAccumulation(optax.sgd(1.0), steps=4)
        >>> _, state = tx.update(jnp.ones(2), tx.init(jnp.zeros(2)))
        >>> int(state.micro_step), int(jaxaccum.reset(state).micro_step)
        (1, 0)
    """
    old = find_state(state)
    micro_step, buffer, sums = clear_buffer((old.micro_step, old.buffer, old.sums))
    new = old._replace(micro_step=micro_step, buffer=buffer, sums=sums)
    return jax.tree.map(lambda node: new if is_state(node) else node, state, is_leaf=is_state)
