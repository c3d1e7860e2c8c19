"""The loop over the micro-batches of a batch."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout as MemoryLayout
from jax.experimental.layout import with_layout_constraint

from jaxaccum.base import compat, control, trees
from jaxaccum.base.trees import Arrays, PyTree, Tree
from jaxaccum.parallel import batches
from jaxaccum.parallel.mesh import is_on_one_device

Carry = TypeVar("Carry")


class Stretch(NamedTuple):
    """Consecutive micro-batches of one size."""

    first: int
    length: int
    rows: int


def stretches(batch: PyTree, size: int) -> list[Stretch]:
    """The full micro-batches, and a short one. A batch without rows is one, to have outputs."""
    full, remainder = divmod(batches.count_rows(batch), size) if size else (0, 0)
    found = [Stretch(0, full, size)] if full else []
    return [*found, Stretch(full, 1, remainder)] if remainder or not full else found


def scan_rows(
    batch: PyTree,
    size: int,
    step: Callable[[Carry, jax.Array, PyTree], tuple[Carry, PyTree]],
    carry: Carry,
    *,
    recomputes: bool = False,
) -> tuple[Carry, list[PyTree]]:
    """Scans `step(carry, index, rows)` over the full micro-batches, and then over a short one.

    Returns the last carry, and what each of the scans stacked. If it `recomputes`, a backward pass
    keeps nothing of a step but its carry.
    """

    def one_pass(rows: int, counted: tuple[jax.Array, Carry], _: None) -> PyTree:
        index, carry = counted
        carry, stacked = step(carry, index, batches.take_rows(batch, index * size, rows))
        return (index + 1, carry), stacked

    stacks = []
    for stretch in stretches(batch, size):
        body = functools.partial(one_pass, stretch.rows)
        start = jnp.int32(stretch.first), carry
        (_, carry), stack = jax.lax.scan(
            jax.checkpoint(body) if recomputes else body, start, length=stretch.length
        )
        stacks.append(stack)
    return carry, stacks


def varying_as(inputs: PyTree) -> Callable[[PyTree], PyTree]:
    """Inside `shard_map`, a loop's carry must vary over the same devices before and after."""
    axes = frozenset().union(*map(compat.varying_axes, trees.pick(inputs)[0]))
    return functools.partial(jax.tree.map, lambda x: compat.vary(x, axes))


def without_copies(params: Tree, index: jax.Array) -> Tree:
    """The same parameters, of which an accelerator's compiler keeps no other form for the loop.

    A GPU's would keep a transposed copy of a tied embedding, unless its order in memory is fixed.
    A TPU's would cast parameters to half precision once, unless they seem to depend on `index`.
    """

    def on_gpu(arrays: Arrays) -> Arrays:
        return [
            with_layout_constraint(x, MemoryLayout((0, 1)))
            if x.ndim == 2 and is_on_one_device(x)
            else x
            for x in arrays
        ]

    def on_tpu(arrays: Arrays) -> Arrays:
        return control.barrier([*arrays, index])[:-1]

    arrays, rebuild = trees.pick(params, lambda x: trees.is_traced(x) and trees.is_inexact(x))
    return rebuild(jax.lax.platform_dependent(arrays, cuda=on_gpu, tpu=on_tpu, default=list))
