"""A step of one's own, a fused step and the Engine close their windows alike."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import apply, assert_identical

import jaxaccum

# With these, the gradient and its sums are exact, so that only the closing can differ.
ROWS = np.float32(np.random.default_rng(0).integers(-8, 8, (4, 1, 512)))


def own_step(tx, start, wrap):
    def step(w, state, x):
        return apply(tx, w, state, jax.grad(lambda w: jnp.sum(w * x))(w))

    step, carry = jax.jit(wrap(step)), (start, tx.init(start))
    for x in ROWS:
        carry = step(*carry, x)
    return carry[0]


@pytest.mark.parametrize(
    "optimizer", [optax.sgd(0.1234567), optax.adamw(0.01)], ids=["sgd", "adam"]
)
@pytest.mark.parametrize("buffer_dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.sweep
def test_all_three_give_the_same_bits(optimizer, buffer_dtype):
    tx, start = (
        jaxaccum.GradientAccumulation(optimizer, 2, buffer_dtype=buffer_dtype),
        jnp.ones(512),
    )
    plain = own_step(tx, start, lambda step: step)
    assert_identical(own_step(tx, start, jaxaccum.fuse), plain)
    engine = jaxaccum.Engine(jnp.multiply, tx, lambda y: y.sum(1).mean())
    state, _ = engine.fit(engine.init(start), [(x, None) for x in ROWS], progress=False)
    assert_identical(state.params, plain)
    assert (plain != start).mean() > 0.9


@pytest.mark.slow
def test_the_updates_of_a_bfloat16_buffer_are_right_on_average():
    tx = jaxaccum.GradientAccumulation(optax.sgd(0.1234567), 2, buffer_dtype=jnp.bfloat16)
    engine = jaxaccum.Engine(jnp.multiply, tx, lambda y: y.sum(1).mean())
    batches = [(np.ones((1, 2**16), np.float32), None)] * 2
    state, _ = engine.fit(engine.init(jnp.zeros(2**16)), batches, progress=False)
    # The nearest bfloat16 number is 8e-5 away.
    assert np.float64(state.params).mean() == pytest.approx(-0.1234567, abs=5e-6)
