"""What a cross entropy needs of its logits, computed from one tile of them at a time.

A tile is a chunk of the tokens times a block of the vocabulary. The backward pass computes each
tile again, and adds that block's rows to the embedding's gradient. Blocks keep every temporary
array small: with chunks alone, each chunk would make a whole gradient of the embedding.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccum.base import compat, trees
from jaxaccum.jaxpr import scopes
from jaxaccum.kernels.blocks import Block, over_blocks
from jaxaccum.parallel.mesh import is_on_one_device

_WORDS_PER_BLOCK = 4096
# The largest slope that enters a product. float16 then has 38 binary orders below it.
_LARGEST_SLOPE = 2.0**14
_BANNING_BIAS = -1e4


class Head(NamedTuple):
    hidden: jax.Array  # (tokens, width)
    embedding: jax.Array  # (vocabulary, width)
    bias: jax.Array | None


class Statistics(NamedTuple):
    """Of each token's logits."""

    log_sum_exp: jax.Array
    log_prob: jax.Array  # Of the label. The difference from `log_sum_exp` would lose a small one.
    total: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiling:
    chunk_size: int
    softcap: float | None
    dtype: np.dtype | None  # Of the products' operands. None leaves it to `hidden` and `autocast`.
    block_size: int = _WORDS_PER_BLOCK

    def fitted_to(self, hidden: jax.Array) -> "Tiling":
        """On several devices, all tokens make one chunk, and the blocks shrink instead.

        The embedding's gradient is summed over the devices once for each chunk.
        """
        if is_on_one_device(hidden) or len(hidden) <= self.chunk_size:
            return self
        tokens_each = len(hidden) / jax.typeof(hidden).sharding.mesh.size
        words = int(self.block_size * min(self.chunk_size / tokens_each, 1))
        return dataclasses.replace(self, chunk_size=len(hidden), block_size=max(words, 128))

    def product(self, a: jax.Array, b: jax.Array, summed: tuple[int, int], head: Head) -> jax.Array:
        """The product of two matrices, over one axis of each."""
        numbers = ((summed[:1], summed[1:]), ((), ()))
        dtype = head.hidden.dtype if self.dtype is None else self.dtype
        with jax.named_scope(scopes.HEAD if self.dtype is None else scopes.FULL_PRECISION):
            a, b = a.astype(dtype), b.astype(dtype)
            return jax.lax.dot_general(a, b, numbers, preferred_element_type=_wide(head))

    def logits(self, tile: Head) -> jax.Array:
        logits = self.product(tile.hidden, tile.embedding, (1, 1), tile)
        if tile.bias is not None:
            logits += tile.bias.astype(logits.dtype)
        if self.softcap is None:
            return logits
        return jnp.where(_is_banned(tile), logits, self.softcap * jnp.tanh(logits / self.softcap))


def _is_banned(tile: Head) -> jax.Array | bool:
    """A soft cap must not bring such words back."""
    return False if tile.bias is None else tile.bias <= jnp.asarray(_BANNING_BIAS, tile.bias.dtype)


def _wide(head: Head) -> np.dtype:
    return jnp.result_type(*map(trees.widened, jax.tree.leaves(head)))


def _full(shape: tuple[int, ...], value: float | np.floating, head: Head) -> jax.Array:
    """An array that a loop can carry, also inside `shard_map`."""
    return compat.vary(jnp.full(shape, value, _wide(head)), compat.varying_axes(head.hidden))


class _Running(NamedTuple):
    """A chunk's statistics over the blocks so far."""

    peak: jax.Array
    sum_exp: jax.Array  # Of the logits less the peak.
    of_label: jax.Array
    total: jax.Array


