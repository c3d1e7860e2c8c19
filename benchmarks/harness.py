"""Times contenders in turn, so that each meets the same machine."""

import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.training import Step

Runner = Callable[[], Any]


def race(runners: dict[str, Runner], rounds: int = 9) -> dict[str, float]:
    """The median milliseconds of each runner, after two rounds that compile and warm up."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds + 2):
        for name, run in runners.items():
            start = time.perf_counter()
            jax.block_until_ready(run())
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(seconds[2:]) for name, seconds in times.items()}


def looping(step: Step, params: Any, state: Any, batches: list[Any]) -> Runner:
    """A runner that takes `step` over the batches. It donates both trees, and holds no copy."""
    jitted = jax.jit(step, donate_argnums=(0, 1))

    def run() -> Any:
        nonlocal params, state
        for batch in batches:
            params, state, _ = jitted(params, state, batch)
        return params

    return run


def on_a_copy(step: Step, tx: Any, params: Any, batches: list[Any]) -> Runner:
    """For contenders that start from the same parameters."""
    return looping(step, *jax.tree.map(jnp.copy, (params, tx.init(params))), batches)


def peak_gib() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**30 if sys.platform == "darwin" else 2**20)


def in_new_process(group: str, *args: str) -> list[float]:
    """The numbers that a group's module prints when it is run with these arguments."""
    # Through a shell that forks, since a direct child would inherit this process's peak.
    command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-m", f"benchmarks.{group}"]
    return [float(x) for x in subprocess.check_output([*command, *args], text=True).split()]


def table(header: list[str], rows: Iterable[list[Any]]) -> None:
    line = lambda cells: print("| " + " | ".join(cells) + " |", flush=True)
    print()
    line(header)
    line(["---"] * len(header))
    for row in rows:
        line([f"{x:.{2 if x < 10 else 1}f}" if isinstance(x, float) else str(x) for x in row])
