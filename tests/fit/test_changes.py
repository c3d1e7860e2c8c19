"""Going on with a run under other settings, with unusual arrays, or after the device has failed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxaccum
from jaxaccum import EarlyStopping, Engine, GradientAccumulation

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
DATA = [(np.ones(1), None)] * 2


def fit(engine, params, folder, data=DATA, **options):
    return engine.fit(engine.init(params), data, checkpoint_dir=folder, progress=False, **options)


def test_a_new_constant_rate_is_warned_of_and_can_be_set(tmp_path):
    with_rate = lambda rate: Engine(
        jnp.multiply, optax.inject_hyperparams(optax.sgd)(rate), jnp.sum
    )
    fit(with_rate(1.0), 0.0, tmp_path)
    with pytest.warns(UserWarning, match=r"learning_rate=1, .* not with 0.25.*optax.tree.set"):
        assert fit(with_rate(0.25), 0.0, tmp_path, epochs=2)[0].params == -4
    state = jaxaccum.restore_checkpoint(tmp_path, with_rate(0.25).init(0.0))
    jaxaccum.save_checkpoint(tmp_path, optax.tree.set(state, learning_rate=jnp.float32(0.25)))
    assert fit(with_rate(0.25), 0.0, tmp_path, epochs=3)[0].params == -4.5
    for epochs in 1, 2:
        fit(with_rate(optax.linear_schedule(1.0, 0.0, 9)), 0.0, tmp_path / ".other", epochs=epochs)


def test_early_stopping_starts_afresh_on_another_metric(tmp_path):
    def epochs_run(monitor):
        hooks, metrics_fn = (
            [EarlyStopping(patience=2, monitor=monitor)],
            lambda y: {"far": y[0] + 9},
        )
        engine = Engine(jnp.multiply, optax.sgd(0.0), jnp.sum, metrics_fn=metrics_fn, hooks=hooks)
        return fit(engine, 0.0, tmp_path, epochs=99, eval_loader=DATA)[1]["epoch"][-1] + 1

    assert [epochs_run(monitor) for monitor in ("loss", "eval_loss", "far")] == [3, 3, 6]


@pytest.mark.parametrize("steps", [1, 2])
def test_another_frozen_is_named_and_has_a_way_on(steps, tmp_path):
    tx, model = GradientAccumulation(optax.sgd(1.0, 0.0), steps), lambda p, x: (p["a"] + p["b"]) * x
    first, second = (Engine(model, tx, jnp.sum, frozen=x) for x in (lambda p: p == "b", None))
    old, _ = fit(first, {"a": 0.0, "b": 0.0}, tmp_path, updates=1)
    with pytest.raises(ValueError, match=r"another frozen=. It differs for b\."):
        second.train_step(old, DATA[0])
    with pytest.raises(jaxaccum.CheckpointError, match=r"another frozen=. It differs for b\."):
        fit(second, old.params, tmp_path)
    assert fit(second, old.params, None, updates=1)[0].params == {"a": -2, "b": -1}


@pytest.mark.parametrize("optimizer", [optax.sgd(0.1), optax.adam(0.1)])
def test_only_an_infinity_that_is_new_stops_the_saving(optimizer, tmp_path):
    engine = Engine(lambda bias, x: jax.nn.log_softmax(bias)[0] * x, optimizer, jnp.sum)
    fit(engine, np.array([0, 0, -np.inf]), tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
    growing = Engine(jnp.multiply, optax.sgd(-3e38), jnp.sum)
    with pytest.warns(UserWarning, match="not saved"):
        assert fit(growing, 0.0, tmp_path / ".other")[0].params == np.inf


@pytest.mark.parametrize("dtype", [jnp.uint4, jnp.int4, jnp.float8_e4m3fn])
def test_a_frozen_base_of_a_small_type_saves_and_resumes(dtype, tmp_path):
    model = lambda p, x: p[0].astype(jnp.float32).sum() * p[1] * x
    engine = Engine(model, optax.sgd(1.0), jnp.sum, frozen=[True, False])
    fit(engine, [jnp.array([1, 7], dtype), 0.0], tmp_path)
    assert fit(engine, [jnp.zeros(2, dtype), 0.0], tmp_path, epochs=2)[0].params[1] == -32


def test_numbers_in_an_object_array_are_numbers():
    engine = Engine(lambda w, x, _: w * x, optax.sgd(1.0), jnp.vdot)
    text, labels = np.array(["a", "b"], object), np.array([1, 2.5], object)
    assert engine.train_step(engine.init(0.0), ((np.ones(2), text), labels))[0].params == -3.5


def test_an_error_of_the_device_names_the_memory_and_the_last_checkpoint(tmp_path):
    def fail_at_three(x):
        if x == 3:
            raise MemoryError("RESOURCE_EXHAUSTED: Out of memory")
        return x

    model = lambda w, x: w * jax.pure_callback(fail_at_three, x, x)
    engine, data = (
        Engine(model, optax.sgd(1.0), jnp.sum),
        [(np.full(1, x), None) for x in (1.0, 2, 3, 4)],
    )
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED") as caught:
        fit(engine, 0.0, tmp_path, data, checkpoint_every=2)
    notes = " ".join(caught.value.__notes__)
    assert "engine.memory" in notes and "checkpoint_000001" in notes
    assert caught.value.history["update"] == [1, 2] and not hasattr(caught.value, "state")
