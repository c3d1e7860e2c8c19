"""`linear_log_probs`, against float64 NumPy on all the logits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, make_mesh, relative_error
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxaccum
from jaxaccum import linear_log_probs


def problem(seed, words=4500):
    rng = np.random.default_rng(seed)
    arrays = [np.float32(rng.normal(size=s)) for s in [(4, 5, 8), (words, 8), (words,)]]
    labels = np.where(rng.random((4, 5)) < 0.2, -100, rng.integers(0, words, (4, 5)))
    return arrays, labels, np.float32(rng.normal(size=(4, 5)) * 10 ** rng.uniform(-2, 2, (4, 5)))


def reference(arrays, labels, cotangent, softcap=None):
    hidden, embedding, bias = map(np.float64, arrays)
    logits, slope = hidden @ embedding.T + bias, 1
    if softcap:
        logits = softcap * np.tanh(logits / softcap)
        slope = 1 - (logits / softcap) ** 2
    log_probs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    hot = labels[..., None] == np.arange(len(bias))
    of_logits = (cotangent * (labels >= 0))[..., None] * (hot - np.exp(log_probs)) * slope
    grads = (
        of_logits @ embedding,
        np.einsum("rtv,rtw->vw", of_logits, hidden),
        of_logits.sum((0, 1)),
    )
    return (log_probs * hot).sum(-1), *grads


def with_gradients(arrays, labels, cotangent, wrap=lambda fn: fn, **options):
    @jax.jit
    def run(arrays, labels, cotangent):
        fn = wrap(lambda h, e, b: linear_log_probs(h, e, labels, bias=b, **options))
        values, pullback = jax.vjp(fn, *arrays)
        return values, *pullback(cotangent)

    return run(arrays, labels, cotangent)


def largest_error(actual, expected):
    return max(relative_error(*pair) for pair in zip(actual, expected, strict=True))


@pytest.mark.parametrize(
    ("seed", "softcap", "chunk_size"), [(0, None, None), (1, 3.0, 7), (2, None, 1)]
)
@pytest.mark.sweep
def test_values_and_gradients_for_any_cotangent(seed, softcap, chunk_size):
    actual = with_gradients(*problem(seed), softcap=softcap, chunk_size=chunk_size)
    assert largest_error(actual, reference(*problem(seed), softcap)) < 1e-5
    assert actual[0].dtype == jnp.float32 and not actual[0][problem(seed)[1] < 0].any()


def test_under_autocast():
    actual = with_gradients(*problem(0), lambda fn: jaxaccum.autocast(fn, jnp.float16))
    assert 1e-5 < largest_error(actual, reference(*problem(0))) < 3e-3


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.sweep
def test_sharded_rows_stay_so(kind):
    rows = NamedSharding(make_mesh(4, kind=kind), P("data"))
    (hidden, *others), *rest = problem(0)
    arrays = jax.device_put(hidden, rows), *jax.device_put(others, rows.update(spec=P()))
    actual = with_gradients(arrays, *jax.device_put(rest, rows), chunk_size=2)
    assert largest_error(actual, reference(*problem(0))) < 1e-5
    assert actual[0].sharding.shard_shape((4, 5)) == (1, 5)


@pytest.mark.slow
def test_in_value_and_grad_and_the_engine_where_a_frozen_head_costs_no_product():
    (hidden, embedding, _), labels, _ = problem(0, words=50)
    criterion = lambda hidden, labels, *, params: linear_log_probs(hidden, params[1], labels).mean()
    loss_fn = lambda params, batch: criterion(params[0] * batch[0], batch[1], params=params)
    params, batch = [1.0, embedding], (hidden, labels)
    _, *grads, _ = reference((hidden, embedding, np.zeros(50)), labels, np.full((4, 5), 1 / 20))
    expected = [np.vdot(grads[0], hidden), grads[1]]
    assert_close(jaxaccum.value_and_grad(loss_fn, microbatch_size=3)(params, batch)[1], expected)
    engine = jaxaccum.Engine(lambda p, x: p[0] * x, optax.sgd(1.0), criterion, frozen=[False, True])
    state = engine.init(params)
    lowered = engine._programs.train.trace(state, batch, False).lower()
    assert lowered.as_text().count("dot_general") == 3
    assert_close(engine.train_step(state, batch)[0].params[0], 1 - expected[0])


def test_bad_labels_and_shapes_and_no_tokens():
    hidden, embedding = jnp.ones((2, 8)).at[1].set(jnp.nan), jnp.ones((5, 8))
    with pytest.raises(ValueError, match="outside the vocabulary"):
        linear_log_probs(hidden, embedding, [5, 0])
    with pytest.raises(ValueError, match="labels must have shape"):
        linear_log_probs(hidden, embedding, [0])
    grad_fn = jax.jit(jax.value_and_grad(lambda e, y: linear_log_probs(hidden, e, y).sum()))
    assert all(np.isnan(x).any() for x in grad_fn(embedding, np.array([5, -100])))
    assert all(np.isfinite(x).all() for x in grad_fn(embedding, np.array([4, -100])))
    assert linear_log_probs(hidden[:0], embedding, np.zeros(0, int)).shape == (0,)


@pytest.mark.parametrize("ban", [-np.inf, -1e9])
def test_a_soft_cap_does_not_bring_a_banned_word_back(ban):
    bias = jnp.full(1000, ban).at[:2].set(0)
    embedding = jnp.zeros((1000, 2)).at[1, 0].set(1)
    loss_fn = lambda h, b: jaxaccum.linear_cross_entropy(h, embedding, [0], bias=b, softcap=5)
    loss, grads = jax.value_and_grad(loss_fn, (0, 1))(jnp.zeros((1, 2)), bias)
    assert_close((loss, grads), (np.log(2), (np.array([[0.5, 0]]), np.pad([-0.5, 0.5], (0, 998)))))


@pytest.mark.slow
def test_a_traced_smoothing_of_zero_is_none():
    bias, hidden = jnp.array([0, 0, -np.inf]), jnp.ones((1, 2))

    def loss_fn(hidden, smoothing, bias):
        return jaxaccum.linear_cross_entropy(
            hidden, jnp.eye(3, 2), [0], bias=bias, label_smoothing=smoothing
        )

    grad_fn = jax.value_and_grad(loss_fn)
    assert_close(jax.jit(grad_fn)(hidden, 0.0, bias), grad_fn(hidden, 0.0, bias))
    assert_close(jax.jit(jax.grad(loss_fn, 1))(hidden, 0.0, jnp.zeros(3)), 1 / 3)


def test_a_sure_token_keeps_its_digits():
    logits = jnp.array([[-86.0, -100.0]])
    ours = lambda x: jaxaccum.linear_log_probs(x, jnp.eye(2), [0]).sum()
    value, grad = jax.value_and_grad(ours)(logits)
    np.testing.assert_allclose([value, *grad[0]], np.exp(-14) * np.array([-1, 1, -1]), rtol=0.01)