def _over_all_words(tiling: Tiling, head: Head, labels: jax.Array) -> _Running:
    def of_chunk(hidden: jax.Array, labels: jax.Array) -> _Running:
        def add_block(so_far: _Running, words: Block) -> _Running:
            logits = tiling.logits(Head(hidden, *words.take((head.embedding, head.bias))))
            peak = jnp.maximum(so_far.peak, logits.max(axis=1))
            exps = jnp.exp(logits - peak[:, None]).sum(axis=1, where=words.is_new)
            at_label = jnp.clip(labels - words.start, 0, len(words.positions) - 1)
            of_label = jnp.take_along_axis(logits, at_label[:, None], axis=1, mode="clip")[:, 0]
            return _Running(
                peak=peak,
                sum_exp=so_far.sum_exp * jnp.exp(so_far.peak - peak) + exps,
                of_label=jnp.where(words.start + at_label == labels, of_label, so_far.of_label),
                total=so_far.total + logits.sum(axis=1, where=words.is_new),
            )

        # The peak starts finite, so that a block that a bias of -inf rules out gives no NaN.
        zeros, lowest = (_full(labels.shape, x, head) for x in (0, jnp.finfo(_wide(head)).min))
        first = _Running(lowest, zeros, zeros, zeros)
        return over_blocks(len(head.embedding), tiling.block_size, add_block, first)

    def put_chunk(so_far: _Running, tokens: Block) -> _Running:
        put = functools.partial(jax.lax.dynamic_update_slice, start_indices=[tokens.start])
        return jax.tree.map(put, so_far, of_chunk(*tokens.take((head.hidden, labels))))

    zeros = _full(labels.shape, 0, head)
    return over_blocks(len(labels), tiling.chunk_size, put_chunk, _Running(*[zeros] * 4))


class _Residuals(NamedTuple):
    head: Head
    labels: jax.Array
    peak: jax.Array
    log_sum: jax.Array  # Of the exponentials of the logits less the peak.


def _forward(tiling: Tiling, head: Head, labels: jax.Array) -> tuple[Statistics, _Residuals]:
    peak, sum_exp, of_label, total = _over_all_words(tiling, head, labels)
    log_sum = jnp.log(sum_exp)
    found = Statistics(peak + log_sum, (of_label - peak) - log_sum, total)
    return found, _Residuals(head, labels, peak, log_sum)


def _backward(tiling: Tiling, kept: _Residuals, slopes: Statistics) -> tuple[Head, None]:
    head = kept.head
    # Products see the slopes at a fixed size. So whatever the loss scale and the number of tokens,
    # float16 neither overflows nor loses the small probabilities of a large vocabulary.
    sizes = abs(slopes.log_sum_exp) + 2 * abs(slopes.log_prob) + abs(slopes.total)
    largest = jax.lax.stop_gradient(jnp.where(sizes.max() == 0, 1, sizes.max()))
    slopes = jax.tree.map(lambda x: x / largest * _LARGEST_SLOPE, slopes)
    unit = largest / _LARGEST_SLOPE

    def add_chunk(grads: Head, tokens: Block) -> Head:
        hidden, labels, peak, log_sum = tokens.take((head.hidden, *kept[1:]))
        slope = jax.tree.map(lambda x: x[:, None], tokens.take(slopes))
        # An ignored token adds nothing, even if it is NaN, as a fully masked row may be.
        counts = (tokens.is_new & (tokens.take(sizes) != 0))[:, None]
        hidden = jnp.where(counts, hidden, 0)

        def add_block(grads: Head, words: Block) -> Head:
            tile = Head(hidden, *words.take((head.embedding, head.bias)))
            logits = tiling.logits(tile)
            probs = jnp.exp((logits - peak[:, None]) - log_sum[:, None])
            is_label = words.positions == labels[:, None]
            of_logits = (
                slope.log_sum_exp * probs + slope.log_prob * (is_label - probs) + slope.total
            )
            if tiling.softcap is not None:
                of_logits *= 1 - jnp.square(jnp.where(_is_banned(tile), 0, logits) / tiling.softcap)
            of_logits = jnp.where(counts & words.is_new, of_logits, 0)
            of_hidden = tiling.product(of_logits, tile.embedding, (1, 0), tile)
            of_words = tiling.product(of_logits, hidden, (0, 0), tile)
            of_bias = None
            if grads.bias is not None:
                of_bias = words.added(grads.bias, unit * of_logits.sum(axis=0))
            return Head(
                grads.hidden + of_hidden, words.added(grads.embedding, unit * of_words), of_bias
            )

        first = grads._replace(hidden=_full(hidden.shape, 0, head))
        last = over_blocks(len(head.embedding), tiling.block_size, add_block, first)
        return last._replace(hidden=tokens.added(grads.hidden, unit * last.hidden))

    zeros = jax.tree.map(lambda x: _full(x.shape, 0, head), head)
    grads = over_blocks(len(kept.labels), tiling.chunk_size, add_chunk, zeros)
    return trees.cast_like(grads, head), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def statistics(tiling: Tiling, head: Head, labels: jax.Array) -> Statistics:
    return _forward(tiling, head, labels)[0]


statistics.defvjp(_forward, _backward)
