"""Going over an axis in blocks of one size, whatever its length."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxaccum.base import trees
from jaxaccum.parallel.batches import with_whole_rows
from jaxaccum.parallel.mesh import is_on_one_device

Carry = TypeVar("Carry")


class Block(NamedTuple):
    """Positions along one axis. The last block reaches back, so that all have one length."""

    start: jax.Array
    positions: jax.Array
    is_new: jax.Array  # False where an earlier block has been.

    @classmethod
    def at(cls, first_new: jax.Array, size: int, length: int) -> "Block":
        start = jnp.minimum(first_new, length - size)
        positions = start + jnp.arange(size, dtype=jnp.int32)
        return cls(start, positions, positions >= first_new)

    def take(self, tree: trees.PyTree) -> trees.PyTree:
        """These rows of each array. On a mesh, every device gets all of them."""

        def rows(x: jax.Array) -> jax.Array:
            if len(x) == len(self.positions):
                return x
            if is_on_one_device(x):
                return jax.lax.dynamic_slice_in_dim(x, self.start, len(self.positions))
            # To slice a sharded axis, XLA would gather all of it.
            return with_whole_rows(x.at[self.positions].get(mode="promise_in_bounds"))

        return jax.tree.map(rows, tree)

    def added(self, whole: jax.Array, rows: jax.Array) -> jax.Array:
        """`whole` with `rows` added here. Adding in place recognises this as a term of a sum."""
        if len(rows) == len(whole):
            return whole + rows
        if not is_on_one_device(rows):  # XLA would gather all of `whole` to address a block.
            return whole.at[self.positions].add(with_whole_rows(rows), mode="promise_in_bounds")
        numbers = jax.lax.ScatterDimensionNumbers(tuple(range(whole.ndim)), (), (0,))
        return jax.lax.scatter_add(
            whole, self.start[None], rows, numbers, indices_are_sorted=True, unique_indices=True
        )


def even_size(length: int, most: int) -> int:
    """The size of the fewest blocks. Matrix units work fastest on multiples of 128."""
    return min(math.ceil(length / math.ceil(length / most) / 128) * 128, most, length)


def over_blocks(
    length: int, most: int, step: Callable[[Carry, Block], Carry], carry: Carry
) -> Carry:
    """Takes `carry` through `step`, over blocks of at `most` positions."""
    size = even_size(length, most)
    starts = jnp.arange(0, length, size, dtype=jnp.int32)
    return jax.lax.scan(lambda x, at: (step(x, Block.at(at, size, length)), None), carry, starts)[0]
