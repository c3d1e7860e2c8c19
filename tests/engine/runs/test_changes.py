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


def with_rate(rate):
    return Engine(jnp.multiply, optax.inject_hyperparams(optax.sgd)(rate), jnp.sum)


@pytest.mark.slow
def test_a_new_constant_rate_is_taken(tmp_path):
    fit(with_rate(1.0), 0.0, tmp_path)
    assert fit(with_rate(0.25), 0.0, tmp_path, epochs=2)[0].params == -2.5
    options = {"checkpoint_dir": tmp_path, "progress": False}
    edited = optax.tree.set(with_rate(0.25).init(0.0), learning_rate=jnp.float32(2))
    state, _ = with_rate(0.25).fit(edited, DATA, epochs=3, **options)
    assert state.params == -6.5
    # Both the state that the last call returned, and the one that it has used up.
    assert with_rate(4.0).fit(state, DATA, epochs=4, **options)[0].params == -14.5
    assert with_rate(8.0).fit(edited, DATA, epochs=5, **options)[0].params == -30.5


@pytest.mark.slow
def test_a_schedule_goes_on_where_it_was(tmp_path):
    for epochs in 1, 2:
        state, _ = fit(with_rate(optax.linear_schedule(4.0, 0.0, 4)), 0.0, tmp_path, epochs=epochs)
    assert state.params == -10


@pytest.mark.parametrize("through", ["fit", "save_checkpoint"])
def test_a_rate_that_the_run_changed_survives_a_plain_rerun(through, tmp_path):
    state, _ = fit(engine := with_rate(1.0), 0.0, tmp_path)
    state = optax.tree.set(state, learning_rate=jnp.float32(0.25))
    if through == "fit":
        engine.fit(state, DATA, updates=3, checkpoint_dir=tmp_path, progress=False)
    else:
        jaxaccum.save_checkpoint(tmp_path, state)
    assert fit(engine, 0.0, tmp_path, epochs=3)[1]["learning_rate"] == [1, 1, *[0.25] * 4]


@pytest.mark.parametrize("names_epochs", [False, True])
@pytest.mark.slow
def test_a_plateau_lowers_the_rate_as_without_a_folder(names_epochs, tmp_path):
    def rates(folder):
        engine = with_rate(0.5)
        plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=1)
        state, watching, seen = engine.init(0.0), plateau.init(0.0), []
        for epoch in range(4):
            options = {"epochs": epoch + 1} if folder and names_epochs else {}
            options |= {"eval_loader": [(-np.ones(1), None)], "progress": False}
            state, history = engine.fit(state, DATA, checkpoint_dir=folder, **options)
            _, watching = plateau.update(0.0, watching, value=history["eval_loss"][-1])
            state = optax.tree.set(state, learning_rate=0.5 * watching.scale)
            seen.append(history["learning_rate"][-1])
        return seen, state.params

    assert rates(tmp_path) == rates(None) == ([0.5, 0.5, 0.25, 0.125], -2.75)


@pytest.mark.parametrize("save_frozen", [True, False])
def test_another_frozen_base_is_refused(save_frozen, tmp_path):
    engine = Engine(lambda p, x: p[0] * p[1] * x, optax.sgd(1.0), jnp.sum, frozen=[True, False])
    fit(engine, [1.0, 0.0], tmp_path, save_frozen=save_frozen)
    with pytest.raises(
        jaxaccum.CheckpointError, match=r"frozen .*other values|other values.*frozen"
    ):
        fit(engine, [5.0, 0.0], tmp_path, epochs=2)
    if save_frozen:  # The remedy that the error names.
        state = jaxaccum.restore_checkpoint(tmp_path, engine.init([5.0, 0.0]))
        state, _ = engine.fit(state, DATA, epochs=2, checkpoint_dir=tmp_path, progress=False)
        assert state.params == [1, -4]


@pytest.mark.slow
def test_hooks_may_come_and_go(tmp_path):
    def hook_states(hooks, epochs):
        engine = Engine(jnp.multiply, optax.sgd(1.0), jnp.sum, hooks=hooks)
        state, _ = fit(engine, 0.0, tmp_path, epochs=epochs, eval_loader=DATA, keep_best="loss")
        assert state.params == -2 * epochs == engine.get_best_model(state, tmp_path)(1.0)
        return state.hook_states

    slow, fast = (jaxaccum.EMA(decay, warmup=False) for decay in (0.75, 0.5))
    assert hook_states([], 1) == ()
    assert hook_states([fast], 2) == (-3.25,)  # From -2, through -3 and -4.
    stopping, new, old = hook_states([EarlyStopping(), slow, fast], 3)
    assert (stopping, new, old) == ({"best": -6, "waited": 0}, -4.6875, -5.0625)
    assert hook_states([fast], 4) == (-7.015625,)
    assert hook_states([], 5) == ()


