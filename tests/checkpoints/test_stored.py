"""What users stored with earlier versions still opens. Never regenerate these fixtures."""

import itertools
import pickle
import shutil

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from helpers import FIXTURES, apply

import jaxaccum

TX = jaxaccum.GradientAccumulation(optax.sgd(1.0, 0.5), 2, loss_scale=jaxaccum.DynamicLossScale())


def mean_product(y, label):
    return jnp.mean(y * label)


def load(version, name, like=None):
    path = FIXTURES / f"format_{version}" / name
    if path.suffix == ".pickle":
        return pickle.loads(path.read_bytes())
    if path.suffix == ".msgpack":
        return serialization.from_bytes(like, path.read_bytes())
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, like)


@pytest.mark.parametrize(
    ("version", "suffix"), [*itertools.product([1, 2], [".pickle", ".msgpack", ""]), (4, ".pickle")]
)
def test_the_transforms_state(version, suffix):
    """It was saved after gradient 4, with weight 1 and value 2."""
    state = load(version, f"accumulation_state{suffix}", TX.init(0.0))
    param, state = apply(TX, 0.0, state, 0.0, weight=3, value=6.0)
    assert (param, jaxaccum.report(state).value) == (-1, 5)


@pytest.mark.parametrize(
    ("version", "suffix"),
    [(1, ".pickle"), (1, ".msgpack"), (2, ".pickle"), (2, ".msgpack"), (2, ""), (4, ".pickle")],
)
def test_the_engines_state(version, suffix):
    """It was saved after gradient 4 of one row, with gradient 0 of three rows pending."""
    engine = jaxaccum.Engine(jnp.multiply, TX, mean_product, hooks=[jaxaccum.EMA(0.5)])
    like, _ = engine.backward(engine.init(0.0), (jnp.ones(1), jnp.ones(1)))
    state = load(version, f"engine_state{suffix}", like._replace(key=jax.random.key_data(like.key)))
    state, logs = engine.step(state._replace(key=jax.random.wrap_key_data(state.key)))
    assert (state.params, state.hook_states[0], logs["weight"]) == (-1, -0.5, 4)


@pytest.mark.parametrize("version", [1, 2])
def test_pickles_of_the_other_public_classes(version):
    stored = load(version, "objects.pickle")
    if version == 2:
        assert stored.pop("engine_class") is jaxaccum.Engine
        assert "parameters" in str(stored.pop("memory")) and stored["mean"].value == 3
        assert stored["padding"]({"x": [[1]]})["x"].tolist() == [[1, 0, 0, 0]]
    assert stored.pop("cell_class") is jaxaccum.AccumulationCell
    assert all(type(x) is getattr(jaxaccum, type(x).__name__) for x in stored.values())
    assert stored["scale"] == jaxaccum.DynamicLossScale(init_scale=8)
    assert stored["ema"] == jaxaccum.EMA(0.5) and stored["stopping"].patience == 5
    assert list(stored["windows"]) == [(1, False), (2, False), (3, True)]
    assert jaxaccum.report(stored["train_state"]).micro_step == stored["report"].micro_step == 1


@pytest.mark.parametrize("suffix", [".pickle", ".msgpack"])
def test_the_state_of_in_bfloat16(suffix):
    """It was saved after one update by gradient 2, and with gradient 4 in the open window."""
    optimizer = jaxaccum.in_bfloat16(optax.sgd(1.0, 0.5))
    tx = jaxaccum.GradientAccumulation(optimizer, 2, buffer_dtype=jnp.bfloat16)
    zeros = jnp.zeros(2, jnp.bfloat16)
    params, state = load(3, f"bfloat16_state{suffix}", (zeros, tx.init(zeros)))
    assert jax.tree.structure(state) == jax.tree.structure(tx.init(zeros))
    assert apply(tx, params, state, zeros)[0].tolist() == [-5, -5]


@pytest.mark.parametrize("form", ["engine_state.pickle", "engine_state.msgpack", "run_with_hooks"])
def test_the_engine_with_its_hooks(form, tmp_path):
    """It was saved after the inputs 2, 2 and 4, and after one evaluation."""
    hooks = load(3, "hooks.pickle")
    assert hooks == [jaxaccum.EMA(0.5, evaluate=True), jaxaccum.EarlyStopping(patience=2)]
    model = lambda w, x, state: (w * x, {"mean": (state["mean"] + x.mean()) / 2})
    engine = jaxaccum.Engine(model, TX, mean_product, hooks=hooks)
    like = engine.init(0.0, model_state={"mean": 0.0})
    if form == "run_with_hooks":
        shutil.copytree(FIXTURES / "format_3" / form, tmp_path / form)
        state = jaxaccum.restore_checkpoint(tmp_path / form, like)
    else:
        # The upgrade step: it has no average of the statistics, which the Engine then starts.
        like = like._replace(key=jax.random.key_data(like.key), hook_states=like.hook_states[:2])
        state = load(3, form, like)
        state = state._replace(key=jax.random.wrap_key_data(state.key))
    assert engine.get_model(state)(jnp.ones(1)) == -1
    assert state.hook_states[1] == {"best": -1, "waited": 0}
    state, _ = engine.train_step(state, (jnp.zeros(1), jnp.ones(1)))
    assert (state.params, state.model_state) == (-5, {"mean": 1.375})
    assert engine.get_model(state)(jnp.ones(1)) == -3
    assert state.hook_states[2] == {"model_state": {"mean": (2.75 + 1.375) / 2}}


def test_new_pickles_name_no_module_that_could_move():
    tx = jaxaccum.GradientAccumulation(jaxaccum.in_bfloat16(optax.adam(0.1)), 2)
    hooks = [jaxaccum.EMA(), jaxaccum.EarlyStopping()]
    state = jaxaccum.Engine(jnp.multiply, tx, jnp.mean, hooks=hooks).init(jnp.ones(2, jnp.bfloat16))
    stored = pickle.dumps((state, hooks, jaxaccum.report(state), jaxaccum.DynamicLossScale()))
    assert b"jaxaccum" in stored and b"jaxaccum." not in stored
