"""The step of the notebook that fine-tunes a chat model, for models of the Hub's sizes."""

import importlib
import tempfile

import jax
import jax.numpy as jnp

from benchmarks.decoders import size_of
from chips.compilers import Chip, compile_traced, on_one
from tests.chat_job import recipes

# The width, the inner width, the layers and the heads of each size of Qwen3.
QWEN3 = {
    "0.6B": (1024, 3072, 28, 16),
    "1.7B": (2048, 6144, 28, 16),
    "4B": (2560, 9728, 36, 32),
    "8B": (4096, 12288, 36, 32),
    "14B": (5120, 17408, 40, 40),
}


def need(chip: Chip, size: str, way: str, rank: int = 16) -> int | None:
    """For 2,048 tokens. It is None if the weights and their state alone do not fit."""
    width, inner, depth, heads = QWEN3[size]
    config = importlib.import_module("transformers").Qwen3Config(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        num_key_value_heads=8,
        tie_word_embeddings=width < 4096,
    )
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        job = recipes(NAME=folder, WAY=way, HALF=chip.half, RANK=rank)

    def read(name: str) -> jax.Array:
        variable = job["variables"][name.split(".", 3)[-1] if ".layers." in name else name]
        zeros, shape = jnp.zeros(variable.shape, jnp.bfloat16), variable.shape
        if "proj" in name:
            return zeros.reshape((-1, shape[-1]) if "o_proj" in name else (shape[0], -1)).T
        return zeros.T if name == "lm_head" else zeros

    job["read"] = read
    trained, base = (jax.eval_shape(job[name]) for name in ("untrained", "frozen_base"))
    rows = jax.ShapeDtypeStruct((1, 2048, 3), jnp.int32)
    args = on_one(chip, (trained, jax.eval_shape(job["tx"].init, trained), base, rows))
    if size_of(args) > chip.memory:
        return None
    return compile_traced(chip, job["train_step"].trace(*args)).total