@pytest.mark.slow
def test_a_run_that_stopped_early_goes_on_without_its_hook(tmp_path):
    for hooks, epochs in ([EarlyStopping(patience=1)], 2), ([], 4):
        engine = Engine(jnp.multiply, optax.sgd(0.0), jnp.sum, hooks=hooks)
        state, history = fit(engine, 0.0, tmp_path, epochs=4, eval_loader=DATA)
        assert history["epoch"][-1] + 1 == epochs
    other = Engine(jnp.multiply, optax.sgd(0.0), jnp.sum, hooks=[jaxaccum.EMA()])
    with pytest.raises(ValueError, match="has 1 hooks, but the state was made with 0"):
        other.train_step(state, DATA[0])


def test_early_stopping_starts_afresh_on_another_metric(tmp_path):
    def epochs_run(monitor):
        hooks, metrics_fn = (
            [EarlyStopping(patience=2, monitor=monitor, mode="min")],
            lambda y: {"far": y[0] + 9},
        )
        engine = Engine(jnp.multiply, optax.sgd(0.0), jnp.sum, metrics_fn=metrics_fn, hooks=hooks)
        return fit(engine, 0.0, tmp_path, epochs=99, eval_loader=DATA)[1]["epoch"][-1] + 1

    assert [epochs_run(monitor) for monitor in ("loss", "eval_loss", "far")] == [3, 3, 6]


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.sweep
def test_another_frozen_is_named_and_has_a_way_on(steps, tmp_path):
    tx, model = GradientAccumulation(optax.sgd(1.0, 0.0), steps), lambda p, x: (p["a"] + p["b"]) * x
    first, second = (Engine(model, tx, jnp.mean, frozen=x) for x in (lambda p: p == "b", None))
    old, _ = fit(first, {"a": 0.0, "b": 0.0}, tmp_path, updates=1)
    with pytest.raises(ValueError, match=r"another frozen=. It differs for b\."):
        second.train_step(old, DATA[0])
    with pytest.raises(jaxaccum.CheckpointError, match=r"another frozen=. It differs for b\."):
        fit(second, old.params, tmp_path)
    assert fit(second, old.params, None, updates=1)[0].params == {"a": -2, "b": -1}


@pytest.mark.parametrize("optimizer", [optax.sgd(0.1), optax.adam(0.1)])
@pytest.mark.sweep
def test_only_an_infinity_that_is_new_stops_the_saving(optimizer, tmp_path):
    engine = Engine(lambda bias, x: jax.nn.log_softmax(bias)[0] * x, optimizer, jnp.sum)
    fit(engine, np.array([0, 0, -np.inf]), tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
    growing = Engine(jnp.multiply, optax.sgd(-3e38), jnp.sum)
    with pytest.warns(UserWarning, match="not saved"):
        assert fit(growing, 0.0, tmp_path / ".other")[0].params == np.inf


@pytest.mark.parametrize("dtype", [jnp.uint4, jnp.int4, jnp.float8_e4m3fn])
@pytest.mark.sweep
def test_a_frozen_base_of_a_small_type_saves_and_resumes(dtype, tmp_path):
    model = lambda p, x: p[0].astype(jnp.float32).sum() * p[1] * x
    engine = Engine(model, optax.sgd(1.0), jnp.sum, frozen=[True, False])
    fit(engine, [jnp.array([1, 7], dtype), 0.0], tmp_path)
    restored = jaxaccum.restore_checkpoint(tmp_path, engine.init([jnp.zeros(2, dtype), 0.0]))
    assert fit(engine, restored.params, tmp_path, epochs=2)[0].params[1] == -32


def test_numbers_in_an_object_array_are_numbers():
    engine = Engine(lambda w, x, _: w * x, optax.sgd(1.0), jnp.vdot)
    text, labels = np.array(["a", "b"], object), np.array([1, 2.5], object)
    assert engine.train_step(engine.init(0.0), ((np.ones(2), text), labels))[0].params == -3.5


@pytest.mark.slow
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
