"""`Engine.fit` against a hand-written loop and the floor, and its host memory."""

import resource
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

import jaxaccum
from benchmarks import workloads
from benchmarks.harness import on_a_copy, race, table
from benchmarks.training import FLOOR, ours, step_of
from jaxaccum.demo import model


def compare(
    name: str, engine: Any, state: Any, loss_fn: Any, weight_fn: Any, data: Any
) -> list[Any]:
    tx, params = ours(), state.params

    def fit() -> Any:
        nonlocal state
        state, _ = engine.fit(state, data, progress=False)
        return state

    runners = {
        "loop": on_a_copy(step_of(tx, loss_fn, weight_fn=weight_fn), tx, params, data),
        "floor": on_a_copy(step_of(FLOOR, loss_fn), FLOOR, params, data),
        "fit": fit,
    }
    ms = race(runners, rounds=11)
    return [name, ms["fit"] / ms["loop"], ms["fit"] / ms["floor"], ms["loop"] / ms["floor"]]


def mlp_engine() -> jaxaccum.Engine:
    return jaxaccum.Engine(
        workloads.mlp_forward, ours(), workloads.squared_error, batch_fn=lambda x: (x, x)
    )


def speed() -> Iterator[list[Any]]:
    loss_fn, params, batches = workloads.demo()
    engine = jaxaccum.Engine(
        model.logits,
        ours(),
        model.mean_token_loss,
        batch_fn=lambda batch: (batch[:, :-1], batch[:, 1:]),
        weight_fn=model.count_tokens,
    )
    yield compare(
        "The demo's model", engine, engine.init(params), loss_fn, model.count_tokens, batches * 8
    )
    engine, batches = mlp_engine(), workloads.mlp_batches(16) * 4
    yield compare(
        "MLP, 16 rows", engine, engine.init(workloads.mlp()), workloads.mlp_loss, len, batches
    )


def peak_memory() -> None:
    """Prints this process's peak memory after a short run, and after one ten times as long."""
    engine = mlp_engine()
    state = engine.init(workloads.mlp(2, 64))
    for updates in 300, 3000:
        batches = (jnp.ones((256, 64)) for _ in range(updates * 8))
        state, _ = engine.fit(state, batches, progress=False)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(updates * 8, peak / (2**20 if sys.platform == "darwin" else 2**10))


def main() -> None:
    table(["Work", "fit / hand-written loop", "fit / floor", "Loop / floor"], speed())
    # Through a shell that forks, since a direct child would inherit this process's peak.
    command = ["sh", "-c", '"$0" -m benchmarks.engine; exit $?', sys.executable]
    lines = subprocess.check_output(command, text=True).splitlines()
    table(["Micro-steps", "Peak host MiB"], ([n, float(x)] for n, x in map(str.split, lines)))


if __name__ == "__main__":
    peak_memory()
