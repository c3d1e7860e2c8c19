"""One rule weighs a batch, whichever way its gradient takes into the window."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import make_mesh

import jaxaccum
from jaxaccum import Engine, GradientAccumulation, Mean

total_over_count = lambda y, n: Mean(y.sum(), n.sum())


class Idle(jaxaccum.Hook):
    def after_backward(self, hook_state, grads):
        return grads


class Normalising(jaxaccum.Hook):
    def after_backward(self, hook_state, grads):
        return grads / abs(grads)


def by_train_step(engine, state, batch):
    return engine.train_step(state, batch)


def by_backward(engine, state, batch):
    return engine.step(engine.backward(state, batch)[0])


@pytest.mark.parametrize(
    ("hooks", "nonfinite", "devices", "step"),
    [
        ([], None, 0, by_train_step),
        ([Idle()], None, 0, by_train_step),
        ([Idle()], None, 2, by_train_step),
        ([], "skip_microbatch", 0, by_train_step),
        ([], None, 0, by_backward),
    ],
)
@pytest.mark.sweep
def test_a_total_without_a_count_enters_the_window(hooks, nonfinite, devices, step):
    mesh = make_mesh(devices) if devices else None
    tx = GradientAccumulation(optax.sgd(1.0), 2, nonfinite=nonfinite, mesh=mesh)
    engine = Engine(jnp.multiply, tx, total_over_count, hooks=hooks)
    state, first = step(engine, engine.init(1.0), (np.ones(2), np.zeros(2)))
    state, logs = step(engine, state, (np.zeros(2), np.ones(2)))
    assert (state.params, first["loss"], logs["value"], logs["weight"]) == (0, 0, 1, 2)


def test_pure_padding_adds_nothing_whatever_a_hook_makes_of_it():
    tx = GradientAccumulation(optax.sgd(1.0), 2)
    engine = Engine(jnp.multiply, tx, total_over_count, hooks=[Normalising()])
    batches = [(np.zeros(2), np.zeros(2)), (np.ones(2), np.ones(2))]
    assert engine.fit(engine.init(1.0), batches, progress=False)[0].params == 0


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_total_of_exactly_0_keeps_its_gradient_and_padding_adds_no_nan(size):
    def loss_fn(w, batch):
        x, n, is_real = batch
        return Mean(jnp.sum(w * x) + jnp.sqrt(jnp.square(w) + is_real).sum() * 0, n.sum())

    batch = np.array([1.0, 1, 0]), np.array([0, 1, 0]), np.array([1, 1, 0])
    if size == 3:  # In one pass, the third row's NaN would not be apart from the others.
        batch = jax.tree.map(lambda x: x[:2], batch)
    assert jaxaccum.value_and_grad(loss_fn, microbatch_size=size)(0.0, batch)[1] == pytest.approx(2)


def test_a_weight_fn_gets_jax_arrays_with_padding_too():
    engine = Engine(
        jnp.multiply,
        optax.sgd(1.0),
        lambda y, mask: jnp.mean(y, where=mask != 0),
        weight_fn=lambda batch: batch[1].at[0].set(1).sum(),
        padding=jaxaccum.Padding({"1": 0}, rows=4),
    )
    state, logs = engine.train_step(engine.init(0.0), (np.ones(2), np.ones(2)))
    assert (state.params, logs["weight"]) == (-1, 2)
