"""The time to trace and compile the update."""

import time
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness import table
from benchmarks.training import multisteps, ours, update_alone


def compare(leaves: int, steps: int) -> list[Any]:
    params = [jnp.ones((64, 64 + i % 8) if i % 2 else (64 + i % 8,)) for i in range(leaves)]
    seconds: list[list[float]] = [[], []]
    for _ in range(3):
        for times, tx in zip(seconds, (ours(steps=steps), multisteps(steps=steps))):
            state = tx.init(params)
            jax.clear_caches()
            start = time.perf_counter()
            step = jax.jit(update_alone(tx), donate_argnums=(0, 1))
            step.lower(params, state, params).compile()
            times.append(time.perf_counter() - start)
    own, peer = map(min, seconds)
    return [leaves, steps, own, peer / own]


def main() -> None:
    rows = (compare(*case) for case in [(50, 8), (50, 80), (500, 8)])
    table(["Leaves", "steps", "Seconds to compile", "Times as fast as MultiSteps"], rows)
