"""The language models that `chips/` compiles and `gpu.py` trains, and their set-ups."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxaccum

Tree = dict[str, Any]
HEAD_WIDTH = 64


def size_of(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def count_tokens(batch: Tree) -> jax.Array:
    return batch["mask"].sum()


@dataclasses.dataclass(frozen=True)
class Decoder:
    """A language model with a tied embedding and rematerialised blocks, scanned or unrolled.

    The defaults give the reference decoder: 527 million float32 parameters and 2,048 tokens. It
    casts the operands of its products to `half` itself.
    """

    half: Any
    dtype: Any = jnp.float32
    scanned: bool = True
    rematerialised: bool = True
    lora_rank: int = 0
    vocabulary: int = 151936
    width: int = 896
    inner: int = 4864
    depth: int = 24
    tokens: int = 2048

    @property
    def _shapes(self) -> dict[str, tuple[int, int]]:
        width, inner = self.width, self.inner
        return {
            "gains": (2, width),
            "qkv": (width, 3 * width),
            "out": (width, width),
            "gate": (width, inner),
            "up": (width, inner),
            "down": (inner, width),
        }

    @property
    def params(self) -> Tree:
        shapes = self._shapes
        stack = (self.depth,) if self.scanned else ()
        block: Tree = {
            name: jax.ShapeDtypeStruct(stack + s, self.dtype) for name, s in shapes.items()
        }
        for name in shapes.keys() - {"gains"} if self.lora_rank else ():
            rows, columns = shapes[name]
            factors = (rows, self.lora_rank), (self.lora_rank, columns)
            block[f"lora_{name}"] = [jax.ShapeDtypeStruct(stack + s, jnp.float32) for s in factors]
        return {
            "embedding": jax.ShapeDtypeStruct((self.vocabulary, self.width), self.dtype),
            "blocks": block if self.scanned else [block] * self.depth,
        }

    def batch(self, rows: int) -> Tree:
        ids = jax.ShapeDtypeStruct((rows, self.tokens), jnp.int32)
        return {"tokens": ids, "labels": ids, "mask": jax.ShapeDtypeStruct(ids.shape, jnp.float32)}

    def hidden(self, params: Tree, tokens: jax.Array) -> jax.Array:
        """The last block's output for each token."""
        block = jax.checkpoint(self._block) if self.rematerialised else self._block
        x = params["embedding"][tokens].astype(jnp.float32)
        if self.scanned:
            x, _ = jax.lax.scan(lambda x, layer: (block(x, layer), None), x, params["blocks"])
        else:
            for layer in params["blocks"]:
                x = block(x, layer)
        return x.astype(self.half)

    def plain_loss(self, params: Tree, batch: Tree) -> jax.Array:
        """The mean cross entropy, from all logits at once."""
        hidden = self.hidden(params, batch["tokens"])
        return self.plain_head(hidden, params["embedding"], batch["labels"], batch["mask"])

    def recomputed_loss(self, params: Tree, batch: Tree) -> jax.Array:
        """The same loss, of the model without its checkpoints, under `recompute`."""
        return jaxaccum.recompute(unedited(self).plain_loss)(params, batch)

    def tiled_loss(self, params: Tree, batch: Tree) -> jax.Array:
        """The same loss, from `linear_cross_entropy`."""
        hidden = self.hidden(params, batch["tokens"])
        return self.tiled_head(hidden, params["embedding"], batch["labels"], batch["mask"])

    def dpo_loss(self, params: Tree, batch: Tree) -> jax.Array:
        """Of one pair, whose two rows come with the reference model's log-probabilities."""
        hidden = self.hidden(params, batch["tokens"])
        own = jaxaccum.linear_log_probs(hidden, params["embedding"], batch["labels"]).sum(1)
        chosen, rejected = own - batch["reference"]
        return -jax.nn.log_sigmoid(0.1 * (chosen - rejected))

    def tiled_head(
        self, hidden: jax.Array, embedding: jax.Array, labels: jax.Array, mask: jax.Array
    ) -> jax.Array:
        return jaxaccum.linear_cross_entropy(hidden, embedding, labels, weights=mask)

    def plain_head(
        self, hidden: jax.Array, embedding: jax.Array, labels: jax.Array, mask: jax.Array
    ) -> jax.Array:
        logits = (hidden.astype(self.half) @ embedding.astype(self.half).T).astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return jnp.sum(losses * mask) / mask.sum()

    def _normalised(self, x: jax.Array, gain: jax.Array | int) -> jax.Array:
        mean_square = jnp.mean(x * x, -1, keepdims=True)
        return (x * jax.lax.rsqrt(mean_square + 1e-5) * gain).astype(self.half)

    def _attention(self, heads: jax.Array) -> jax.Array:
        queries, keys, values = jnp.moveaxis(
            heads.reshape(*heads.shape[:2], 3, -1, HEAD_WIDTH), 2, 0
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys).astype(jnp.float32)
        scores = jnp.where(jnp.tri(self.tokens, dtype=bool), scores / HEAD_WIDTH**0.5, -1e9)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(self.half), values)

    def _block(self, x: jax.Array, layer: Tree) -> jax.Array:
        def project(x: jax.Array, name: str) -> jax.Array:
            y = x @ layer[name].astype(self.half)
            if self.lora_rank:
                down, up = (factor.astype(self.half) for factor in layer[f"lora_{name}"])
                y += x @ down @ up
            return y

        heads = project(self._normalised(x, layer["gains"][0]), "qkv")
        x += project(self._attention(heads).reshape(*x.shape[:2], -1), "out")
        h = self._normalised(x, layer["gains"][1])
        return x + project(jax.nn.silu(project(h, "gate")) * project(h, "up"), "down")


