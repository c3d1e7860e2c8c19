"""Stochastic rounding to bfloat16.

Rounded to the nearest, a bfloat16 sum stops growing once a term is below 1/512 of it. Rounded up
with the probability that the dropped digits give, it is right on average at any length.

The noise is a hash of a seed and of each element's position. XLA fuses that into the addition,
where it would keep the bits from `jax.random` as an array of their own.
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np

_LOW_BITS = np.uint32(0xFFFF)  # Those of a float32 that a bfloat16 lacks.


@jax.jit  # These three are traced and lowered once for each shape, and not for each leaf.
def mixed(seed: chex.Numeric, *numbers: chex.Numeric) -> jax.Array:
    """A hash of the integers, in which every bit depends on all of theirs."""
    bits = jnp.asarray(seed).astype(jnp.uint32)
    for number in numbers:
        # The constants are the golden ratio's and those of MurmurHash3's last step.
        bits += (jnp.asarray(number).astype(jnp.uint32) + 1) * np.uint32(0x9E3779B9)
        bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    return bits


@jax.jit
def to_bfloat16(x: jax.Array, seed: jax.Array) -> jax.Array:
    """Rounds float32 values up or down at random. One that bfloat16 can hold stays as it is."""
    plain = jax.lax.stop_gradient(x)
    return _with_slope_of(x, _cut_off(plain, _noise(x.shape, seed) & _LOW_BITS))


@jax.jit
def update_for(param: jax.Array, update: jax.Array, seed: jax.Array) -> jax.Array:
    """A bfloat16 update whose sum with a bfloat16 `param` is `param + update` on average.

    That sum is rounded to the nearest, and not every difference of two bfloat16 numbers is one
    itself. So this finds two updates whose rounded sums enclose the target, and draws between them.
    """
    old, wanted = jax.lax.stop_gradient((param.astype(jnp.float32), update))
    down = _floor(_floor(old + wanted) - old)
    up = -_floor(_floor(-old - wanted) + old)
    # XLA would drop a cast to bfloat16 and back.
    least, most = (jax.lax.reduce_precision(old + x, 8, 7) - old for x in (down, up))
    uniform = (_noise(update.shape, seed) >> 8).astype(jnp.float32) * 2.0**-24
    return _with_slope_of(update, jnp.where(uniform * (most - least) < wanted - least, up, down))


def _noise(shape: tuple[int, ...], seed: jax.Array) -> jax.Array:
    positions = jnp.uint32(0)
    for axis, length in enumerate(shape):
        along = jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
        positions = positions * np.uint32(length) + along
    return mixed(seed, positions)


def _cut_off(x: jax.Array, carry: jax.Array) -> jax.Array:
    """Adds `carry` to the digits that bfloat16 lacks, away from zero, and then drops them."""
    bits = jax.lax.bitcast_convert_type(x, jnp.uint32) + carry
    return jax.lax.bitcast_convert_type(bits & ~_LOW_BITS, jnp.float32)


def _floor(x: jax.Array) -> jax.Array:
    return _cut_off(x, jnp.where(x < 0, _LOW_BITS, np.uint32(0)))


def _with_slope_of(x: jax.Array, rounded: jax.Array) -> jax.Array:
    """`rounded` as bfloat16, with the derivative of `x`, and with its NaN and infinities."""
    zero = x - jax.lax.stop_gradient(x)
    return jnp.where(jnp.isfinite(x), rounded + zero, x).astype(jnp.bfloat16)
