"""`linear_cross_entropy` and `microbatched`, each against computing everything at once."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxaccum
from benchmarks.harness import race, table
from benchmarks.workloads import normal


def compare(work: str, ours: Any, plain: Any, *args: Any, rounds: int) -> list[Any]:
    """The ratios of time and of scratch memory, for the loss with its gradient."""
    compiled: dict[str, Any] = {
        name: jax.jit(jax.value_and_grad(fn)).lower(*args).compile()
        for name, fn in {"ours": ours, "plain": plain}.items()
    }
    ms = race({name: functools.partial(fn, *args) for name, fn in compiled.items()}, rounds)
    mib = {name: fn.memory_analysis().temp_size_in_bytes / 2**20 for name, fn in compiled.items()}
    return [work, ms["ours"] / ms["plain"], mib["ours"], mib["plain"]]


def head(tokens: int, width: int, vocabulary: int) -> list[Any]:
    def plain(head: Any, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(head[0] @ head[1].T, labels).mean()

    ours = lambda head, labels: jaxaccum.linear_cross_entropy(*head, labels)
    arrays = normal(tokens, width), normal(vocabulary, width, seed=1) / width**0.5
    labels = jax.random.randint(jax.random.key(0), (tokens,), 0, vocabulary)
    work = f"Head: {tokens:,} tokens, width {width}, {vocabulary:,} words"
    return compare(work, ours, plain, arrays, labels, rounds=3)


def log_probs(tokens: int, width: int, vocabulary: int) -> list[Any]:
    """Here the peer is `linear_cross_entropy`."""
    ours = lambda head, labels: jaxaccum.linear_log_probs(*head, labels).mean()
    peer = lambda head, labels: jaxaccum.linear_cross_entropy(*head, labels)
    arrays = normal(tokens, width), normal(vocabulary, width, seed=1) / width**0.5
    labels = jax.random.randint(jax.random.key(0), (tokens,), 0, vocabulary)
    return compare(f"linear_log_probs, width {width}", ours, peer, arrays, labels, rounds=5)[:2]


def encode(params: Any, tokens: jax.Array) -> jax.Array:
    """A transformer with MiniLM's sizes."""
    x = params["embedding"][tokens]
    for qkv, out, up, down in params["blocks"]:
        heads = jnp.split((x @ qkv).reshape(*tokens.shape, 36, 32), 3, axis=2)
        x = jax.nn.standardize(x + jax.nn.dot_product_attention(*heads).reshape(x.shape) @ out)
        x = jax.nn.standardize(x + jax.nn.gelu(x @ up) @ down)
    return x.mean(1)


def contrastive(rows: int, length: int, microbatch_size: int) -> list[Any]:
    def info_nce(encode: Any, params: Any, tokens: jax.Array) -> jax.Array:
        left, right = jnp.split(encode(params, tokens), 2)
        labels = jnp.arange(len(left))
        return optax.softmax_cross_entropy_with_integer_labels(left @ right.T, labels).mean()

    shapes = (384, 1152), (384, 384), (384, 1536), (1536, 384)
    blocks = [[normal(*shape, seed=seed) / 32 for shape in shapes] for seed in range(6)]
    params = {"embedding": normal(30522, 384), "blocks": blocks}
    tokens = jax.random.randint(jax.random.key(0), (rows, length), 0, 30522)
    split = jaxaccum.microbatched(encode, microbatch_size=microbatch_size)
    ours, plain = (functools.partial(info_nce, fn) for fn in (split, encode))
    work = f"Encoder: {rows} rows of {length} tokens, {microbatch_size} at a time"
    return compare(work, ours, plain, params, tokens, rounds=3)


def main() -> None:
    works = [
        functools.partial(head, 2048, 896, 32000),
        functools.partial(head, 2048, 256, 32000),
        functools.partial(contrastive, 128, 64, 4),
    ]
    header = ["Work", "Time / all at once", "Scratch MiB", "Scratch MiB, all at once"]
    table(header, (work() for work in works))
    table(["Work", "Time / linear_cross_entropy"], [log_probs(2048, 256, 32000)])
