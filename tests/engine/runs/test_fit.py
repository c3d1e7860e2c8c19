import gc
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import NAN, assert_close, large_batch, mlp_params, split, token_batch, token_loss
from runs import token_engine

import jaxaccum
from jaxaccum import GradientAccumulation

SGD = optax.sgd(0.1, momentum=0.9)
BATCH = token_batch(20, empty=[2, 3])
DATA = split(BATCH, 2)
BROKEN = {**DATA[0], "x": DATA[0]["x"] * NAN}
ENGINE = token_engine(GradientAccumulation(SGD, 4, loss_scale=jaxaccum.DynamicLossScale()))


def fit(loader=DATA, engine=ENGINE, **options):
    return engine.fit(engine.init(mlp_params()), loader, **{"progress": False, **options})


@pytest.mark.parametrize("remainder", ["flush", "drop", "carry"])
@pytest.mark.sweep
def test_two_epochs_equal_the_large_batches(remainder):
    twice = jax.tree.map(lambda x: np.concatenate([x, x]), BATCH)
    wholes = {
        "flush": split(BATCH, 8) * 2,
        "drop": split(BATCH, 8)[:2] * 2,
        "carry": split(twice, 8),
    }
    state, history = fit(jaxaccum.windows(DATA, 4, remainder), epochs=2)
    assert history["update"] == list(range(1, len(wholes[remainder]) + 1))
    assert_close(state.params, large_batch(SGD, mlp_params(), wholes[remainder]))
    assert_close(history["loss"][0], token_loss(mlp_params(), wholes[remainder][0]))


@pytest.mark.parametrize("steps", [1, 4, lambda updates: updates % 3 + 1])
@pytest.mark.sweep
def test_it_stops_at_exactly_so_many_updates_as_a_plain_loop_would(steps):
    engine = token_engine(GradientAccumulation(SGD, steps, nonfinite="skip_window"))
    data = [*DATA[:5], BROKEN, *DATA[5:]]
    state, history = fit(data, engine, updates=21)
    expected = engine.init(mlp_params())
    for batch, flush in list(jaxaccum.windows(data, 2)) * 20:
        expected, logs = engine.train_step(expected, batch, flush=flush)
        if logs["updates"] == 21:
            break
    assert_close(
        (state.params, jaxaccum.report(state)), (expected.params, jaxaccum.report(expected))
    )
    assert sum(history["skipped"]) == logs["skipped_windows"] > 0


def test_each_call_is_a_run_and_finishes_an_open_window():
    state, _ = fit(DATA[:3], remainder="carry")
    state, history = ENGINE.fit(state, DATA[3:], updates=2, progress=False)
    assert history["update"] == [1, 2]
    assert_close(state.params, large_batch(SGD, mlp_params(), split(BATCH, 8)[:2]))
    assert ENGINE.fit(state, DATA, updates=1, progress=False)[1]["update"] == [3]


def test_evaluation_history_callback_bar_and_log(capsys, caplog):
    metrics_fn = lambda outputs, y, mask: {"mean": (outputs[..., 0] * mask).sum() / mask.sum()}
    engine, rows = token_engine(GradientAccumulation(SGD, 4), metrics_fn=metrics_fn), []
    with caplog.at_level(logging.INFO, "jaxaccum"):
        options = {"eval_loader": DATA, "eval_every": 4, "callback": rows.append, "progress": True}
        state, history = fit(engine=engine, epochs=2, **options)
    table = pd.DataFrame(history)
    assert table["epoch"].tolist() == [0, 0, 0, 1, 1, 1]
    assert table.dropna()["update"].tolist() == [4, 6] and "eval_mean" in table
    assert_close(table["eval_loss"].iloc[-1], token_loss(state.params, BATCH))
    assert [row["update"] for row in rows] == [1, 2, 3, 4, 4, 5, 6, 6]
    assert {type(value) for row in rows for value in row.values()} == {int, float}
    bar = capsys.readouterr().err
    assert all(
        word in bar for word in ["6/6", "loss=", "grad_norm=", "scale=", "skips=", "tokens/s"]
    )
    assert "Evaluation" in caplog.text


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.slow
def test_early_stopping(mode):
    # The evaluation loss moves steadily the wrong way, so only the first one is a best.
    rate = 0.001 if mode == "max" else -0.001
    hooks = [jaxaccum.EarlyStopping(patience=2, mode=mode)]
    engine = token_engine(GradientAccumulation(optax.sgd(rate), 4), hooks=hooks)
    _, history = fit(engine=engine, epochs=50, eval_loader=DATA)
    assert history["epoch"][-1] == 2
    with pytest.raises(ValueError, match="EarlyStopping needs an eval_loader"):
        fit(engine=engine)


def test_skipped_windows_end_the_run_and_the_state_is_not_lost():
    with pytest.raises(FloatingPointError, match=r"3 windows in a row.*scale is 8192") as caught:
        fit(DATA[:4] + [BROKEN] * 400, max_consecutive_skips=3)
    assert caught.value.history["skipped"] == [0, 1, 1, 1]
    assert_close(caught.value.state.params, large_batch(SGD, mlp_params(), split(BATCH, 8)[:1]))


