"""What autocast saves, and what a loss scale costs."""

from collections.abc import Iterator
from typing import Any

import jax

import jaxaccum
from benchmarks import workloads
from benchmarks.harness import on_a_copy, race, table
from benchmarks.training import ours, step_of


def memory() -> Iterator[list[Any]]:
    loss_fn, params, batches = workloads.demo()

    def measure(fn: Any) -> tuple[int, int]:
        pullback = jax.eval_shape(
            lambda p, x: jax.vjp(lambda p: fn(p, x), p)[1], params, batches[0]
        )
        stats: Any = jax.jit(jax.grad(fn)).lower(params, batches[0]).compile().memory_analysis()
        residuals = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(pullback))
        return residuals, stats.temp_size_in_bytes

    full = measure(loss_fn)
    for dtype in "bfloat16", "float16":
        half = measure(jaxaccum.autocast(loss_fn, dtype))
        yield [dtype, half[0] / full[0], half[1] / full[1]]


def scale_cost() -> Iterator[list[Any]]:
    def runner(**options: Any) -> Any:
        tx, batches = ours(**options), workloads.mlp_batches(16)
        return on_a_copy(step_of(tx, workloads.mlp_loss), tx, workloads.mlp(), batches)

    policies, scale = ("skip_window", "skip_microbatch"), jaxaccum.DynamicLossScale()
    runners = {policy: runner(loss_scale=scale, nonfinite=policy) for policy in policies}
    ms = race({"none": runner(), **runners}, rounds=21)
    return ([policy, ms[policy] / ms["none"]] for policy in policies)


def main() -> None:
    table(["autocast, demo's model", "Residuals / float32", "Compiled scratch / float32"], memory())
    table(["Dynamic scale, MLP with 16 rows", "Time / no scale"], scale_cost())
