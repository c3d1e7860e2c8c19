"""Adding in place gives `jax.grad`'s gradient, and does save the memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close
from random_programs import CARRIES, VIEWS, N, error_of, with_backward_scan

import jaxaccum

X = np.float32(np.random.default_rng(0).normal(size=(4, N)))


def assert_equals_jax_grad(use, w):
    loss_fn = lambda w, x: jnp.mean(x**2) * jnp.sum(jnp.sin(use(w)))
    grad_fn = jaxaccum.value_and_grad(loss_fn, microbatch_size=2, weight_fn=len)
    assert_close(jax.jit(grad_fn)(w, X), jax.jit(jax.value_and_grad(loss_fn))(w, X))


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.sweep
def test_a_random_program(seed):
    assert error_of(seed) < 1e-4


def _with_constants(a, b):
    return jax.lax.scan(lambda h, _: (jnp.tanh(h * a) * b, None), jnp.ones((N, N)), length=2)[0]


USES = {
    **VIEWS,
    "tied in jit": lambda w: jax.jit(lambda a, b: a * b)(w, w + 1),
    "tied in checkpoint": lambda w: jax.checkpoint(lambda a, b: a * b)(w, w),
    "tied in scan": lambda w: jax.lax.scan(lambda c, r: (c, r[0] * r[1]), 0, (w, w))[1],
    "scanned and constant": lambda w: jax.lax.scan(lambda c, r: (c, w @ r), 0, w)[1],
    "scanned after a value": lambda w: jax.lax.map(lambda r: r[0] * jnp.exp(r[1]), (jnp.cos(w), w)),
    "constant after a value": lambda w: _with_constants(jnp.cos(w), w),
    "scanned in no passes": lambda w: jax.lax.map(lambda r: r * w, w[:0]),
    "made complex": lambda w: jnp.abs(w * (1 + 2j)),
    "unused": lambda w: jnp.ones(2),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.sweep
def test_one_use_of_a_parameter(use):
    assert_equals_jax_grad(USES[use], X[:N])


@pytest.mark.parametrize("carry", CARRIES)
@pytest.mark.sweep
def test_a_carry_is_taken_for_a_sum_only_if_it_is_one(carry):
    product = with_backward_scan(CARRIES[carry], reverse=False)
    grad_fn = jaxaccum.value_and_grad(lambda w, x: jnp.sin(product(x, w)).sum(), microbatch_size=N)
    expected = jax.grad(lambda w: jnp.sin(product(X[1:], w)).sum())
    assert_close(jax.jit(grad_fn)(X[:N], X[1:])[1], jax.jit(expected)(X[:N]))


def blocks(h, stack):
    return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), h, stack)[0]


def chunks(h, stack):
    return jax.lax.map(lambda row: blocks(row[None], stack), h)


MODELS = {
    "scanned": blocks,
    "in jit": jax.jit(blocks),
    "in checkpoint": jax.checkpoint(blocks),
    "nested scans": lambda h, stack: jax.lax.scan(
        lambda h, group: (jax.checkpoint(blocks)(h, group), None), h, stack.reshape(32, 2, 64, 64)
    )[0],
    "closed over by a scan": chunks,
    "indexed in a loop": lambda h, stack: jax.lax.fori_loop(
        0, 64, jax.checkpoint(lambda i, h: jnp.tanh(h @ stack[i])), h
    ),
    "looked up": lambda h, stack: h @ stack[jnp.arange(2) * h.argmax() % 64],
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.on_cpu
@pytest.mark.sweep
def test_no_whole_gradient_is_held(model):
    stack, x = jnp.ones((64, 64, 64)), jnp.ones((4, 2, 64))
    loss_fn = lambda stack, x: jnp.mean(MODELS[model](x[0], stack) ** 2)
    grad_fn = jax.jit(jaxaccum.value_and_grad(loss_fn, microbatch_size=1, weight_fn=jnp.sum))
    scratch = grad_fn.lower(stack, x).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 0.4 * stack.nbytes
