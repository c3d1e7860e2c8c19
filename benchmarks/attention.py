"""Attention and its gradient under `recompute`, beside a checkpointed loop over query tiles."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxaccum
from benchmarks.harness import race, table

TOKENS, HEADS, WIDTH, QUERIES_PER_TILE = 8192, 4, 64, 512

# Each takes the positions of the queries and of the keys, and the number of each token's text.
Mask = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
MASKS: dict[str, Mask] = {
    "Causal": lambda q, k, texts: q >= k,
    "Packed texts of 500 tokens": lambda q, k, texts: (q >= k) & (texts[q] == texts[k]),
    "A window of 300": lambda q, k, texts: (q >= k) & (q - k < 300),
}


def attention(
    mask: Mask, first: Any, queries: jax.Array, keys: Any, values: Any, texts: Any
) -> Any:
    allowed = mask(first + jnp.arange(queries.shape[1])[:, None], jnp.arange(TOKENS), texts)
    scores = jnp.einsum("hqd,hkd->hqk", queries, keys) / WIDTH**0.5
    return jax.nn.softmax(jnp.where(allowed, scores, -1e9)) @ values


def runners(mask: Mask) -> dict[str, Callable[[], Any]]:
    def unedited(arrays: Any, texts: jax.Array) -> jax.Array:
        return jnp.sin(attention(mask, 0, *arrays, texts)).sum()

    def in_a_loop(arrays: Any, texts: jax.Array) -> jax.Array:
        tiles = arrays[0].reshape(HEADS, -1, QUERIES_PER_TILE, WIDTH).swapaxes(0, 1)
        of_tile = jax.checkpoint(lambda x: attention(mask, *x, *arrays[1:], texts))
        return jnp.sin(jax.lax.map(of_tile, (jnp.arange(0, TOKENS, QUERIES_PER_TILE), tiles))).sum()

    arrays = tuple(jax.random.normal(jax.random.key(0), (3, HEADS, TOKENS, WIDTH)))
    losses = {"recompute": jaxaccum.recompute(unedited), "loop": in_a_loop}
    steps = {name: jax.jit(jax.value_and_grad(fn)) for name, fn in losses.items()}
    texts = np.arange(TOKENS) // 500
    return {name: lambda step=step: step(arrays, texts) for name, step in steps.items()}


def main() -> None:
    times = ((name, race(runners(mask), rounds=3)) for name, mask in MASKS.items())
    rows = ([name, ms["recompute"] / ms["loop"]] for name, ms in times)
    table(["The mask", "Time / a loop over tiles of queries"], rows)
