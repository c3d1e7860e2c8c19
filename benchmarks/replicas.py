"""One all-reduce per window against one per micro-batch, between two processes."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

import jaxaccum
from benchmarks import processes, workloads
from benchmarks.harness import race, table, training


def compare(mesh: jax.sharding.Mesh, rows_each: int) -> list[Any]:
    size = 2 * rows_each

    def put(tree: Any, *axes: str) -> Any:
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        place = lambda x: jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])
        return jax.tree.map(place, tree)

    params, rows = put(workloads.mlp(8, 512)), workloads.mlp_batches(size, 512)
    batches, whole = put(rows, "data"), put(jnp.concatenate(rows), "data")
    grad = jax.grad(workloads.mlp_loss)
    one_call = jaxaccum.value_and_grad(workloads.mlp_loss, microbatch_size=size, mesh=mesh)
    deferred = jaxaccum.per_replica(grad, mesh)
    bare = optax.chain(optax.clip_by_global_norm(1.0), workloads.ADAMW)
    runners = {
        "peer": training(workloads.multisteps(), grad, params, batches),
        "transform": training(workloads.ours(mesh=mesh), deferred, params, batches),
        "one call": training(bare, lambda *args: one_call(*args)[1], params, [whole]),
    }
    ms = race(runners, rounds=21)
    return [rows_each, ms["peer"], ms["peer"] / ms["transform"], ms["peer"] / ms["one call"]]


def measure() -> None:
    mesh = processes.join()
    header = ["Rows per device", "MultiSteps, ms per window", "The transform", "value_and_grad"]
    table(header, [compare(mesh, rows) for rows in (1, 4, 64)])


def main() -> None:
    if not processes.loopback_only():
        print("Left out: this host's name does not resolve to loopback, where gloo would listen.")
        return
    output = processes.run_pair("benchmarks.replicas", timeout=300)
    print("", *(line for line in output.splitlines() if line.startswith("|")), sep="\n")


if __name__ == "__main__":
    measure()
