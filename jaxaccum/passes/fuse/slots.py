"""Slots in a list of sums, and adding to them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxaccum.core.cell import add_scaled
from jaxaccum.core.rounding import mixed


class Rearranged(NamedTuple):
    """The same elements in another shape or order. `restore` takes them back from `like`'s form."""

    restore: Callable[[jax.Array], jax.Array]
    like: jax.core.ShapedArray

    def get(self, whole: jax.Array) -> jax.Array:
        # The transpose of a permutation is its inverse.
        return jax.linear_transpose(self.restore, self.like.update(dtype=whole.dtype))(whole)[0]

    def put(self, whole: jax.Array, part: jax.Array) -> jax.Array:
        return self.restore(part)


class Entry(NamedTuple):
    """One entry along the first axis."""

    position: jax.Array
    keeps_axis: bool = False

    def get(self, whole: jax.Array) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(
            whole, self.position, keepdims=self.keeps_axis, allow_negative_indices=False
        )

    def put(self, whole: jax.Array, part: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(
            whole, part, self.position, 0, allow_negative_indices=False
        )


class Rectangle(NamedTuple):
    """A rectangular part."""

    start: list[int] | list[jax.Array]
    shape: tuple[int, ...]

    def get(self, whole: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(whole, self.start, self.shape, allow_negative_indices=False)

    def put(self, whole: jax.Array, part: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice(whole, part, self.start, allow_negative_indices=False)


Move = Rearranged | Entry | Rectangle


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """Where a value belongs: in which sum, and by which moves from the whole of that sum."""

    sum_index: int
    moves: tuple[Move, ...] = ()
    # A half-precision sum is rounded whenever it is added to, so each element gets only one term.
    takes_one_term: bool = False
    is_for_bfloat16: bool = False  # Whether that is the type of the sum's parameter.

    def then(self, move: Move) -> "Slot":
        return dataclasses.replace(self, moves=(*self.moves, move))

    @property
    def is_rearranged(self) -> bool:
        return any(isinstance(move, Rearranged) for move in self.moves)


class Sum(NamedTuple):
    array: jax.Array
    factor: chex.Numeric  # Multiplies whatever is added.
    seed: jax.Array | None  # For rounding a bfloat16 sum.
    may_be_padding: jax.Array | None = None  # If so, only what is finite of a term is added.

    def admitted(self, term: jax.Array) -> jax.Array:
        if self.may_be_padding is None:
            return term
        return jnp.where(self.may_be_padding & ~jnp.isfinite(term), 0, term)


@dataclasses.dataclass
class Sums:
    """The sums by their index, while they are being added to."""

    by_index: dict[int, Sum]
    zero: jax.Array
    entries: Sequence[jax.Array] = ()  # What the present pass of a loop has sliced from its stacks.

    def for_pass(
        self, arrays: dict[int, jax.Array], position: jax.Array, entries: Sequence[jax.Array]
    ) -> "Sums":
        """The sums within one pass of a loop, which rounds with noise of its own."""

        def own(index: int) -> Sum:
            total = self.by_index[index]
            seed = None if total.seed is None else mixed(total.seed, position)
            return total._replace(array=arrays[index], seed=seed)

        return Sums({index: own(index) for index in arrays}, self.zero, entries)

    @property
    def arrays(self) -> dict[int, jax.Array]:
        return {index: total.array for index, total in self.by_index.items()}

    def add(self, slot: Slot, value: jax.Array) -> None:
        moves = list(slot.moves)
        # Rearranging the value is cheaper than rearranging the sum there and back.
        while moves and isinstance(last := moves[-1], Rearranged):
            value = last.restore(value)
            moves.pop()
        if moves and isinstance(last := moves[-1], Entry):  # A GPU would copy it to drop its axis.
            moves[-1], value = last._replace(keeps_axis=True), jnp.expand_dims(value, 0)
        slot = Slot(slot.sum_index, tuple(moves))
        total = self.by_index[slot.sum_index]
        term = total.admitted(value)
        self.put(slot, add_scaled(self.get(slot), term, total.factor, self.zero, total.seed))

    def get(self, slot: Slot) -> jax.Array:
        part = self.by_index[slot.sum_index].array
        for move in slot.moves:
            part = move.get(part)
        return part

    def put(self, slot: Slot, part: jax.Array) -> None:
        def replaced(whole: jax.Array, moves: tuple[Move, ...]) -> jax.Array:
            return moves[0].put(whole, replaced(moves[0].get(whole), moves[1:])) if moves else part

        old = self.by_index[slot.sum_index]
        self.by_index[slot.sum_index] = old._replace(array=replaced(old.array, slot.moves))
