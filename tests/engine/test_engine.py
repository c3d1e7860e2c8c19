import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import (
    NAN,
    as_arrays,
    assert_close,
    assert_identical,
    large_batch,
    load_trace,
    make_mesh,
    mlp_params,
    predict,
    relative_error,
    split,
    token_batch,
    token_loss,
)
from hlo import collectives
from models import EquinoxNet, LinenNet, NnxNet
from runs import masked_error, token_engine

import jaxaccum
from jaxaccum import Engine, GradientAccumulation

SGD = optax.sgd(0.1, momentum=0.9)
BATCH = token_batch(16, empty=[0, 1])
PAIR = BATCH["x"][:, 0], BATCH["y"][:, 0]
mse = lambda outputs, targets: jnp.mean((outputs - targets) ** 2)


@pytest.mark.slow
def test_the_pytorch_trace():
    trace = load_trace("torch_mlp")
    config = trace["config"]
    options = dict(config["optimizer"])
    optimizer = getattr(optax, options.pop("name"))(**options)
    tx = GradientAccumulation(optimizer, config["n"], clip_norm=config["max_norm"])
    engine = Engine(lambda params, x: predict(params, x) + params["b2"], tx, mse)
    state, windows = engine.init(as_arrays(trace["init_params"])), iter(trace["windows"])
    for x, y, loss in zip(trace["x"], trace["y"], trace["losses"], strict=True):
        state, logs = engine.train_step(state, (np.float32(x), np.float32(y)))
        assert_close(logs["loss"], loss)
        if logs["updated"]:
            window = next(windows)
            assert_close(state.params, as_arrays(window["params"]))
            assert_close(logs["grad_norm"], window["grad_norm"])
    assert next(windows, None) is None and logs.keys() == {"loss", *jaxaccum.Report._fields}


def labels(batch):
    return batch["y"], batch["mask"]


def by_train_step(engine, state, batch):
    state, logs = engine.train_step(state, batch)
    return state, logs["loss"]


def by_backward(engine, state, batch):
    state, loss = engine.backward(engine.zero_grad(state), batch)
    return engine.step(state)[0], loss


def by_cotangent(engine, state, batch):
    outputs = jax.device_get(engine.forward(state, batch["x"]))
    loss, cotangent = jax.value_and_grad(engine.calc_loss)(outputs, labels(batch))
    return engine.step(engine.backward_by_grad(state, batch, cotangent))[0], loss


def by_schedule(engine, state, batch):
    state, (outputs, label, loss) = engine.forward_backward_step(state, iter([batch]))
    assert_close((outputs, label), (predict(mlp_params(), batch["x"]), labels(batch)))
    return state, loss


@functools.cache
def scaled_engine(kind, microbatch_size):
    mesh = kind and make_mesh(2, kind=getattr(jax.sharding.AxisType, kind))
    tx = GradientAccumulation(SGD, 2, loss_scale=64, mesh=mesh)
    return token_engine(tx, microbatch_size=microbatch_size)


@functools.cache
def after_the_large_batch():
    return large_batch(SGD, mlp_params(), [BATCH])


@pytest.mark.parametrize("step", [by_train_step, by_backward, by_cotangent, by_schedule])
@pytest.mark.parametrize("microbatch_size", [None, 6])
@pytest.mark.parametrize("kind", [None, "Auto", "Explicit"])
@pytest.mark.sweep
def test_every_way_of_stepping_equals_the_large_batch(kind, microbatch_size, step):
    engine = scaled_engine(kind, microbatch_size)
    state = engine.init(mlp_params())
    for batch in split(BATCH, 8):
        state, loss = step(engine, state, batch)
        assert_close(loss, token_loss(mlp_params(), batch))
    assert_close(state.params, after_the_large_batch())


@pytest.mark.parametrize("microbatch_size", [None, 6])
@pytest.mark.parametrize("kind", [None, "Auto", "Explicit"])
@pytest.mark.sweep
def test_fit_and_its_evaluation_equal_the_large_batch(kind, microbatch_size):
    engine = scaled_engine(kind, microbatch_size)
    options = {"eval_loader": split(BATCH, 9), "progress": False}
    state, history = engine.fit(engine.init(mlp_params()), split(BATCH, 8), **options)
    assert_close(state.params, after_the_large_batch())
    losses = [token_loss(params, BATCH) for params in (mlp_params(), after_the_large_batch())]
    assert_close(history["loss"] + history["eval_loss"], losses)


