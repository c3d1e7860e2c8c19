"""The transform against `optax.MultiSteps` and the floor."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxaccum
from benchmarks import workloads
from benchmarks.harness import STEPS, floor, race, step_of, table, training
from benchmarks.workloads import ADAMW, mlp, mlp_batches, multisteps, ours

given = lambda params, grads: grads


def compare(
    name: str,
    grad_fn: Any,
    params: Any,
    batches: list[Any],
    optimizer: Any = ADAMW,
    rounds: int = 9,
) -> list[Any]:
    steps = len(batches)
    runners = {
        "ours": training(ours(optimizer, steps), grad_fn, params, batches),
        "multisteps": training(multisteps(optimizer, steps), grad_fn, params, batches),
        "floor": floor(grad_fn, params, batches),
    }
    ms = race(runners, rounds)
    return [name, ms["ours"] / steps, ms["multisteps"] / ms["ours"], ms["ours"] / ms["floor"]]


def speed() -> Iterator[list[Any]]:
    grad, half = jax.grad(workloads.mlp_loss), jnp.bfloat16
    yield compare("Clip and AdamW alone", given, mlp(), [mlp()] * STEPS)
    yield compare("The same, steps=80", given, mlp(), [mlp()] * 80, rounds=3)
    yield compare("MLP, 16 rows", grad, mlp(), mlp_batches(16))
    yield compare("MLP, 256 rows", grad, mlp(), mlp_batches(256), rounds=5)
    yield compare("MLP, 16 rows, bfloat16", grad, mlp(dtype=half), mlp_batches(16, dtype=half))
    muon = optax.contrib.muon(1e-3)
    yield compare("Muon, 32 rows", grad, mlp(8, 256), mlp_batches(32, 256), muon, rounds=21)
    loss_fn, params, batches = workloads.demo()
    yield compare("The demo's model", jax.grad(loss_fn), params, batches, rounds=31)


def scratch() -> Iterator[list[Any]]:
    for dtype in jnp.float32, jnp.bfloat16:
        params, row = mlp(dtype=dtype), []
        for wrap in jaxaccum.GradientAccumulation, optax.MultiSteps:
            tx = wrap(ADAMW, STEPS)
            step = jax.jit(step_of(tx, given), donate_argnums=(0, 1))
            stats: Any = step.lower(params, tx.init(params), params).compile().memory_analysis()
            row.append(stats.temp_size_in_bytes / sum(x.nbytes for x in params))
        yield [jnp.dtype(dtype).name, *row]


def main() -> None:
    table(["Work", "ms per micro-step", "Times as fast as MultiSteps", "Time / floor"], speed())
    table(["Scratch in parameter sizes, bare AdamW", "jaxaccum", "MultiSteps"], scratch())
