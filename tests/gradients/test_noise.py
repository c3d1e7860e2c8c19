"""Rows must not share their random numbers because a key was out of reach."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, make_mesh

import jaxaccum

KEY, X = jax.random.key(0), np.ones((4, 8), np.float32)


def dropped(w, x, key=KEY):
    return w * x * jax.random.bernoulli(key, 0.5, x.shape)


def through_layers(w, x):
    layer = lambda x, key: (dropped(w, x, key), None)
    return jax.lax.scan(layer, x, jax.random.split(jax.random.key(1)))[0]


SHARED = {
    "closure": dropped,
    "old key": lambda w, x: dropped(w, x, jax.random.PRNGKey(0)),
    "in a scan": through_layers,
    "split by rows": lambda w, x: jax.vmap(dropped, (None, 0, 0))(
        w, x, jax.random.split(KEY, len(x))
    ),
}
HARMLESS = {
    "a fixed projection": lambda w, x: w * x @ jax.random.normal(KEY, (8, 1)),
    "one mask for all rows": lambda w, x: w * x * jax.random.bernoulli(KEY, 0.5, (1, 8)),
    "seeded by the row": lambda w, x: jax.vmap(
        lambda row: dropped(w, row, jax.random.fold_in(KEY, jnp.int32(row[0])))
    )(x),
}


def gradient(way, model):
    loss_fn = lambda w, x: model(w, x).mean()
    if way == "value_and_grad":
        return jax.jit(jaxaccum.value_and_grad(loss_fn, microbatch_size=1))(1.0, X)[1]
    if way == "microbatched":
        return jax.grad(lambda w: jaxaccum.microbatched(model, microbatch_size=1)(w, X).mean())(1.0)
    if way == "per_replica":
        return jax.jit(jaxaccum.per_replica(jax.grad(loss_fn), make_mesh(2)))(1.0, X).mean()
    tx = jaxaccum.GradientAccumulation(optax.sgd(1.0), 4)
    engine = jaxaccum.Engine(lambda w, x: model(w, x), tx, jnp.mean)
    return -engine.fit(engine.init(0.0), [(X[:1], None)] * 4, progress=False)[0].params


by_way = pytest.mark.parametrize("way", ["value_and_grad", "microbatched", "per_replica", "Engine"])


@by_way
@pytest.mark.parametrize("name", SHARED)
def test_a_key_that_no_argument_brings_is_refused(name, way):
    with pytest.raises(ValueError, match=r"test_noise.py:\d+.*Pass the key as an argument"):
        gradient(way, SHARED[name])


@pytest.mark.sweep
@by_way
@pytest.mark.parametrize("name", HARMLESS)
def test_what_the_large_batch_shares_too_is_not(name, way):
    assert_close(gradient(way, HARMLESS[name]), HARMLESS[name](1.0, X).mean())


def test_one_microbatch_may_close_over_its_key():
    grad_fn = jaxaccum.value_and_grad(lambda w, x: dropped(w, x).mean(), microbatch_size=4)
    assert_close(grad_fn(1.0, X)[1], dropped(1.0, X).mean())


def test_a_replica_may_fold_in_its_own_index():
    own_key = lambda: jax.random.fold_in(KEY, jax.lax.axis_index("data"))
    masks = jax.jit(jaxaccum.per_replica(lambda w, x: dropped(w, x, own_key()), make_mesh(2)))(1, X)
    assert not np.array_equal(*masks)
