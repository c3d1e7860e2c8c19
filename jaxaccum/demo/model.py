"""A small causal transformer and its loss, in plain JAX so that it runs beside any Flax."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxaccum.demo.text import PADDING, VOCABULARY

HEADS = 4
Params = dict[str, Any]


def new_params(*, width: int = 128, layers: int = 2, length: int = 64) -> Params:
    seeds = itertools.count()

    def matrix(rows: int, columns: int, inputs: int = width) -> jax.Array:
        return jax.random.normal(jax.random.key(next(seeds)), (rows, columns)) / inputs**0.5

    def block() -> Params:
        return {
            "attention_gain": jnp.ones(width),
            "qkv": matrix(width, 3 * width),
            "out": matrix(width, width),
            "mlp_gain": jnp.ones(width),
            "up": matrix(width, 4 * width),
            "down": matrix(4 * width, width, inputs=4 * width),
        }

    return {
        "words": matrix(VOCABULARY, width),
        "positions": matrix(length, width),
        "blocks": [block() for _ in range(layers)],
        "gain": jnp.ones(width),
    }


def logits(params: Params, tokens: jax.Array) -> jax.Array:
    x = params["words"][tokens] + params["positions"][: tokens.shape[1]]
    for block in params["blocks"]:
        x += _attention(block, _normalised(x, block["attention_gain"]))
        x += jax.nn.gelu(_normalised(x, block["mlp_gain"]) @ block["up"]) @ block["down"]
    return _normalised(x, params["gain"]) @ params["words"].T


def _normalised(x: jax.Array, gain: jax.Array) -> jax.Array:
    return jax.nn.standardize(x) * gain


def _attention(block: Params, x: jax.Array) -> jax.Array:
    heads = (x @ block["qkv"]).reshape(*x.shape[:2], 3 * HEADS, -1)
    mixed = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
    return mixed.reshape(x.shape) @ block["out"]


def count_tokens(batch: Any) -> Any:
    return (batch[:, 1:] != PADDING).sum()


def mean_token_loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return losses.mean(where=targets != PADDING)


def loss_fn(params: Params, batch: Any) -> jax.Array:
    return mean_token_loss(logits(params, batch[:, :-1]), batch[:, 1:])