@pytest.mark.slow
def test_a_run_that_can_never_update_ends():
    with pytest.raises(ValueError, match="had weight 0"):
        fit([DATA[1]], updates=1)


def test_the_host_does_not_wait_for_every_step(monkeypatch):
    # With a device that is never ready, every read is a wait.
    monkeypatch.setattr(type(jnp.zeros(1)), "is_ready", lambda _: False)
    loaded, loaded_at_read = [], []
    stream = (loaded.append(1) or DATA[0] for _ in range(40))
    fit(stream, token_engine(SGD), callback=lambda _: loaded_at_read.append(len(loaded)))
    assert loaded_at_read[0] == 16 and len(loaded_at_read) == 40


@pytest.mark.slow
def test_live_arrays_do_not_grow_with_the_steps():
    def most_alive(updates):
        gc.collect()
        counts = []
        fit(updates=updates, callback=lambda _: counts.append(len(jax.live_arrays())))
        return max(counts)

    # Up to 16 windows of 12 logged scalars may be unread, however long the run is.
    assert most_alive(400) <= most_alive(40) + 16 * 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs must be"),
        ({"updates": 1.5}, "updates must be"),
        ({"eval_every": 2}, "needs an eval_loader"),
        ({"eval_loader": iter(DATA)}, "cannot be an iterator"),
        ({"loader": jaxaccum.windows(DATA, 3)}, "windows have steps=3"),
        ({"loader": iter(DATA), "epochs": 2}, "exhausted"),
        ({"loader": DATA[:3], "remainder": "drop"}, "would never update"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**options)


def test_a_bad_eval_loader_is_refused_before_any_step():
    engine, data = jaxaccum.Engine(jnp.multiply, optax.sgd(1.0), jnp.vdot), [(np.ones(1),) * 2]
    state = engine.init(0.0)
    with pytest.raises(TypeError, match="eval_loader must be iterable"):
        engine.fit(state, data, eval_loader=lambda epoch: data)
    assert state.params == 0


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.sweep
def test_one_bad_batch_costs_only_its_window(steps, caplog):
    engine = jaxaccum.Engine(jnp.multiply, GradientAccumulation(optax.adam(0.1), steps), jnp.mean)
    data = [(np.full(1, np.inf if index == 20 else 1.0), None) for index in range(40)]
    state, history = engine.fit(engine.init(0.0), data, progress=False)
    assert state.params == pytest.approx(-0.1 * (40 // steps - 1), rel=1e-4)
    assert sum(history["skipped"]) == history["skipped_windows"][-1] == 1
    assert "Skipped a non-finite window" in caplog.text
    state, logs = engine.train_step(state, data[20], flush=True)
    assert logs["skipped"] and np.isfinite(state.params)


@pytest.mark.parametrize("length", [4, 400])
def test_a_run_of_only_bad_windows_is_an_error(length, tmp_path):
    with pytest.raises(FloatingPointError, match="non-finite gradients"):
        fit([BROKEN] * length, token_engine(SGD), checkpoint_dir=tmp_path)
    assert not list(tmp_path.iterdir())


def test_each_evaluation_loader_has_its_own_columns(tmp_path):
    engine = token_engine(SGD, hooks=[jaxaccum.EarlyStopping(monitor="late_loss")])
    options = {"checkpoint_dir": tmp_path, "keep_best": "eval_early_loss"}
    loaders = {"early": DATA[:3], "late": DATA[3:]}
    state, history = fit(engine=engine, epochs=2, eval_loader=loaders, **options)
    parts = [jax.tree.map(lambda x, rows=rows: x[rows], BATCH) for rows in (np.s_[:6], np.s_[6:])]
    found = {name: column[-1] for name, column in history.items() if name.startswith("eval")}
    assert list(found) == ["eval_early_loss", "eval_late_loss"]
    assert_close(list(found.values()), [token_loss(state.params, part) for part in parts])
    assert engine.evaluate(state, loaders)["late_loss"] == found["eval_late_loss"]


@pytest.mark.parametrize(
    ("loaders", "keep_best", "message"),
    [
        (DATA[0], None, r"For one batch, pass \[batch\]"),
        ({}, None, "empty dict"),
        ({"news": iter(DATA)}, None, r"eval_loader\['news'\] is read more than once"),
        ({"news": DATA}, "eval_loss", "'eval_news_loss'"),
    ],
)
def test_bad_evaluation_loaders_are_refused_before_training(loaders, keep_best, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        fit(eval_loader=loaders, keep_best=keep_best, checkpoint_dir=tmp_path)
    assert not hasattr(caught.value, "history")


def test_an_overflow_of_the_forward_pass_names_its_remedy():
    data, w = [(np.full((2, 2), 300.0), None)] * 2, np.full((2, 2), 300.0, np.float32)
    engine_of = lambda fn: jaxaccum.Engine(
        fn, optax.sgd(0.1), lambda y: jnp.mean(y * y) / 1e12, autocast=jnp.float16
    )
    engine = engine_of(lambda w, x: x @ w)
    with pytest.raises(FloatingPointError, match=r"float16.*full_precision"):
        engine.fit(engine.init(w), data, progress=False)
    engine = engine_of(jaxaccum.full_precision(lambda w, x: x @ w))
    assert engine.fit(engine.init(w), data, progress=False)[1]["update"] == [1, 2]
