"""The models that several benchmarks share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxaccum
from benchmarks.harness import STEPS
from jaxaccum.demo import model, text

ADAMW = optax.adamw(1e-4)


def normal(*shape: int, seed: int = 0, dtype: Any = jnp.float32) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def mlp(layers: int = 12, width: int = 1024, dtype: Any = jnp.float32) -> list[jax.Array]:
    return [normal(width, width, seed=i, dtype=dtype) / width**0.5 for i in range(layers)]


def mlp_forward(params: list[jax.Array], x: jax.Array) -> jax.Array:
    for w in params:
        x = jnp.tanh(x @ w)
    return x


def squared_error(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.mean(jnp.square(outputs - targets))


def mlp_loss(params: list[jax.Array], x: jax.Array) -> jax.Array:
    return squared_error(mlp_forward(params, x), x)


def mlp_batches(rows: int, width: int = 1024, dtype: Any = jnp.float32) -> list[jax.Array]:
    return [normal(rows, width, seed=100 + i, dtype=dtype) for i in range(STEPS)]


def demo() -> tuple[Any, Any, list[np.ndarray]]:
    """The demo's loss function, its parameters and one window of its micro-batches."""
    return model.loss_fn, model.new_params(), np.split(text.paragraphs(64)[: 4 * STEPS], STEPS)


def ours(optimizer: Any = ADAMW, steps: int = STEPS, **options: Any) -> Any:
    return jaxaccum.GradientAccumulation(optimizer, steps, clip_norm=1.0, **options)


def multisteps(optimizer: Any = ADAMW, steps: int = STEPS) -> Any:
    return optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), optimizer), steps)


def eight_bytes() -> Any:
    """The transform for bfloat16 parameters, with the loss scale that a T4 needs."""
    scale = jaxaccum.DynamicLossScale()
    return ours(jaxaccum.in_bfloat16(ADAMW), buffer_dtype=jnp.bfloat16, loss_scale=scale)
