"""Attention, from one block of queries and one block of keys at a time.

This is FlashAttention's scheme in plain JAX. Each query keeps a running maximum and a running sum,
and the backward pass computes every tile of scores again. The loop visits only the *live* tiles,
whose weights are not all 0. How scores and outputs are computed is the caller's, so scales, caps,
biases and masks need nothing here.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxaccum.base import compat, control, trees
from jaxaccum.base.trees import Arrays
from jaxaccum.kernels.blocks import Block

Carry = TypeVar("Carry")
Both = TypeVar("Both")
Pair = tuple[Both, Both]  # One for the queries, and one for the keys.
_UNDERFLOW = 800  # The exponential of minus this is 0, even in float64.


class Along(NamedTuple):
    """How an array lies along the queries or the keys."""

    axis: int
    offset: int = 0  # Where the first of them stands on that axis.


Layout = Pair[Along | None]


class Grid(NamedTuple):
    lengths: Pair[int]
    sizes: Pair[int]  # Of a block.
    axes: Pair[int]  # Among those of the scores.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(-(-length // size) for length, size in zip(self.lengths, self.sizes))

    def blocks(self, tile: jax.Array) -> list[Block]:
        """The queries and the keys of the tile with that number."""
        numbers = jnp.divmod(tile, self.shape[1])
        return [
            Block.at(i * size, size, n) for i, n, size in zip(numbers, self.lengths, self.sizes)
        ]

    def only_new(self, scores: jax.Array, blocks: list[Block]) -> jax.Array:
        """A last block reaches back, and must not count a score twice."""
        scores = scores.astype(trees.widened(scores))
        for block, axis, length, size in zip(blocks, self.axes, self.lengths, self.sizes):
            if length % size:
                is_new = jax.lax.broadcast_in_dim(block.is_new, scores.shape, [axis])
                scores = jnp.where(is_new, scores, -jnp.inf)
        return scores


class Live(NamedTuple):
    """The numbers of the tiles to visit. A list that is known while tracing needs no `length`."""

    tiles: jax.Array
    length: jax.Array | None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Attention:
    """Each of its functions takes the operands' tiles and the two blocks.

    Attributes:
        layouts: One for each operand.
        scores: What the softmax is taken of.
        mixed: A tile's term of the output. It also takes the weights, in which it is linear, and
            the type in which to sum, or `None` for the model's own.
        spread: Takes a number for each query to that query's entries of an output's tile.
        scores_type: The type of all the scores, and `output_type` that of the whole output.
        if_empty: The output for a query whose every score is minus infinity.
        kept_as: The `checkpoint_name` of what the backward pass needs, beside the operands.
    """

    grid: Grid
    layouts: list[Layout]
    scores: Callable[[Arrays, list[Block]], jax.Array]
    mixed: Callable[[Arrays, list[Block], jax.Array, Any], jax.Array]
    spread: Callable[[jax.Array, Pair[int]], jax.Array]
    scores_type: Any
    output_type: Any
    output_axis: int  # That of the queries.
    if_empty: float
    kept_as: str

    @property
    def rows(self) -> Layout:
        return Along(self.grid.axes[0]), None

    @property
    def outputs(self) -> Layout:
        return Along(self.output_axis), None


def live_tiles(
    grid: Grid,
    layouts: list[Layout],
    bounds: Callable[[Arrays, list[Block]], Pair[jax.Array]],
    operands: Arrays,
) -> jax.Array:
    """For each tile, whether any score in it may come near the highest one of its query.

    `bounds` gives the least and the most that a tile's scores can be. So a query that is masked
    everywhere by a finite number, and takes the mean of all values, keeps all its tiles alive.
    """

    def highest(tile: jax.Array) -> list[jax.Array]:
        blocks = grid.blocks(tile)
        found = bounds(_tiles_of(operands, layouts, blocks), blocks)
        return [grid.only_new(x, blocks).max(grid.axes[1]) for x in found]

    def of_queries(tiles: jax.Array) -> jax.Array:
        least, most = jax.lax.map(highest, tiles)
        is_dead = (most < least.max(0) - _UNDERFLOW) | (most == -jnp.inf)
        return ~is_dead.all(range(1, is_dead.ndim))

    numbers = jnp.arange(grid.shape[0] * grid.shape[1], dtype=jnp.int32).reshape(grid.shape)
    return jax.lax.map(of_queries, numbers).ravel()


def _tile_of(x: jax.Array, layout: Layout, blocks: list[Block]) -> jax.Array:
    sizes = list(x.shape)
    for along, block in zip(layout, blocks):
        if along:
            sizes[along.axis] = len(block.positions)
    if not any(layout):
        return x
    return jax.lax.dynamic_slice(x, _corner(x, layout, blocks), sizes, allow_negative_indices=False)


def _tiles_of(operands: Arrays, layouts: list[Layout], blocks: list[Block]) -> Arrays:
    return [_tile_of(x, layout, blocks) for x, layout in zip(operands, layouts)]


def _with_tile(x: jax.Array, tile: jax.Array, layout: Layout, blocks: list[Block]) -> jax.Array:
    corner = _corner(x, layout, blocks)
    return jax.lax.dynamic_update_slice(x, tile, corner, allow_negative_indices=False)


def _corner(x: jax.Array, layout: Layout, blocks: list[Block]) -> Arrays:
    starts = {at.axis: block.start + at.offset for at, block in zip(layout, blocks) if at}
    return [starts.get(axis, jnp.int32(0)) for axis in range(x.ndim)]


def _over(
    live: Live, grid: Grid, step: Callable[[Carry, list[Block]], Carry], carry: Carry
) -> Carry:
    def visit(carry: Carry, tile: jax.Array) -> Carry:
        first, *rest = jax.tree.leaves(carry)
        tile, first = tied(tile, first)
        return step(trees.with_leaves(carry, [first, *rest]), grid.blocks(tile))

    if live.length is None:  # A GPU's host need not wait for a loop whose length is fixed.
        return jax.lax.scan(lambda x, tile: (visit(x, tile), None), carry, live.tiles)[0]
    return jax.lax.fori_loop(0, live.length, lambda i, x: visit(x, live.tiles[i]), carry)


def tied(x: jax.Array, to: jax.Array) -> Arrays:
    """Both as they are, but `x` seems to depend on the other.

    JAX moves out of a scan over layers whatever is the same for all, even from a loop within it.
    It would then hold the masks of all tiles at once.
    """
    return control.barrier(control.varying_as([x, to])([x, to]))


def _full(like: Any, value: Any, beside: jax.Array, shape: Any = None) -> jax.Array:
    """A sum in at least float32 that a loop can carry, laid out over devices as `like` is."""
    x = jnp.broadcast_to(jnp.asarray(value, trees.widened(like)), shape or like.shape)
    x = compat.reshard(x, like.sharding) if any(like.sharding.spec) else x
    return compat.vary(x, compat.varying_axes(beside))


class _Running(NamedTuple):
    """For each query, over the keys so far."""

    peak: jax.Array
    total: jax.Array  # Of the exponentials of the scores less the peak.
    output: jax.Array  # Times that total.


def _forward(
    attention: Attention, operands: Arrays, live: Live
) -> tuple[jax.Array, tuple[Arrays, Live, _Running]]:
    layouts = attention.rows, attention.rows, attention.outputs
    grid, key_axis, wide = (
        attention.grid,
        attention.grid.axes[1],
        trees.widened(attention.output_type),
    )

    def add_tile(whole: _Running, blocks: list[Block]) -> _Running:
        tiles = _tiles_of(operands, attention.layouts, blocks)
        scores = grid.only_new(attention.scores(tiles, blocks), blocks)
        old = _Running(*_tiles_of(list(whole), list(layouts), blocks))
        peak = jnp.maximum(old.peak, scores.max(key_axis, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(old.peak - peak)
        total = old.total * decay + weights.sum(key_axis, keepdims=True)
        output = old.output * attention.spread(decay, grid.sizes).astype(wide)
        new = peak, total, output + attention.mixed(tiles, blocks, weights, wide)
        return _Running(*(_with_tile(*each, blocks) for each in zip(whole, new, layouts)))

    like = attention.scores_type
    rows = *like.shape[:key_axis], 1, *like.shape[key_axis + 1 :]
    # The peak starts finite, so that scores of minus infinity give no NaN.
    peak, total = (
        _full(like, x, operands[0], rows) for x in (jnp.finfo(trees.widened(like)).min, 0)
    )
    start = _Running(peak, total, _full(attention.output_type, 0, operands[0]))
    peak, total, output = _over(live, grid, add_tile, start)
    totals = attention.spread(total, grid.lengths).astype(wide)
    output = jnp.where(totals == 0, attention.if_empty, output / jnp.where(totals == 0, 1, totals))
    # The peak stays apart from the total, whose logarithm would vanish beside a mask's -1e9.
    kept = _Running(
        peak, jnp.where(total == 0, 1, total), output.astype(attention.output_type.dtype)
    )
    kept = checkpoint_name(kept, attention.kept_as)
    return kept.output, (operands, live, kept)


def _backward(
    attention: Attention, residuals: tuple[Arrays, Live, _Running], slope: jax.Array
) -> tuple[list[jax.Array | None], None]:
    (operands, live, kept), grid = residuals, attention.grid
    moving = [index for index, x in enumerate(operands) if trees.is_inexact(x)]
    layouts = [attention.layouts[index] for index in moving]
    # The softmax's derivative needs each query's sum of its weights times their slopes.
    products = slope.astype(kept.total.dtype) * kept.output.astype(kept.total.dtype)
    (average,) = jax.vjp(lambda x: attention.spread(x, grid.lengths), kept.total)[1](products)

    def add_tile(grads: Arrays, blocks: list[Block]) -> Arrays:
        tiles = _tiles_of(operands, attention.layouts, blocks)
        peak, total, mean = (_tile_of(x, attention.rows, blocks) for x in (*kept[:2], average))

        def with_moved(moved: Arrays) -> Arrays:
            return [dict(zip(moving, moved)).get(*each) for each in enumerate(tiles)]

        at = [tiles[index] for index in moving]
        scores, from_scores = jax.vjp(lambda x: attention.scores(with_moved(x), blocks), at)
        weights = jnp.exp(grid.only_new(scores, blocks) - peak) / total
        _, from_output = jax.vjp(
            lambda x, weights: attention.mixed(with_moved(x), blocks, weights, None), at, weights
        )
        direct, of_weights = from_output(_tile_of(slope, attention.outputs, blocks))
        (indirect,) = from_scores((weights * (of_weights - mean)).astype(scores.dtype))
        sums = (
            old + first.astype(old.dtype) + second.astype(old.dtype)
            for old, first, second in zip(_tiles_of(grads, layouts, blocks), direct, indirect)
        )
        return [_with_tile(*each, blocks) for each in zip(grads, sums, layouts)]

    zeros = [_full(jax.typeof(operands[index]), 0, slope) for index in moving]
    grads = dict(zip(moving, _over(live, grid, add_tile, zeros)))
    return [grads[i].astype(x.dtype) if i in grads else None for i, x in enumerate(operands)], None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(attention: Attention, operands: Arrays, live: Live) -> jax.Array:
    return _forward(attention, operands, live)[0]


attend.defvjp(_forward, _backward)