@pytest.mark.slow
def test_with_a_mesh_gradients_are_reduced_only_when_the_window_closes():
    engine = token_engine(GradientAccumulation(SGD, 2, mesh=make_mesh(2)))
    step, state = jax.jit(engine.train_step), engine.init(mlp_params())
    assert [move.in_branch for move in collectives(step, state, BATCH) if move.elements > 8] == [
        True
    ]
    state, _ = step(state, BATCH)
    for replica, rows in enumerate(split(BATCH, 8)):
        own = optax.tree.scale(rows["mask"].sum() / 2, jax.grad(token_loss)(mlp_params(), rows))
        assert_close(jax.tree.map(lambda x, i=replica: x[i], state.opt_state.buffer), own)


@pytest.mark.parametrize("on_mesh", [False, True])
@pytest.mark.sweep
def test_the_step_compiles_once_and_donates_only_its_own_state(on_mesh):
    traces, params = [], mlp_params()
    tx = GradientAccumulation(SGD, 2, mesh=make_mesh(2) if on_mesh else None)
    engine = Engine(lambda p, x: traces.append(1) or predict(p, x), tx, mse)
    first = state = engine.init(params)
    counts = set()
    for flush in False, True, False:
        state, _ = engine.train_step(state, PAIR, flush=flush)
        counts.add(len(traces))
    assert len(counts) == 1 and first.params["w1"].is_deleted() and not params["w1"].is_deleted()
    with pytest.raises(ValueError, match="donated"):
        engine.train_step(first, PAIR)


def test_tuples_are_spread_rows_are_the_weight_and_text_is_ignored():
    model = lambda w, a, b: (w * a, w * b)
    criterion = lambda a, b, c, d: jnp.mean(a * c + b * d)
    engine = Engine(model, optax.sgd(1.0), criterion, batch_fn=lambda batch: batch[:2])
    ones = np.ones(3, np.float32)
    batch = [[ones, 2 * ones], (3 * ones, 4 * ones), ["some", "file", "names"]]
    state, logs = engine.train_step(engine.init(0.0), batch)
    assert (state.params, logs["weight"], state.opt_state.buffer) == (-11, 3, None)
    assert_close(engine.get_model(state)(1.0, 2.0), (-11, -22))


def stateful_function(params, x, *, state, key, training):
    if not training:
        return predict(params, x - state["mean"]), state
    dropped = (x - x.mean(0)) * jax.random.bernoulli(key, 0.5, x.shape)
    return predict(params, dropped), {"mean": (state["mean"] + x.mean(0)) / 2}


def stateful_engine(library, tx, **options):
    """The engine, its first state, and how to run the model that it gives back."""
    if library == "equinox":
        model, model_state = eqx.nn.make_with_state(EquinoxNet)()
        engine = Engine(model, tx, mse, **options)
        row = lambda model, state: jax.vmap(lambda x: model(x, state, key=None)[0])
        return engine, engine.init(model_state=model_state), lambda pair, x: row(*pair)(x)
    if library == "linen":
        engine = Engine(LinenNet(), tx, mse, **options)
        return engine, engine.init(batch=PAIR), lambda v, x: LinenNet().apply(v, x, False)
    engine = Engine(NnxNet() if library == "nnx" else stateful_function, tx, mse, **options)
    given = (
        {} if library == "nnx" else {"params": mlp_params(), "model_state": {"mean": jnp.zeros(4)}}
    )
    return engine, engine.init(**given), lambda model, x: model(x)


def statistics(state):
    return [np.array(x) for x in jax.tree.leaves(state.model_state) if x.dtype == jnp.float32]


@pytest.mark.parametrize("options", ["plain", "everything"])
@pytest.mark.parametrize("library", ["function", "nnx", "linen", "equinox"])
@pytest.mark.sweep
def test_modes_statistics_and_dropout(library, options):
    plain = options == "plain"
    tx = GradientAccumulation(
        SGD, 4, nonfinite="skip_microbatch", mesh=None if plain else make_mesh(2)
    )
    extra = {} if plain else {"autocast": jnp.bfloat16, "microbatch_size": 8}
    engine, state, run = stateful_engine(library, tx, **extra)
    start = statistics(state)
    forecast = engine.calc_loss(engine.forward(state, PAIR[0]), PAIR[1])
    state, first = engine.train_step(state, PAIR)
    state, second = engine.train_step(state, PAIR)
    assert_close(forecast, first["loss"], 1e-5 if plain else 1e-2)
    assert first["loss"] != second["loss"] and not second["updated"]
    moved = statistics(state)
    assert relative_error(start, moved) > 0.01

    state, logs = engine.train_step(state, (PAIR[0] * NAN, PAIR[1]))
    assert logs["skipped"] == plain  # Replicas learn of a drop only when the window closes.
    assert_identical(statistics(state), moved)

    state, logs = engine.train_step(state, PAIR)
    model, loss = engine.get_model(state), engine.eval_step(state, PAIR)["loss"]
    assert logs["skipped_microbatches"] == (1 if plain else 2)
    assert logs["updated"] and loss == engine.eval_step(state, PAIR)["loss"]
    engine.train_step(state, PAIR)  # Donating the state must leave the model alone.
    assert_close(mse(run(model, PAIR[0]), PAIR[1]), loss, 1e-5 if plain else 2e-2)


