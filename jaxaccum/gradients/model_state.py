"""Mutable model state, such as batch statistics and random streams, between micro-batches."""

import chex
import jax
import jax.numpy as jnp

from jaxaccum.base import trees
from jaxaccum.base.randomness import Keys
from jaxaccum.base.totals import Weight, weighted
from jaxaccum.base.trees import PyTree, Tree
from jaxaccum.parallel.layouts import Layout


def is_usable(new: PyTree, old: PyTree, weight: Weight, loss: chex.Numeric) -> jax.Array:
    """Whether rows may move the statistics: they have weight, and nothing became non-finite."""
    usable = jnp.isfinite(loss) & (weight > 0)
    for after, before in zip(jax.tree.leaves(new), jax.tree.leaves(old)):
        if trees.is_inexact(after):  # A constant such as an attention mask may be infinite.
            usable &= jnp.all(jnp.isfinite(after) | ~jnp.isfinite(before))
    return usable


def with_statistics_if(usable: jax.Array, new: Tree, old: PyTree) -> Tree:
    """Takes the new statistics only if `usable`. Counters and keys always move on."""
    return trees.map_inexact(lambda new, old: jnp.where(usable, new, old), new, old)


def split_streams(keys: Keys, layout: Layout) -> PyTree:
    """A state in which every replica but the first has its own keys. `merged` keeps the first's."""
    index = layout.index()
    pairs = zip(keys.arrays, keys.folded(index))
    return keys.rebuild([jnp.where(index == 0, key, own) for key, own in pairs])


def merged(state: Tree, weight: jax.Array, layout: Layout) -> Tree:
    """One state for all replicas: statistics by `weight`, the rest as the first replica has it."""
    leaves, rebuild = trees.pick(state)
    if not leaves:
        return state
    is_first = layout.index() == 0
    whole = layout.total(weight)
    share = jnp.where(whole > 0, weight / whole, is_first)

    def from_first(x: jax.Array) -> jax.Array:
        return layout.total(jnp.where(is_first, x, 0)).astype(x.dtype)

    def merge(x: jax.Array) -> jax.Array:
        if trees.is_key(x):
            data = from_first(jax.random.key_data(x))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        if not trees.is_inexact(x):
            return from_first(x)
        # Averaging differences leaves a value that the replicas agree on exactly as it is.
        base = from_first(x.astype(trees.widened(x)))
        change = jnp.where(x == base, 0, weighted(x - base, share))
        return (base + layout.total(change)).astype(x.dtype)

    return rebuild([merge(x) for x in leaves])
