"""Times contenders in turn, so that each meets the same machine."""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax

Runner = Callable[[], Any]
STEPS = 8


def race(runners: dict[str, Runner], rounds: int = 9) -> dict[str, float]:
    """The median milliseconds of each runner, after two rounds that compile and warm up."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds + 2):
        for name, run in runners.items():
            start = time.perf_counter()
            jax.block_until_ready(run())
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(seconds[2:]) for name, seconds in times.items()}


def looping(step: Callable[..., Any], carry: tuple[Any, Any], batches: list[Any]) -> Runner:
    """A runner that takes `step(params, state, batch)` over the batches, jitted and donating."""
    jitted, carry = jax.jit(step, donate_argnums=(0, 1)), jax.tree.map(jnp.copy, carry)

    def run() -> Any:
        nonlocal carry
        for batch in batches:
            carry = jitted(*carry, batch)
        return carry

    return run


def step_of(tx: Any, grad_fn: Callable[..., Any]) -> Callable[..., Any]:
    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grad_fn(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    return step


def training(tx: Any, grad_fn: Callable[..., Any], params: Any, batches: list[Any]) -> Runner:
    return looping(step_of(tx, grad_fn), (params, tx.init(params)), batches)


def floor(grad_fn: Callable[..., Any], params: Any, batches: list[Any]) -> Runner:
    """What no accumulation can do without: the gradient and one add. It never updates."""
    step = lambda params, total, batch: (params, optax.tree.add(total, grad_fn(params, batch)))
    return looping(step, (params, optax.tree.zeros_like(params, jnp.float32)), batches)


def table(header: list[str], rows: Iterable[list[Any]]) -> None:
    line = lambda cells: print("| " + " | ".join(cells) + " |", flush=True)
    print()
    line(header)
    line(["---"] * len(header))
    for row in rows:
        line([f"{x:.{2 if x < 10 else 1}f}" if isinstance(x, float) else str(x) for x in row])