def test_an_nnx_model_trains_as_in_a_hand_written_loop():
    model = NnxNet()
    engine, optimizer = Engine(model, SGD, mse), nnx.Optimizer(model, SGD, wrt=nnx.Param)
    state = engine.init()
    for _ in range(3):
        state, _ = engine.train_step(state, PAIR)
        optimizer.update(model, nnx.grad(lambda model: mse(model(PAIR[0]), PAIR[1]))(model))
    assert_close(nnx.state(engine.get_model(state)), nnx.state(model))


@pytest.mark.parametrize("library", ["function", "nnx", "linen", "equinox"])
@pytest.mark.sweep
def test_frozen_parameters_do_not_move_and_have_no_buffer(library):
    first_layer = lambda path: path.startswith(("w1", "first/", "Dense_0/"))
    frozen = {"w1": True, "b1": False, "w2": False} if library == "function" else first_layer
    tx = GradientAccumulation(optax.adamw(0.1, weight_decay=0.5), 2)
    engine, state, _ = stateful_engine(library, tx, frozen=frozen)
    before = jax.tree.map(np.array, state.params)
    state, _ = engine.train_step(state, PAIR, flush=True)
    moved = jax.tree.leaves(jax.tree.map(lambda a, b: bool((a != b).any()), before, state.params))
    assert moved.count(False) == (1 if library == "function" else 2)
    assert len(jax.tree.leaves(state.opt_state.buffer)) == moved.count(True)


@pytest.mark.parametrize("half", ["bfloat16", "float16"])
@pytest.mark.sweep
def test_autocast_rounds_the_models_products_but_not_the_criterion(half):
    # 1 + 2**-12 is 1 in both half types, and is itself in float32.
    x = np.full((2, 2), 1 + 2**-12, np.float32)
    criterion = lambda outputs, target: jnp.mean((outputs @ target)[:, 0])
    engine = Engine(jnp.matmul, optax.sgd(1.0), criterion, autocast=half)
    state, logs = engine.train_step(engine.init(jnp.eye(2)), (x, x))
    assert logs["loss"] == 2 + 2**-11
    assert state.params.tolist() == [[0, -1], [-1, 0]]


def test_the_weight_does_not_enlarge_float16_gradients():
    # The scaled gradient is 2**15, which fits. Times the weight, it would not.
    tx = GradientAccumulation(optax.sgd(1.0), 2, loss_scale=2.0**15)
    options = {"autocast": "float16", "weight_fn": lambda _: 4096}
    engine = Engine(jnp.matmul, tx, jnp.sum, **options)
    batch = np.ones((1, 1), np.float32), None
    state, history = engine.fit(engine.init(jnp.ones((1, 1))), [batch] * 2, progress=False)
    assert history["skipped"] == [0] and state.params == 0


def test_hooks_run_in_order_and_can_replace_values():
    order = []

    class Everything(jaxaccum.Hook):
        def init(self, params):
            return {"steps": 0, "updates": 0}

        def before_forward(self, hook_state, inputs, training):
            order.append("before_forward")
            return (inputs[0] * 2,)

        def after_forward(self, hook_state, outputs, training):
            order.append("after_forward")
            return outputs * 3

        def before_backward(self, hook_state, loss):
            order.append("before_backward")
            return loss * 5

        def after_backward(self, hook_state, grads):
            order.append("after_backward")
            return grads * 7

        def after_microstep(self, hook_state, params, logs):
            return {**hook_state, "steps": hook_state["steps"] + 1}

        def after_update(self, hook_state, params, logs):
            return {**hook_state, "updates": hook_state["updates"] + 1}

    tx = GradientAccumulation(optax.sgd(1.0), 2, nonfinite="skip_window")
    engine = Engine(
        jnp.multiply, tx, lambda y, t: jnp.mean(y * t), hooks=[Everything(), jaxaccum.EMA(0.5)]
    )
    data = [(jnp.full(1, x), jnp.ones(1)) for x in (1.0, 1.0, NAN, 1.0, 1.0, 1.0, 1.0)]
    state, history = engine.fit(engine.init(1.0), data, remainder="carry", progress=False)
    assert list(dict.fromkeys(order)) == [
        "before_forward",
        "after_forward",
        "before_backward",
        "after_backward",
    ]
    assert state.params == 1 - 2 * 210 and history["loss"][0] == 6
    assert state.hook_states == ({"steps": 7, "updates": 2}, ((1 - 209) / 2 - 419) / 2)


