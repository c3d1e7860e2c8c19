"""`Engine.fit` against a hand-written loop and the floor, and its host memory."""

import resource
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxaccum
from benchmarks import workloads
from benchmarks.harness import floor, looping, race, table
from jaxaccum.demo import model


def compare(
    name: str, engine: Any, state: Any, loss_fn: Any, weight_fn: Any, data: Any
) -> list[Any]:
    tx, params = workloads.ours(), state.params

    def step(params: Any, opt_state: Any, batch: Any) -> tuple[Any, Any]:
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, opt_state = tx.update(
            grads, opt_state, params, weight=weight_fn(batch), value=loss
        )
        return optax.apply_updates(params, updates), opt_state

    def fit() -> Any:
        nonlocal state
        state, _ = engine.fit(state, data, progress=False)
        return state

    runners = {
        "loop": looping(step, (params, tx.init(params)), data),
        "floor": floor(jax.grad(loss_fn), params, data),
        "fit": fit,
    }
    ms = race(runners, rounds=11)
    return [name, ms["fit"] / ms["loop"], ms["fit"] / ms["floor"], ms["loop"] / ms["floor"]]


def mlp_engine() -> jaxaccum.Engine:
    return jaxaccum.Engine(
        workloads.mlp_forward, workloads.ours(), workloads.squared_error, batch_fn=lambda x: (x, x)
    )


def speed() -> Iterator[list[Any]]:
    loss_fn, params, batches = workloads.demo()
    engine = jaxaccum.Engine(
        model.logits,
        workloads.ours(),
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
