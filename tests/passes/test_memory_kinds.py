"""Functions whose large arrays no single loop over tiles can serve. `recompute` still saves."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import relative_error

from jaxaccum import recompute

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def banned_words(w, x, labels):
    logits = x @ w
    return cross_entropy(logits.at[:, -w.shape[1] // 40 :].set(-1e9), labels).mean()


def with_a_margin(w, x, labels):
    return cross_entropy((x @ w).at[jnp.arange(len(x)), labels].add(-0.3), labels).mean()


def emitted_by_a_scan(w, x, labels):
    def step(h, x):
        h = jnp.tanh(h @ w[:, : len(w)] + x)
        return h, jax.jit(jnp.dot)(h, w) + w[0]

    _, logits = jax.lax.scan(step, jnp.zeros((4, len(w))), x.reshape(-1, 4, len(w)))
    return cross_entropy(logits, labels.reshape(-1, 4)).mean()


def state_space(w, x, labels):
    u, b, c = jnp.tanh(x @ w[:, ::16]), x @ w[:, :16], x @ w[:, 16:32]
    steps = jax.nn.softplus(u)
    decays = jnp.exp(-steps[..., None] * jnp.arange(1.0, 17))
    inputs = jnp.einsum("td,tn->tdn", steps * u, b)

    def step(h, entries):
        decay, given, c = entries
        h = decay * h + given
        return h, h @ c

    return jnp.mean(jax.lax.scan(step, jnp.zeros_like(inputs[0]), (decays, inputs, c))[1] ** 2)


def both_ways(w, x, labels):
    scores, own = (x @ w[:, : len(w)]) @ jnp.tanh(x).T, jnp.arange(len(x))
    return cross_entropy(scores, own).mean() + cross_entropy(scores.T, own).mean()


def beside_its_maximum(w, x, labels):
    logits = x @ w
    return cross_entropy(logits, labels).mean() + logits.max() - logits.min() / 3


def less_its_maximum(w, x, labels):
    logits = x @ w
    return jnp.log(jnp.exp(logits - logits.max()).sum(1)).mean()


def never_cut(w, x, labels):
    logits = x @ w
    return cross_entropy(jnp.cumsum(jnp.cumsum(logits, 0), 1) / 99, labels).mean()


SAVING = [
    *(banned_words, with_a_margin, emitted_by_a_scan, state_space, both_ways),
    *(beside_its_maximum, less_its_maximum),
]


def scratch(fn, rows=8192, words=32768):
    shapes = (16, words), (rows, 16)
    args = *(jax.ShapeDtypeStruct(x, np.float32) for x in shapes), np.zeros(rows, np.int32)
    return (
        jax.jit(jax.value_and_grad(fn)).lower(*args).compile().memory_analysis().temp_size_in_bytes
    )


@pytest.mark.parametrize("fn", SAVING)
def test_it_gives_the_functions_gradient(fn):
    rng = np.random.default_rng(0)
    w, x = (np.float32(rng.normal(size=shape) / 2) for shape in [(4, 160), (268, 4)])
    args, lean = (w, x, rng.integers(150, size=268)), recompute(fn, tile_bytes=2**14)
    assert relative_error(*(jax.jit(jax.value_and_grad(f))(*args) for f in (lean, fn))) < 1e-5
    assert not lean.explain(*args).whole


@pytest.mark.on_cpu
@pytest.mark.parametrize("fn", SAVING)
@pytest.mark.sweep
def test_it_needs_less_than_three_quarters(fn):
    rows = 16384 if fn is both_ways else 8192
    assert scratch(recompute(fn), rows) < 0.75 * scratch(fn, rows)


@pytest.mark.on_cpu
def test_what_cannot_be_cut_costs_no_more_than_before():
    assert scratch(recompute(never_cut)) < 1.05 * scratch(never_cut)


def test_tied_maxima_share_their_gradient_across_tiles():
    x = np.float32([[1], [1], [1], [0], [0], [1], [0]])
    plain = lambda x: jnp.tanh(x @ x.T).max()
    assert relative_error(jax.grad(recompute(plain, tile_bytes=84))(x), jax.grad(plain)(x)) < 1e-6


@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_scan_keeps_few_of_its_carries(reverse):
    def plain(w, x):
        step = lambda h, x: (jnp.tanh(h @ w + x), h.sum())
        last, sums = jax.lax.scan(step, jnp.zeros((8, 4)), x, reverse=reverse)
        return last.sum() + jnp.sum(sums * jnp.arange(len(x))) / 99

    rng = np.random.default_rng(0)
    w, x = (np.float32(rng.normal(size=shape) / 2) for shape in [(4, 4), (307, 4)])
    lean = recompute(plain, tile_bytes=2**12)
    assert relative_error(*(jax.jit(jax.grad(f, (0, 1)))(w, x) for f in (lean, plain))) < 1e-5
    kept = jax.eval_shape(lambda: jax.vjp(lean, w, x)[1])
    assert sum(x.size for x in jax.tree.leaves(kept)) < 307 * 32 / 2
