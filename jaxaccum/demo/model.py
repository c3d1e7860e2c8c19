"""A small causal transformer and its loss."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxaccum.demo.text import PADDING, VOCABULARY

HEADS = 4


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            HEADS, width, use_bias=False, decode=False, keep_rngs=False, rngs=rngs
        )
        self.mlp_norm = nnx.LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(
            self.attention_norm(x), mask=jnp.tri(x.shape[1], dtype=bool)[None, None]
        )
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(self, *, width: int = 128, layers: int = 2, length: int = 64) -> None:
        rngs = nnx.Rngs(0)
        self.words = nnx.Embed(VOCABULARY, width, rngs=rngs)
        self.positions = nnx.Embed(length, width, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(width, rngs) for _ in range(layers)))
        self.norm = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.words(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        return self.words.attend(self.norm(self.blocks(x)))


def count_tokens(batch: Any) -> Any:
    return (batch[:, 1:] != PADDING).sum()


def mean_token_loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return losses.mean(where=targets != PADDING)


def as_function(model: Transformer) -> tuple[Callable[[Any, Any], jax.Array], Any]:
    """The model as `loss_fn(params, batch)`, and its parameters."""
    graphdef, params = nnx.split(model)

    def loss_fn(params: Any, batch: Any) -> jax.Array:
        return mean_token_loss(nnx.merge(graphdef, params)(batch[:, :-1]), batch[:, 1:])

    return loss_fn, params
