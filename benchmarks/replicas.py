"""One all-reduce per window against one per micro-batch, between two processes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

import jaxaccum
from benchmarks import processes, workloads
from benchmarks.harness import race, table, training


def measure() -> None:
    mesh = processes.join()

    def put(tree: Any, *axes: str) -> Any:
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        place = lambda x: jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])
        return jax.tree.map(place, tree)

    params, rows = put(workloads.mlp(8, 512)), workloads.mlp_batches(8, 512)
    batches, whole = put(rows, "data"), put(jnp.concatenate(rows), "data")
    grad = jax.grad(workloads.mlp_loss)
    one_call = jaxaccum.value_and_grad(workloads.mlp_loss, microbatch_size=8, mesh=mesh)
    deferred = jaxaccum.per_replica(grad, mesh)
    runners = {
        "optax.MultiSteps": training(workloads.multisteps(), grad, params, batches),
        "the transform with mesh=": training(workloads.ours(mesh=mesh), deferred, params, batches),
        "value_and_grad with mesh=": training(
            workloads.ours(steps=1), lambda *args: one_call(*args)[1], params, [whole]
        ),
    }
    ms = race(runners, rounds=15)
    table(
        ["Two processes", "ms per window", "Times as fast as MultiSteps"],
        ([name, ms[name], ms["optax.MultiSteps"] / ms[name]] for name in ms),
    )


def main() -> None:
    if not processes.loopback_only():
        print("Left out: this host's name does not resolve to loopback, where gloo would listen.")
        return
    output = processes.run_pair("benchmarks.replicas", timeout=300)
    print("", *(line for line in output.splitlines() if line.startswith("|")), sep="\n")


if __name__ == "__main__":
    measure()
