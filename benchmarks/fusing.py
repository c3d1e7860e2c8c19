"""A fused step against the same step unfused."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxaccum
from benchmarks import workloads
from benchmarks.harness import on_a_copy, race, table
from benchmarks.training import ours, step_of


def compiled(step: Callable[..., Any], *args: Any) -> tuple[float, int]:
    """The seconds to trace and compile `step`, and its scratch memory."""
    jax.clear_caches()
    start = time.perf_counter()
    stats: Any = jax.jit(step, donate_argnums=(0, 1)).lower(*args).compile().memory_analysis()
    return time.perf_counter() - start, stats.temp_size_in_bytes


def compare(name: str, loss_fn: Any, params: Any, batches: list[Any], rounds: int) -> list[Any]:
    tx = ours()
    carry, unfused = (params, tx.init(params)), step_of(tx, loss_fn)
    steps = {"fused": jaxaccum.fuse(unfused), "unfused": unfused}
    tries = [[compiled(step, *carry, batches[0]) for step in steps.values()] for _ in range(3)]
    (seconds, scratch), (peer_seconds, peer_scratch) = map(min, zip(*tries))
    ms = race({name: on_a_copy(step, tx, params, batches) for name, step in steps.items()}, rounds)
    return [name, ms["fused"] / ms["unfused"], seconds / peer_seconds, scratch / peer_scratch]


def scanned_loss(stack: jax.Array, x: jax.Array) -> jax.Array:
    outputs, _ = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, stack)
    return workloads.squared_error(outputs, x)


def rows() -> Iterator[list[Any]]:
    params, batches = workloads.mlp(), workloads.mlp_batches(16)
    yield compare("MLP, 16 rows", workloads.mlp_loss, params, batches, rounds=9)
    yield compare("The same, scanned", scanned_loss, jnp.stack(params), batches, rounds=9)
    yield compare("The demo's model", *workloads.demo(), rounds=31)


def main() -> None:
    table(["Fused / unfused", "Time", "Time to compile", "Scratch"], rows())
