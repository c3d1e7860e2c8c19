"""`autocast` on real blocks. The yardstick is float32 with only the products' operands rounded."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import relative_error

from jaxaccum import autocast

POSITIONS, WIDTH = 4096, 16
QUERIES = np.arange(POSITIONS - 1, 0, -32)  # Only these attend, to keep the tests quick.
halves = pytest.mark.parametrize("half", ["float16", "bfloat16"])


def rounded(half, x):
    """Rounds the value and not its gradient."""
    info = jnp.finfo(half)
    return x + jax.lax.stop_gradient(jax.lax.reduce_precision(x, 8, info.nmant) - x)


def as_it_is(x):
    return x


def attend(r, queries, keys, values):
    queries, keys, values = (x.reshape(POSITIONS, 2, -1) for x in (queries, keys, values))
    scores = jnp.einsum("qhd,khd->hqk", r(queries[QUERIES]), r(keys)) / 8**0.5
    scores += jnp.where(np.arange(POSITIONS) <= QUERIES[:, None], 0, -1e9)
    return jnp.einsum("hqk,khd->qhd", r(jax.nn.softmax(scores)), r(values)).reshape(-1, WIDTH)


def llama(r, w, x):
    def normalised(x):
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)

    angles = jnp.arange(POSITIONS * 1.0)[:, None] @ (1e4 ** -(jnp.arange(8) / 8))[None]

    def rotated(x):
        a, b = jnp.split(x, 2, -1)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return jnp.hstack([a * cos - b * sin, b * cos + a * sin])

    queries, keys, values = (r(normalised(x)) @ r(w[i]) for i in range(3))
    mixed = r(attend(r, rotated(queries), rotated(keys), values)) @ r(w[3])
    h = r(normalised(x[QUERIES] + mixed))
    return mixed + r(jax.nn.silu(h @ r(w[4])) * (h @ r(w[5]))) @ r(w[6])


def gpt2(r, w, x):
    heads = (r(jax.nn.standardize(x)) @ r(w[i]) + w[7, i] for i in range(3))
    mixed = r(attend(r, *heads)) @ r(w[3])
    h = jax.nn.standardize(x[QUERIES] + mixed)
    return mixed + r(jax.nn.gelu(r(h) @ r(w[4]) + w[7, 4])) @ r(w[5])


def gru(r, w, x):
    def step(h, x):
        # The bias saturates the gate, so that the state remembers for a long time.
        keep = jax.nn.sigmoid(r(x) @ r(w[0]) + r(h) @ r(w[1]) + 5)
        reset = jax.nn.sigmoid(r(x) @ r(w[2]) + r(h) @ r(w[3]))
        new = jnp.tanh(r(x) @ r(w[4]) + r(reset * h) @ r(w[5] / 4))
        change = (1 - keep) * (new - h)
        return h + change, r(change) @ r(w[6])

    return jax.lax.scan(step, jnp.zeros((1, WIDTH)), jax.nn.standardize(x)[:, None])[1]


def experts(r, w, x):
    gates = jax.nn.softmax(r(jax.nn.standardize(x)) @ r(w[0, :, :4]))
    best, chosen = jax.lax.top_k(gates, 2)
    each = jnp.einsum("td,edf->tef", r(x), r(w[1:5]))
    outputs = jnp.take_along_axis(jax.nn.silu(each), chosen[..., None], axis=1)
    return r((outputs * best[..., None]).sum(1)) @ r(w[5])


def convolutional(r, w, x):
    def convolve(x, kernel):
        numbers = "NWC", "WIO", "NWC"
        return jax.lax.conv_general_dilated(r(x), r(kernel), (1,), "SAME", None, None, numbers)

    h = jax.nn.standardize(convolve(x.reshape(4, -1, WIDTH), w[:3]), axis=(0, 1))
    return convolve(jax.nn.relu(h * w[7, 0] + w[7, 1]), w[3:6])


@functools.cache
def inputs(rows=POSITIONS):
    rng = np.random.default_rng(0)
    w, x = rng.normal(size=(8, WIDTH, WIDTH)) / 2, rng.normal(size=(rows, WIDTH))
    return np.float32(w), np.float32(x)


def outputs_and_gradient(fn, w, x):
    def both(w, x):
        outputs, pullback = jax.vjp(lambda w: fn(w, x), w)
        # A slope of this size is what a loss scale would settle on.
        slope = jnp.cos(jnp.arange(outputs.size)).reshape(outputs.shape) / abs(outputs).max()
        return outputs, pullback(slope)[0]

    return jax.jit(both)(w, x)


@functools.cache
def in_float32(block):
    w, x = inputs()
    return outputs_and_gradient(functools.partial(block, as_it_is), w, 300 * x)


def assert_near_the_yardstick(program, half, w, x, exact):
    ours = outputs_and_gradient(autocast(functools.partial(program, as_it_is), half), w, x)
    yardstick = functools.partial(program, functools.partial(rounded, half))
    for found, allowed, right in zip(ours, outputs_and_gradient(yardstick, w, x), exact):
        limit = 2.5 * max(relative_error(allowed, right), float(jnp.finfo(half).eps) / 2)
        assert 0 < relative_error(found, right) < limit


@halves
@pytest.mark.parametrize("block", [llama, gpt2, gru, experts, convolutional])
@pytest.mark.sweep
def test_a_block_at_4096_positions_with_large_activations(block, half):
    w, x = inputs()
    assert_near_the_yardstick(block, half, w, 300 * x, in_float32(block))


STEPS = [
    lambda a, b: (1 - jax.nn.sigmoid(a + 6)) * b * 100,
    lambda a, b: (1 - jnp.tanh(a + 3)) * 10,
    lambda a, b: (300 * a) * (300 * b) / 1e5,
    lambda a, b: jax.nn.silu(a + jnp.where(np.arange(WIDTH) % 3, 0, -1e9)),
    lambda a, b: jax.nn.gelu(a, approximate=False) * b,
    lambda a, b: jnp.tanh(a * 1e-7) * 1e7,
    lambda a, b: (a + 3e4) * 4 - 12e4,
    lambda a, b: jax.nn.softplus(a) - b[::-1],
    lambda a, b: a / (1 + b**2),
]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sweep
def test_random_element_wise_programs_between_products(seed):
    def program(r, w, x):
        rng = np.random.default_rng(seed)
        values = [r(x) @ r(w[0] / 2), r(x) @ r(w[1] / 2)]
        for step in rng.choice(len(STEPS), 3, replace=False):
            values.append(STEPS[step](values[rng.integers(len(values))], values[rng.integers(2)]))
        return sum(r(value) @ r(w[2 + i]) for i, value in enumerate(values[2:]))

    exact = outputs_and_gradient(functools.partial(program, as_it_is), *inputs(256))
    assert_near_the_yardstick(program, ["float16", "bfloat16"][seed % 2], *inputs(256), exact)


def test_rotary_angles_keep_their_positions():
    cosines = autocast(lambda at: jnp.cos(at[:, None] @ jnp.ones(1)[None, :]), "bfloat16")
    np.testing.assert_allclose(cosines(jnp.array([256.0, 257.0]))[:, 0], np.cos([256, 257]), 1e-5)


@pytest.mark.parametrize("level", [5.0, 7.0])
def test_a_saturated_gate_keeps_its_gradient(level):
    def loss_fn(u):
        x = jnp.ones((4, 4))
        return jnp.sum(((1 - jax.nn.sigmoid(x @ u)) * x) @ x)

    u = jnp.full((4, 4), level / 4)
    half, full = (
        jax.jit(jax.value_and_grad(f))(u) for f in (autocast(loss_fn, "bfloat16"), loss_fn)
    )
    assert all(relative_error(a, b) < 0.03 for a, b in zip(half, full))


def test_attention_scores_beyond_float16s_range():
    heads = np.float32(np.random.default_rng(0).integers(100, 200, size=(1, 8, 2, 16)))
    fn = lambda x: jax.nn.dot_product_attention(x, x, x)
    assert relative_error(jax.jit(autocast(fn, "float16"))(heads), jax.jit(fn)(heads)) < 1e-3


@pytest.mark.slow
def test_an_unrolled_loop_sums_its_weights_gradient_in_float32():
    def loss_fn(w):
        return sum((jnp.ones((1, 2)) @ w).sum() for _ in range(300))

    assert (jax.grad(autocast(loss_fn, "bfloat16"))(jnp.ones((2, 2))) == 300).all()
