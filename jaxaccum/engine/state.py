"""The state of a training run."""

from typing import NamedTuple

import jax
import optax

from jaxaccum.base.trees import PyTree, is_traced
from jaxaccum.core.state import AccumulationState


class Pending(NamedTuple):
    """A micro-batch between `backward` and `step`. With a mesh, it has a slice for each replica."""

    grads: optax.Updates
    loss: jax.Array | None
    weight: jax.Array


class EngineState(NamedTuple):
    """Everything that changes while an `Engine` trains, as one pytree of arrays.

    `report`, `reset` and `save_checkpoint` take it whole.

    Attributes:
        params: The parameters, frozen ones included.
        model_state: Batch statistics, random streams and the like.
        opt_state: The transform's state.
        key: The random key of the next micro-step.
        hook_states: One state per hook, in their order.
        pending: The gradients between `backward` and `step`, and otherwise `None`.

    Example:
        >>> state = jaxaccum.Engine(jnp.multiply, optax.sgd(0.1), jnp.vdot).init(2.0)
        >>> float(state.params), state.pending
        (2.0, None)
    """

    params: optax.Params
    model_state: PyTree
    opt_state: AccumulationState
    key: jax.Array
    hook_states: tuple[PyTree, ...]
    pending: Pending | None = None


def is_donated(state: EngineState) -> bool:
    counter = state.opt_state.micro_step
    return isinstance(counter, jax.Array) and not is_traced(counter) and counter.is_deleted()


def is_lost(state: EngineState) -> bool:
    """Whether `state` was donated to a step that failed, or is the result of one."""
    try:
        jax.block_until_ready(state)
    except RuntimeError:
        return True
    return is_donated(state)


def check_state(state: object, *, allow_donated: bool = False) -> None:
    if not isinstance(state, EngineState):
        raise TypeError(f"state must come from engine.init, got a {type(state).__name__}.")
    if is_donated(state) and not allow_donated:
        raise ValueError(
            "This state was donated to an earlier step, which reused its memory. Go on with the "
            "state that the step returned: state, logs = engine.train_step(state, batch)."
        )


def idle(state: EngineState) -> EngineState:
    """`state`, if a new backward pass would lose no gradients."""
    check_state(state)
    if state.pending is not None:
        raise ValueError("The state holds gradients from backward. Call step or zero_grad first.")
    return state
