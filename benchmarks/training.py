"""The training step, our transform, its peer and the floor, for all that is timed or compiled."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxaccum
from benchmarks.decoders import count_tokens

STEPS = 8
ADAMW = optax.adamw(1e-4)
# What no accumulation can do without: the gradient and one add. It never updates.
FLOOR = optax.GradientTransformation(
    init=lambda params: optax.tree.zeros_like(params, jnp.float32),
    update=lambda grads, total, params: (None, optax.tree.add(total, grads)),
)

Loss = Callable[[Any, Any], jax.Array]  # Of the parameters and a batch.
# Takes the parameters, a state and a batch. It returns the loss after the first two, or the
# compiler would drop a part of the forward pass.
Step = Callable[[Any, Any, Any], tuple[Any, Any, Any]]


def clipped(optimizer: Any = ADAMW) -> Any:
    return optax.chain(optax.clip_by_global_norm(1.0), optimizer)


def multisteps(optimizer: Any = ADAMW, steps: int = STEPS) -> Any:
    return optax.MultiSteps(clipped(optimizer), steps)


def ours(optimizer: Any = ADAMW, steps: int = STEPS, **options: Any) -> Any:
    return jaxaccum.GradientAccumulation(optimizer, steps, **{"clip_norm": 1.0, **options})


def eight_bytes() -> Any:
    """The transform for bfloat16 parameters, with the loss scale that a T4 needs."""
    scale = jaxaccum.DynamicLossScale()
    return ours(jaxaccum.in_bfloat16(ADAMW), buffer_dtype=jnp.bfloat16, loss_scale=scale)


def step_of(
    tx: Any,
    loss_fn: Loss,
    differentiate: Callable[[Loss], Any] = jax.value_and_grad,
    weight_fn: Callable[[Any], Any] | None = None,
) -> Step:
    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any, Any]:
        def scaled(params: Any, batch: Any) -> jax.Array:
            return jaxaccum.scale_loss(loss_fn(params, batch), state)

        is_ours = isinstance(state, jaxaccum.AccumulationState)
        loss, grads = differentiate(scaled if is_ours else loss_fn)(params, batch)
        weight = {"weight": weight_fn(batch)} if weight_fn else {}
        updates, state = tx.update(grads, state, params, **weight)
        return params if tx is FLOOR else optax.apply_updates(params, updates), state, loss

    return step


def update_alone(tx: Any) -> Step:
    """A step whose batch is its gradient."""
    return step_of(tx, jnp.sum, lambda _: lambda params, grads: (None, grads))


def on_each_replica(mesh: jax.sharding.Mesh) -> Callable[[Loss], Any]:
    """The way to differentiate for a transform with `mesh=`."""
    return lambda loss_fn: jaxaccum.per_replica(jax.value_and_grad(loss_fn), mesh)


def our_split(loss_fn: Loss) -> Any:
    """This and the next differentiate a whole batch of the decoders, one row at a time."""
    return jaxaccum.value_and_grad(loss_fn, microbatch_size=1, weight_fn=count_tokens)


def optax_split(loss_fn: Loss) -> Any:
    return optax.microbatch(jax.value_and_grad(loss_fn), argnums=1, microbatch_size=1)
