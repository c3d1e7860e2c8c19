"""The names of parameters, and what `frozen=` makes of them."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import FIXTURES

import jaxaccum
from jaxaccum import Engine

ONES = np.ones(1), None
squared = lambda y: jnp.sum(y**2)


class Entry(eqx.Module):
    key: jax.Array
    value: jax.Array

    def __call__(self, x):
        return self.key * self.value * x


def test_a_field_named_value_has_its_own_path():
    model = Entry(jnp.ones(()), jnp.ones(()))
    engine = Engine(model, optax.sgd(0.1), squared, frozen=lambda path: path == "value")
    state, _ = engine.train_step(engine.init(), ONES)
    assert (state.params.key, state.params.value) == (pytest.approx(0.8), 1)


def test_what_was_stored_under_its_former_path_still_loads():
    engine = Engine(Entry(jnp.ones(()), jnp.ones(())), optax.adam(0.1), squared)
    stored = jaxaccum.restore_checkpoint(FIXTURES / "format_2" / "field_named_value", engine.init())
    for state in stored, engine.init(trained_params={"key": 2.0, "": 3.0}):
        assert engine.get_trained_params(state) == {"key": 2, "value": 3}


def test_a_boxed_parameter_has_the_path_of_its_box():
    module = nn.Dense(1, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, None)))
    engine = Engine(module, optax.sgd(0.1), squared)
    assert set(engine.get_trained_params(engine.init(batch=ONES))) == {"kernel", "bias"}


class Tied(nnx.Module):
    def __init__(self):
        self.a = nnx.Linear(1, 1, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        self.b, self.head, self.other = self.a, self.a.kernel, nnx.Param(jnp.ones(()))

    def __call__(self, x):
        return self.b(x) * self.head[0] * self.other


@pytest.mark.parametrize(
    ("frozen", "trained"),
    [
        (lambda path: path == "head", {"a/bias", "other"}),
        (lambda path: path == "b/bias", {"a/kernel", "other"}),
        (nnx.PathContains("b"), {"other"}),
    ],
)
@pytest.mark.sweep
def test_a_tied_weight_is_frozen_by_any_of_its_paths(frozen, trained):
    engine = Engine(Tied(), optax.sgd(0.1), squared, frozen=frozen)
    before, after = engine.init(), engine.train_step(engine.init(), ONES)[0]
    pairs = zip(*(nnx.to_flat_state(state.params) for state in (before, after)))
    assert {"/".join(path) for (path, x), (_, y) in pairs if x[...] != y[...]} == trained


@pytest.mark.slow
def test_a_leaf_that_was_an_integer_in_an_earlier_state_trains():
    model = lambda p, x: p["a"] * p["w"] * x + p["b"]
    engine = Engine(model, optax.sgd(0.1), squared, frozen=lambda path: path == "a")
    for b, expected in (0, 0), (0.0, -0.2):
        state, _ = engine.train_step(engine.init({"a": 1.0, "w": 1.0, "b": b}), ONES)
        assert state.params["b"] == pytest.approx(expected)


@pytest.mark.slow
def test_frozen_is_asked_in_proportion_to_the_layers_and_only_while_compiling():
    def questions(layers):
        asked, rngs = [], nnx.Rngs(0)
        model = nnx.Sequential(*(nnx.BatchNorm(1, rngs=rngs) for _ in range(layers)))
        model.eval()
        model.layers[0].train()
        frozen = lambda path: asked.append(path) or path != "layers/0/bias"
        engine, batch = (
            Engine(model, optax.sgd(0.1), squared, frozen=frozen),
            (np.ones((2, 1)), None),
        )
        state, _ = engine.train_step(engine.init(), batch)
        count = len(asked)
        engine.train_step(state, batch)
        assert len(asked) == count
        return count

    assert questions(12) == 4 * questions(3)
