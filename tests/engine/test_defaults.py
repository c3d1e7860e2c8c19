"""With its default settings, the Engine is right or says why it cannot be."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import serialization
from helpers import assert_close, relative_error

import jaxaccum
from jaxaccum import EMA, EarlyStopping, Engine, GradientAccumulation

ONES = np.ones(1, np.float32), None


def fit(engine, state, data, **options):
    return engine.fit(state, data, progress=False, **options)


def summing(optimizer, **options):
    return Engine(lambda w, x: w.astype(jnp.float32).sum() * x, optimizer, jnp.mean, **options)


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.slow
def test_bfloat16_weights_learn(steps):
    engine = summing(GradientAccumulation(optax.adam(1e-4), steps))
    first = engine.init(jnp.ones(4096, jnp.bfloat16))
    types = jax.tree.map(jax.typeof, first)
    state, _ = fit(engine, first, [ONES] * steps, updates=200)
    assert state.params.mean(dtype=jnp.float32) == pytest.approx(0.980, abs=5e-4)
    assert jax.tree.map(jax.typeof, state) == types  # So a stored state still fits.


@pytest.mark.parametrize(
    "optimizer", [optax.inject_hyperparams(optax.adam)(1e-4), optax.rmsprop(1e-4, centered=True)]
)
@pytest.mark.sweep
def test_what_bfloat16_cannot_hold_needs_in_bfloat16(optimizer):
    weights = jnp.ones(8, jnp.bfloat16)
    engine = summing(optimizer)
    with pytest.raises(ValueError, match=r"Wrap it in jaxaccum\.in_bfloat16"):
        engine.train_step(engine.init(weights), ONES)
    engine = summing(jaxaccum.in_bfloat16(optimizer))
    assert jnp.isfinite(engine.train_step(engine.init(weights), ONES)[0].params).all()


def test_float16_weights_are_refused_but_their_state_opens(tmp_path):
    engine, weights = summing(optax.adam(1e-4)), jnp.ones(8, jnp.float16)
    jaxaccum.save_checkpoint(tmp_path, engine.init(weights))
    state = jaxaccum.restore_checkpoint(tmp_path, engine.init(0 * weights))
    assert engine.get_model(state)(1.0) == 8
    with pytest.raises(ValueError, match=r"params is float16.*float32 or bfloat16"):
        engine.train_step(state, ONES)
    tx = jaxaccum.in_bfloat16(optax.adam(1e-4))
    with pytest.raises(ValueError, match="params is float16"):
        tx.update(weights, tx.init(weights), weights)


@pytest.mark.slow
def test_float16_products_get_a_loss_scale():
    # The cotangents are those of a mean over 8 million outputs.
    criterion = lambda y: jnp.square(y - 0.1).sum() / 8e6
    x = np.random.default_rng(0).uniform(size=(64, 8)).astype(np.float32), None

    def update(**options):
        engine = Engine(lambda w, x: x @ w, optax.sgd(1.0), criterion, **options)
        return engine.train_step(engine.init(jnp.zeros((8, 8))), x)[0].params

    assert relative_error(update(autocast=jnp.float16), update()) < 0.002


def test_where_a_scale_would_change_a_program_it_must_be_chosen():
    class Clipping(jaxaccum.Hook):
        def after_backward(self, hook_state, grads):
            return grads.clip(-1, 1)

    with pytest.raises(ValueError, match=r"after_backward hook.*loss_scale"):
        summing(optax.sgd(1.0), autocast=jnp.float16, hooks=[Clipping()])
    with pytest.raises(ValueError, match=r"propagate.*loss_scale"):
        summing(
            GradientAccumulation(optax.sgd(1.0), 1, nonfinite="propagate"), autocast=jnp.float16
        )


@pytest.mark.parametrize("form", ["pickle", "msgpack", "run"])
@pytest.mark.sweep
def test_an_open_window_from_before_the_default_scale_goes_on(form, tmp_path):
    tx, data = GradientAccumulation(optax.sgd(1.0), 2), [(np.full(1, x), None) for x in (1.0, 3.0)]
    before, now = summing(tx), summing(tx, autocast=jnp.float16)
    old, _ = fit(
        before, before.init(jnp.zeros(2)), data[:1], remainder="carry", checkpoint_dir=tmp_path
    )
    if form == "run":
        state = jaxaccum.restore_checkpoint(tmp_path, now.init(jnp.zeros(2)))
    elif form == "pickle":
        state = pickle.loads(pickle.dumps(old))
    else:
        stored = serialization.to_bytes(old._replace(key=None))
        state = serialization.from_bytes(now.init(jnp.zeros(2)), stored)._replace(key=old.key)
    state, logs = now.train_step(state, data[1])
    assert state.params.tolist() == [-2, -2] and logs["loss_scale"] == 4096


def test_the_default_average_leaves_the_first_weights():
    engine = Engine(
        jnp.multiply, optax.sgd(0.5), lambda y: jnp.mean((y - 1) ** 2), hooks=[EMA(evaluate=True)]
    )
    state, _ = fit(engine, engine.init(0.0), [ONES] * 100)
    assert engine.get_model(state)(1.0) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("frozen", [None, [True, False]])
@pytest.mark.slow
def test_the_statistics_are_averaged_with_the_weights(frozen, tmp_path):
    def model(w, x, *, state, training):
        new = {"mean": jnp.mean(x), "calls": state["calls"] + 1, "mask": state["mask"]}
        return w[1] * x + state["mean"], new if training else state

    engine = Engine(model, optax.sgd(0.0), jnp.mean, hooks=[EMA(0.5, evaluate=True)], frozen=frozen)
    first = lambda: engine.init([1.0, 0.0], model_state={"mean": 0.0, "calls": 0, "mask": -np.inf})
    data = [(np.full(1, x), None) for x in (8.0, 8.0, 0.0)]
    options = {"checkpoint_dir": tmp_path, "eval_loader": [ONES], "keep_best": "loss"}
    fit(engine, first(), data, updates=1, **options)
    state, history = fit(engine, first(), data, **options)
    assert state.model_state["mean"] == 0 and state.hook_states[1]["model_state"]["mask"] == -np.inf
    assert history["eval_loss"][-1] == engine.get_model(state)(1.0) == 3
    assert (
        engine.get_best_model(state, tmp_path)(1.0)
        == engine.get_trained_params(state)["model_state/mean"]
        == 3
    )


def test_only_a_loss_falls_by_default(tmp_path):
    metrics_fn = lambda y: {"f1": -y[0], "token_error": y[0]}
    engine = Engine(jnp.multiply, optax.sgd(1.0), jnp.mean, metrics_fn=metrics_fn)
    run = functools.partial(fit, engine, data=[ONES], epochs=2, eval_loader=[ONES])
    with pytest.raises(ValueError, match="best_mode='max'"):
        run(state := engine.init(0.0), checkpoint_dir=tmp_path, keep_best="eval_f1")
    state, _ = run(state, checkpoint_dir=tmp_path, keep_best="eval_token_error")
    assert engine.get_best_model(state, tmp_path)(1.0) == -2
    for name in "accuracy", "neg_loss", "glossary":
        with pytest.raises(ValueError, match="mode='max'"):
            EarlyStopping(monitor=name)
    assert EarlyStopping(monitor="eval_loss/tokens").mode == "min"


ROWS = list(np.arange(15.0).reshape(3, 5))
LISTS = {
    "rows": ({"x": ROWS}, None),
    "rows and labels": ({"x": ROWS}, [0, 1, 2]),
    "rows in the pair": (ROWS, [0.0, 1.0, 2.0]),
    "nested numbers": (np.stack(ROWS).tolist(), [0, 1, 2]),
    "JAX's rows": ({"x": list(map(jnp.asarray, ROWS))}, np.arange(3)),
}


@pytest.mark.parametrize("name", LISTS)
@pytest.mark.sweep
def test_a_list_of_rows_is_its_stacked_array(name):
    model = lambda w, x: (x["x"] if isinstance(x, dict) else x) @ w
    criterion = lambda y, labels=np.arange(3): jnp.mean((y - labels) ** 2)  # noqa: B008
    engine = Engine(model, optax.sgd(1.0), criterion)
    state, logs = engine.train_step(engine.init(jnp.zeros(5)), LISTS[name])
    assert logs["weight"] == 3
    assert_close(state.params, 2 * np.arange(3) @ np.stack(ROWS) / 3)


def test_value_and_grad_stacks_such_a_list_too():
    grad_fn = jaxaccum.value_and_grad(
        lambda w, b: jnp.mean(b["x"] @ w * jnp.asarray(b["y"])), microbatch_size=2
    )
    grads = jax.jit(grad_fn)(jnp.zeros(5), {"x": ROWS, "y": [0, 1, 2]})[1]
    assert_close(grads, np.arange(3) @ np.stack(ROWS) / 3)


@pytest.mark.parametrize("rows", [2, 3])
@pytest.mark.sweep
def test_a_list_of_several_inputs_is_still_spread(rows):
    engine = Engine(
        lambda w, a, b: w * a * b["views"][1][:, 0], optax.sgd(1.0), lambda y, *_: y.mean()
    )
    views = {"views": [np.zeros((rows, 4)), np.ones((rows, 4))]}
    batch = [np.ones(rows), views], [np.ones(rows), np.ones(rows)]
    state, logs = engine.train_step(engine.init(0.0), batch)
    assert (state.params, logs["weight"]) == (-1, rows)


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (pd.Series([1, None], dtype=object), "a missing value"),
        (pd.Series(["cat", "dog"]), "text"),
        (["cat", "dog"], "text"),
        ([1, None], "a missing value"),
    ],
)
@pytest.mark.sweep
def test_labels_that_are_no_numbers_are_named(column, cause):
    batch = {"x": np.ones(2), "kind": column}
    engine = Engine(
        jnp.multiply,
        optax.sgd(1.0),
        lambda y, t: jnp.vdot(y, t),
        batch_fn=lambda b: (b["x"], b["kind"]),
    )
    with pytest.raises(TypeError, match=rf"batch\['kind'\].* holds {cause}"):
        fit(engine, engine.init(0.0), [batch])
    unused = Engine(jnp.multiply, optax.sgd(1.0), jnp.mean, batch_fn=lambda b: (b["x"], None))
    assert unused.train_step(unused.init(0.0), batch)[0].params == -1


def test_absurd_sizes_get_an_error_with_the_limit():
    with pytest.raises(ValueError, match="at most 2,147,483,647"):
        GradientAccumulation(optax.sgd(1.0), 10**12)
    nested = np.ones(2)
    for _ in range(10_000):
        nested = (nested,)
    engine = summing(optax.sgd(1.0))
    for call in (
        lambda: engine.train_step(engine.init(0.0), (nested, None)),
        lambda: jaxaccum.value_and_grad(jnp.vdot, microbatch_size=1)(0.0, nested),
        lambda: list(jaxaccum.windows([nested], 2)),
    ):
        with pytest.raises(ValueError, match="more than 100 levels"):
            call()
