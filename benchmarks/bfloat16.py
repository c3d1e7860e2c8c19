"""What bfloat16 parameters learn at a fine-tuning rate, with and without `in_bfloat16`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxaccum
from benchmarks.harness import table
from benchmarks.training import step_of
from jaxaccum.demo import model, text

UPDATES, STEPS, ROWS, HELD_OUT = 600, 2, 4, 128


def held_out_loss(optimizer: Any, dtype: Any) -> float:
    """The model computes in float32 in every run, so that only the storage differs."""
    loss_fn = lambda params, batch: model.loss_fn(optax.tree.cast(params, jnp.float32), batch)
    held_out, rows = np.split(text.paragraphs(64), [HELD_OUT])
    tx = jaxaccum.GradientAccumulation(optimizer, STEPS, buffer_dtype=dtype)
    step = jax.jit(jaxaccum.fuse(step_of(tx, loss_fn)), donate_argnums=(0, 1))
    params = optax.tree.cast(model.new_params(), dtype)
    state = tx.init(params)
    for batch in np.random.default_rng(0).choice(rows, (UPDATES * STEPS, ROWS)):
        params, state, _ = step(params, state, batch)
    return float(jax.jit(loss_fn)(params, held_out))


def main() -> None:
    adamw = optax.adamw(1e-4)
    losses = {
        "float32": held_out_loss(adamw, jnp.float32),
        "bfloat16": held_out_loss(adamw, jnp.bfloat16),
        "bfloat16, in_bfloat16": held_out_loss(jaxaccum.in_bfloat16(adamw), jnp.bfloat16),
    }
    rows = ([name, f"{x:.4f}", f"{x / losses['float32'] - 1:+.2%}"] for name, x in losses.items())
    table(["Storage", "Held-out loss", "Against float32"], rows)