def test_forward_only_and_zero_grad():
    engine = Engine(predict, GradientAccumulation(SGD, 2), mse)
    state, outputs = engine.init(mlp_params()), predict(mlp_params(), PAIR[0])
    same, result = engine.forward_backward_step(state, iter([PAIR]), forward_only=True)
    assert same is state
    assert_close(result, (outputs, PAIR[1], mse(outputs, PAIR[1])))
    _, result = engine.forward_backward_step(state, iter([(PAIR[0], None)]), True, False)
    assert_close(result[0], outputs)
    assert result[1:] == (None, None)

    state, _ = engine.backward(state, (PAIR[0] * NAN, PAIR[1]))
    with pytest.raises(ValueError, match="Call step or zero_grad"):
        engine.backward(state, PAIR)
    state, logs = engine.train_step(engine.zero_grad(state), PAIR, flush=True)
    assert np.isfinite(logs["grad_norm"]) and logs["weight"] == 16


TX = GradientAccumulation(SGD, 2)
LABELLED = optax.partition({"all": TX}, dict.fromkeys(mlp_params(), "all"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": optax.chain(optax.clip(1), TX)}, "hides an accumulation"),
        ({"optimizer": LABELLED}, "hides an accumulation"),
        ({"optimizer": optax.MultiSteps(SGD, 2)}, "MultiSteps"),
        ({"optimizer": GradientAccumulation(SGD, 2, axis_name="i")}, "give mesh="),
        ({"optimizer": optax.lookahead(SGD, 2, 0.5)}, "lookahead is unsupported"),
        ({"optimizer": optax.contrib.dpsgd(0.1, 1.0, 1.0, 0)}, "dpsgd .* unsupported"),
        ({"optimizer": GradientAccumulation(SGD, lambda n: 2 if n else 3)}, "schedule cannot be"),
        ({"weight_fn": lambda batch: int(batch[1].sum())}, "weight_fn cannot be traced"),
        ({"weight_fn": lambda batch: np.count_nonzero(batch[1])}, "weight_fn cannot be traced"),
        ({"weight_fn": lambda batch: len(batch[1][batch[1] > 0])}, "weight_fn cannot be traced"),
        ({"model": NnxNet}, "model must be"),
        ({"autocast": True}, "autocast must be"),
        ({"hooks": [jaxaccum.EMA]}, "hooks must be"),
        ({"frozen": True}, "nothing to train"),
        ({"frozen": "w1"}, "frozen must"),
        ({"frozen": {"w": True}}, "frozen must"),
        ({"criterion": jnp.subtract}, "criterion's result"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        engine = Engine(**{"model": predict, "optimizer": TX, "criterion": mse, **options})
        engine.train_step(engine.init(mlp_params()), PAIR)


PLAIN = Engine(predict, TX, mse)
BAD_CALLS = {
    r"init\(params\)": lambda state: PLAIN.init(),
    "batch=example": lambda state: Engine(LinenNet(), TX, masked_error).init(),
    "batch_fn": lambda state: PLAIN.train_step(state, BATCH),
    "engine.init": lambda state: PLAIN.train_step(state.params, PAIR),
    "no gradients": PLAIN.step,
    "cotangent has shape": lambda state: PLAIN.backward_by_grad(state, PAIR, jnp.ones(2)),
    "return_loss": lambda state: PLAIN.forward_backward_step(state, iter([]), return_loss=False),
    r"iter\(loader\)": lambda state: PLAIN.forward_backward_step(state, [PAIR]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_does_not_cost_the_state(message):
    state = PLAIN.init(mlp_params())
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message](state)
    assert PLAIN.train_step(state, PAIR)[1]["micro_step"] == 1
