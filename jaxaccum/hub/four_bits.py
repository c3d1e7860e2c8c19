"""NF4: each block of 64 weights as its largest magnitude, and each weight as one of 16 levels."""

import statistics

import jax
import jax.numpy as jnp
import numpy as np

BLOCK = 64
Packed = dict[str, jax.Array]  # Two "codes" in each byte, and one of the "scales" for each block.


def _levels() -> np.ndarray:
    """Quantiles of a normal distribution, with an exact zero, as the QLoRA paper has them."""
    quantile, outermost = np.vectorize(statistics.NormalDist().inv_cdf), 1 - (1 / 30 + 1 / 32) / 2
    above, below = (quantile(np.linspace(0.5, outermost, count)) for count in (9, 8))
    return np.concatenate([-below[:0:-1], above]).astype(np.float32) / np.float32(above[-1])


_LEVELS = _levels()


def packed(weight: jax.Array) -> Packed:
    """The last axis must be a multiple of the block."""
    blocks = weight.reshape(*weight.shape[:-1], -1, BLOCK).astype(jnp.float32)
    scales = abs(blocks).max(-1, keepdims=True)
    shares = blocks / jnp.where(scales == 0, 1, scales)
    codes = sum((shares > bound).astype(jnp.uint8) for bound in (_LEVELS[1:] + _LEVELS[:-1]) / 2)
    first, second = jnp.split(codes, 2, axis=-1)
    return {"codes": first << 4 | second, "scales": scales.astype(weight.dtype)}


def unpacked(weight: Packed | jax.Array) -> jax.Array:
    if not isinstance(weight, dict):
        return weight
    codes, scales = weight["codes"], weight["scales"]
    levels = jnp.asarray(_LEVELS)[jnp.concatenate([codes >> 4, codes & 15], axis=-1)]
    return jax.lax.collapse((levels * scales).astype(scales.dtype), codes.ndim - 2)