@dataclasses.dataclass(frozen=True)
class Qwen(Decoder):
    """Of Qwen3-0.6B's shape, with grouped heads, rotary positions and JAX's own attention."""

    width: int = 1024
    inner: int = 3072
    depth: int = 28
    heads: int = 16
    key_heads: int = 8
    head_width: int = 128
    implementation: Any = None  # That of `jax.nn.dot_product_attention`.

    @property
    def _shapes(self) -> dict[str, tuple[int, int]]:
        return super()._shapes | {
            "qkv": (self.width, (self.heads + 2 * self.key_heads) * self.head_width),
            "out": (self.heads * self.head_width, self.width),
        }

    def _attention(self, heads: jax.Array) -> jax.Array:
        heads = heads.reshape(*heads.shape[:2], -1, self.head_width)
        queries, keys, values = jnp.split(heads, [self.heads, self.heads + self.key_heads], axis=2)
        half = self.head_width // 2
        angles = jnp.arange(self.tokens)[:, None, None] * 1e6 ** (-jnp.arange(half) / half)
        cos, sin = jnp.cos(angles), jnp.sin(angles)

        def rotated(x: jax.Array) -> jax.Array:
            a, b = jnp.split(self._normalised(x.astype(jnp.float32), 1), 2, axis=-1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(self.half)

        return jax.nn.dot_product_attention(
            rotated(queries),
            rotated(keys),
            values,
            is_causal=True,
            implementation=self.implementation,
        )


def unedited(model: Decoder) -> Decoder:
    """As a model library has it, with nothing in it to save memory."""
    return dataclasses.replace(model, rematerialised=False)


def autocast_loss(model: Decoder, half: Any) -> Callable[..., jax.Array]:
    """The tiled loss under `autocast`, with a model that casts nothing itself."""
    return jaxaccum.autocast(dataclasses.replace(model, half=jnp.float32).tiled_loss, half)


def engine_for(model: Decoder, tx: Any, head: Any = None, **options: Any) -> jaxaccum.Engine:
    """An Engine with token weights, and by default the tiled loss."""
    return jaxaccum.Engine(
        lambda params, tokens: (model.hidden(params, tokens), params["embedding"]),
        tx,
        head or model.tiled_head,
        batch_fn=lambda batch: (batch["tokens"], (batch["labels"], batch["mask"])),
        weight_fn=count_tokens,
        **options,
    )


def unrolled(half: Any) -> Decoder:
    """A shallow, wide decoder with 258 million bfloat16 parameters, each layer's apart."""
    sizes = {"vocabulary": 32000, "width": 2048, "inner": 5120, "depth": 4, "tokens": 1024}
    return Decoder(half, jnp.bfloat16, scanned=False, **sizes)


def with_lora(half: Any) -> Decoder:
    """Three billion parameters in half precision, with float32 adapters on every projection."""
    return Decoder(half, half, lora_rank=16, width=2048, inner=11008, depth=32)


def eight_billion(half: Any, *, scanned: bool) -> Decoder:
    """Of Qwen3-8B's widths, with float32 adapters on every projection."""
    sizes = {"width": 4096, "inner": 12288, "depth": 34}
    return unedited(Decoder(half, half, scanned=scanned, lora_rank=16, **sizes))


def keeping_activations() -> Decoder:
    """A float32 decoder of GPT-2's size, whose activations are not rematerialised."""
    sizes = {"vocabulary": 50257, "width": 768, "inner": 2048, "depth": 12, "tokens": 1024}
    return Decoder(jnp.float32, rematerialised=False, **sizes)


def smollm2_1_7b(half: Any) -> Decoder:
    """The shape of SmolLM2-1.7B, with bfloat16 parameters."""
    sizes = {"vocabulary": 49152, "width": 2048, "inner": 8192, "depth": 24, "tokens": 1024}
    return Decoder(half, jnp.bfloat16, **sizes)
