"""Joining the outputs of micro-batches: by weighted mean, sum, maximum or concatenation."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from jaxaccum.base import arguments, trees
from jaxaccum.base.totals import Mean, Weight, is_mean, summable, weighted
from jaxaccum.base.trees import PyTree, Tree
from jaxaccum.parallel.batches import with_row_sharding
from jaxaccum.parallel.layouts import Replication

Kinds = str | object  # One of the four names, or a tree of them.
_SUMMED = jax.tree.map(lambda _: "sum", Mean(0, 0))


def check_kinds(aux_reduction: Kinds) -> None:
    for path, kind in trees.named_leaves(aux_reduction, "aux_reduction", keep_none=True).items():
        arguments.one_of(path, kind, ("mean", "sum", "max", "concat"))


def kinds_for(aux_reduction: Kinds, aux: PyTree) -> Kinds:
    """The kind of each leaf of `aux`. The total and the count of a `Mean` are always summed."""
    try:
        kinds = jax.tree.broadcast(aux_reduction, aux)
    except ValueError:
        raise ValueError(
            f"aux_reduction={aux_reduction!r} does not match the auxiliary outputs, "
            f"{jax.tree.structure(aux)}. Give one name, or one for each output."
        ) from None
    return jax.tree.map(lambda x: _SUMMED if is_mean(x) else x, kinds, is_leaf=is_mean)


def with_summable_means(aux: Tree) -> Tree:
    return jax.tree.map(lambda x: summable(x) if is_mean(x) else x, aux, is_leaf=is_mean)


@dataclasses.dataclass(frozen=True)
class Reduction:
    """How one output is joined. `like` is its shape and dtype for one micro-batch."""

    kind: str
    like: jax.Array | jax.ShapeDtypeStruct

    def start(self) -> jax.Array:
        if self.kind == "concat":
            return jnp.zeros(())  # Its pieces are stacked, so there is nothing to carry.
        dtype = self.like.dtype
        if self.kind == "max":
            whole = jnp.issubdtype(dtype, jnp.integer)
            lowest = jnp.iinfo(dtype).min if whole else 0 if dtype == jnp.bool_ else -jnp.inf
            return jnp.full(self.like.shape, lowest, dtype)
        if self.kind == "mean" or trees.is_inexact(self.like):
            return jnp.zeros(self.like.shape, trees.widened(self.like))
        return jnp.zeros(self.like.shape, jnp.zeros((), dtype).sum().dtype)

    def add(self, total: jax.Array, x: jax.Array, share: Weight) -> jax.Array:
        """Adds a micro-batch that has `share` of the batch's weight."""
        if self.kind == "concat":
            return total
        x = jnp.asarray(x, total.dtype)
        if self.kind == "mean":
            return total + weighted(x, share)
        joined = total + x if self.kind == "sum" else jnp.maximum(total, x)
        return jnp.where((share == 0) & jnp.isnan(x), total, joined)  # 0/0 from pure padding.

    def finish(self, total: jax.Array, stacks: list[jax.Array], pool: Replication) -> jax.Array:
        """The output for the batch. `stacks` hold the micro-batches' pieces, to concatenate."""
        if self.kind == "concat":
            return jnp.concatenate([jax.lax.collapse(stack, 0, 2) for stack in stacks])
        total = pool.maximum(total) if self.kind == "max" else pool.total(total)
        return total.astype(self.like.dtype) if trees.is_inexact(self.like) else total


@dataclasses.dataclass(frozen=True)
class Joins:
    """A `Reduction` for each leaf of the auxiliary outputs, which it takes and gives as pytrees."""

    reductions: PyTree
    name: str

    @classmethod
    def plan(cls, aux_reduction: Kinds, aux: PyTree, name: str = "aux") -> Self:
        """`aux` has the shapes and dtypes for a full micro-batch."""
        reductions = jax.tree.map(Reduction, kinds_for(aux_reduction, aux), aux)
        return cls(reductions, name)

    def start(self) -> PyTree:
        return jax.tree.map(Reduction.start, self.reductions)

    def add(self, totals: PyTree, aux: PyTree, share: Weight, rows: int) -> PyTree:
        def add(path: trees.Path, join: Reduction, total: jax.Array, x: jax.Array) -> jax.Array:
            if join.kind == "concat" and jnp.shape(x)[:1] != (rows,):
                raise ValueError(
                    f"{self.name}{jax.tree_util.keystr(path)} cannot be concatenated: it has shape "
                    f"{jnp.shape(x)} for a micro-batch of {rows} rows. Its first axis must be the "
                    "batch axis."
                )
            if join.kind != "concat" and jnp.shape(x) != join.like.shape:
                raise ValueError(
                    f"aux{jax.tree_util.keystr(path)} has shape {join.like.shape} for a full "
                    f"micro-batch and {jnp.shape(x)} for the last. For an output per row, use "
                    "aux_reduction='concat'."
                )
            return join.add(total, x, share)

        return jax.tree.map_with_path(add, self.reductions, totals, aux)

    def pieces(self, aux: PyTree) -> PyTree:
        """What a micro-batch leaves to be stacked."""
        return jax.tree.map(
            lambda join, x: with_row_sharding(x, None) if join.kind == "concat" else None,
            self.reductions,
            aux,
        )

    def finish(self, totals: PyTree, stacks: list[PyTree], pool: Replication) -> PyTree:
        return jax.tree.map(
            lambda join, total, *own_stacks: join.finish(total, own_stacks, pool),
            self.reductions,
            totals,
            *stacks,
        )
