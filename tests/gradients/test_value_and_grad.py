import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import (
    apply,
    assert_close,
    assert_identical,
    count_tokens,
    large_batch,
    mlp_params,
    predict,
    relative_error,
    split,
    token_batch,
    token_loss,
    token_step,
    train,
)
from models import LinenNet, NnxNet

import jaxaccum
from jaxaccum import GradientAccumulation

PARAMS, BATCH = mlp_params(), token_batch(10, empty=[2, 3])
X = BATCH["x"][:, 0]
whole = jax.jit(jax.value_and_grad(token_loss))


def accumulating(loss_fn=token_loss, size=2, weight_fn=count_tokens, **options):
    grad_fn = jaxaccum.value_and_grad(loss_fn, microbatch_size=size, weight_fn=weight_fn, **options)
    return jax.jit(grad_fn)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sweep
def test_equals_the_whole_batch(seed):
    rng = np.random.default_rng(seed)
    rows, size = int(rng.integers(2, 14)), [1, 2, 3, 4, 5, 7, 13, 50][seed]
    batch = token_batch(rows, seed, empty=np.flatnonzero(rng.random(rows - 1) < 0.5) + 1)
    results = zip(accumulating(size=size)(PARAMS, batch), whole(PARAMS, batch))
    assert all(relative_error(*pair) < 1e-5 for pair in results)


def test_rows_are_the_default_weight_and_the_remainder_is_not_padded():
    sizes = set()

    def loss_fn(params, batch, offset, *, power):
        (x,), rest = batch
        sizes.add(len(x))
        return jnp.mean((predict(params, x) - rest["y"] + offset) ** power)

    batch = ([X], {"y": BATCH["y"][:, 0], "absent": None})
    result = jaxaccum.value_and_grad(loss_fn, microbatch_size=4)(PARAMS, batch, 0.5, power=2)
    assert sizes == {4, 2, 7}  # The loss is read with a prime number of rows.
    assert_close(result, jax.value_and_grad(loss_fn)(PARAMS, batch, 0.5, power=2))


def test_no_weight_gives_zeros_and_a_negative_one_nan():
    results = accumulating()(PARAMS, token_batch(4, empty=range(4)))
    assert not any(np.any(x) for x in jax.tree.leaves(results))
    for weight_fn in count_tokens, None:
        results = accumulating(weight_fn=weight_fn)(PARAMS, token_batch(0))
        assert not any(np.any(x) for x in jax.tree.leaves(results))
    results = accumulating(weight_fn=lambda batch: -1)(PARAMS, token_batch(4))
    assert all(np.isnan(x).all() for x in jax.tree.leaves(results))


def test_sums_are_float32_and_results_keep_their_dtypes():
    params = {"half": jnp.ones((), jnp.bfloat16), "complex": jnp.array(1 + 2j), "n": jnp.array(3)}
    loss_fn = lambda p, x: jnp.mean(p["half"] * x) + jnp.abs(p["complex"]).astype(x.dtype) * 0
    loss, grads = accumulating(loss_fn, 1, None)(params, jnp.ones(1024, jnp.bfloat16))
    assert (loss, grads["half"], grads["n"]) == (1, 1, None)
    assert loss.dtype == grads["half"].dtype == jnp.bfloat16
    loss_fn = lambda z, x: jnp.mean(jnp.abs(z * x))
    z = params["complex"]
    assert_close(accumulating(loss_fn, 3, None)(z, X), jax.value_and_grad(loss_fn)(z, X))


@pytest.mark.slow
def test_agrees_with_the_transform():
    tx = GradientAccumulation(optax.identity(), 5)
    params, state = train(token_step(tx), PARAMS, tx.init(PARAMS), split(BATCH, 2))
    loss, grads = accumulating()(PARAMS, BATCH)
    assert_close((state.last_value, params), (loss, optax.apply_updates(PARAMS, grads)))


def test_composes_with_a_loss_scale_autocast_checkpoint_and_the_transform():
    tx = GradientAccumulation(optax.sgd(0.1), 2, loss_scale=1024)
    half = jaxaccum.autocast(jax.checkpoint(token_loss), jnp.float16)
    grad_fn = accumulating(lambda p, batch, state: jaxaccum.scale_loss(half(p, batch), state))

    def step(params, state, batch):
        return apply(
            tx, params, state, grad_fn(params, batch, state)[1], weight=count_tokens(batch)
        )

    params, _ = train(step, PARAMS, tx.init(PARAMS), split(BATCH, 5))
    assert_close(params, large_batch(optax.sgd(0.1), PARAMS, [BATCH]), 1e-3)


@pytest.mark.slow
def test_under_vmap_and_grad():
    stack = lambda *trees: jax.tree.map(lambda *x: jnp.stack(x), *trees)
    batches = stack(BATCH, token_batch(10, 1))
    assert_close(*(jax.vmap(f, (None, 0))(PARAMS, batches) for f in (accumulating(), whole)))
    ensemble = stack(PARAMS, mlp_params(1))
    assert_close(*(jax.vmap(f, (0, None))(ensemble, BATCH) for f in (accumulating(), whole)))
    curvature = lambda f: jax.grad(lambda p: f(p, token_batch(4))[1]["b1"].sum())(PARAMS)
    assert_close(curvature(accumulating()), curvature(whole))


def test_forward_mode_gives_the_hessian():
    hessian = jax.jacfwd(lambda params: accumulating()(params, token_batch(4))[1])(PARAMS)
    assert_close(hessian, jax.jit(jax.hessian(token_loss))(PARAMS, token_batch(4)))


def test_an_unfiltered_equinox_model():
    model = eqx.nn.MLP(4, 2, 8, 1, key=jax.random.key(0))
    loss_fn = lambda model, x: jnp.mean(jax.vmap(model)(x) ** 2)
    result = eqx.filter_jit(jaxaccum.value_and_grad(loss_fn, microbatch_size=3))(model, X)
    assert_close(result, eqx.filter_value_and_grad(loss_fn)(model, X))


def test_each_output_is_joined_as_asked():
    def loss_fn(params, batch):
        outputs, mask = predict(params, batch["x"]), batch["mask"]
        aux = {
            "mean": (outputs[..., 0] * mask).sum() / mask.sum(),
            "sums": [mask.astype(int).sum(), mask.sum(0)],
            "max": (-jnp.abs(outputs).min(), mask.astype(int).sum(1).max(), mask.any()),
            "rows": outputs,
        }
        return token_loss(params, batch), aux

    kinds = {"mean": "mean", "sums": "sum", "max": "max", "rows": "concat"}
    batch = token_batch(11, empty=[3, 4, 5])
    result = accumulating(loss_fn, 3, has_aux=True, aux_reduction=kinds)(PARAMS, batch)
    expected = jax.value_and_grad(loss_fn, has_aux=True)(PARAMS, batch)
    assert_close(result, expected)
    assert jax.tree.map(jnp.result_type, result) == jax.tree.map(jnp.result_type, expected)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_each_microbatch_has_its_own_dropout_mask(make_key):
    def loss_fn(w, x, key):
        mask = jax.random.bernoulli(key, 0.5, x.shape)
        return jnp.mean(w * x * mask), mask

    grad_fn = accumulating(loss_fn, 1, None, has_aux=True, aux_reduction="concat")
    masks = lambda *args, **kwargs: grad_fn(1.0, jnp.ones((4, 64)), *args, **kwargs)[0][1]
    first = masks(make_key(0))
    assert len(np.unique(first, axis=0)) == 4
    assert (first == masks(key=make_key(0))).all() and (first != masks(make_key(1))).any()


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, jax.checkpoint])
def test_a_stack_of_old_keys_is_told_from_data_of_the_same_form(wrap):
    def loss_fn(w, x, keys, pairs):
        _, noise = jax.lax.scan(lambda c, key: (c, jax.random.uniform(key)), 0, keys)
        return w, (noise[None], pairs[None])

    keys = jax.random.split(jax.random.PRNGKey(0), 3)
    grad_fn = accumulating(wrap(loss_fn), 1, None, has_aux=True, aux_reduction="concat")
    noise, pairs = grad_fn(1.0, jnp.ones(4), keys, keys + 1)[0][1]
    assert len(np.unique(noise)) == 4 * 3 and (pairs == keys + 1).all()


def test_a_state_that_starts_at_the_integer_zero_keeps_its_fractions():
    loss_fn = lambda w, x, s: (w, {"sum": s["sum"] + 0.4, "lagging": s["sum"], "calls": 1})
    grad_fn = accumulating(loss_fn, 1, None, has_state=True)
    state = grad_fn(1.0, jnp.ones(6), {"sum": 0, "lagging": 0, "calls": 0})[0][1]
    assert_close(state, {"sum": 2.4, "lagging": 2.0, "calls": 1})
    assert state["calls"].dtype == jnp.int32


def test_plain_state_is_carried_and_padding_does_not_poison_it():
    def loss_fn(params, batch, state):
        loss = token_loss(params, batch)
        return loss, (loss, {"calls": state["calls"] + 1, "total": state["total"] + loss})

    grad_fn = accumulating(loss_fn, has_aux=True, has_state=True)
    (loss, (aux, state)), _ = grad_fn(PARAMS, BATCH, {"calls": 0, "total": 0.0})
    total = np.nansum([token_loss(PARAMS, piece) for piece in split(BATCH, 2)])
    assert_close((aux, state), (loss, {"calls": 5, "total": total}))


def test_nnx_state_and_streams_match_a_loop():
    graphdef, params, rest = nnx.split(NnxNet(), nnx.Param, ...)

    def loss_fn(params, x, rest):
        model = nnx.merge(graphdef, params, rest)
        return jnp.mean(model(x) ** 2), nnx.state(model, nnx.Not(nnx.Param))

    (loss, rest), grads = accumulating(loss_fn, 5, None, has_state=True)(params, X, rest)
    model, step = NnxNet(), nnx.jit(nnx.value_and_grad(lambda model, x: jnp.mean(model(x) ** 2)))
    expected = jax.tree.map(lambda a, b: (a + b) / 2, *(step(model, x) for x in split(X, 5)))
    assert_close((loss, grads, rest), (*expected, nnx.state(model, nnx.Not(nnx.Param))))


@pytest.mark.slow
def test_linen_statistics_match_a_loop():
    key = jax.random.key(0)
    variables = LinenNet().init(key, X, False)
    stats = {"batch_stats": variables["batch_stats"]}

    def loss_fn(params, x, stats, key):
        options = {"rngs": {"dropout": key}, "mutable": "batch_stats"}
        y, stats = LinenNet().apply({"params": params, **stats}, x, True, **options)
        return jnp.mean(y**2), stats

    grad_fn = accumulating(loss_fn, 4, None, has_state=True)
    result = grad_fn(variables["params"], X, stats, key)
    assert_identical(result, grad_fn(variables["params"], X, stats, key))
    for x in split(X, 4):
        _, stats = loss_fn(variables["params"], x, stats, key)
    assert_close(result[0][1], stats)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({**BATCH, "y": BATCH["y"][:7]}, "batch['y'] has 7 rows, but batch['mask'] has 10"),
        ({**BATCH, "rate": 0.5}, "batch['rate'] has no batch axis"),
        ({**BATCH, "rate": jnp.ones(())}, "batch['rate'] has no batch axis"),
        ({}, "The batch is empty"),
    ],
)
def test_bad_batches(batch, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        accumulating()(PARAMS, batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "microbatch_size must be"),
        ({"loss_fn": lambda p, b: b["x"]}, "The loss must be a real scalar, got an array"),
        ({"loss_fn": lambda p, b: (1.0, 2)}, "pass has_aux=True"),
        ({"has_aux": True}, "must return (loss, aux)"),
        ({"has_state": True}, "pass the model's state"),
        ({"weight_fn": lambda b: b["mask"]}, "weight_fn must be a real scalar"),
        ({"weight_fn": lambda b: float(b["mask"].sum())}, "weight_fn cannot be traced"),
        ({"aux_reduction": "sum"}, "needs has_aux"),
        ({"aux_reduction": {"a": "median"}}, "aux_reduction['a'] must be one of"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        accumulating(**options)(PARAMS, BATCH)


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ("concat", "aux['n'] cannot be concatenated"),
        ("mean", "aux['rows'] has shape"),
        ({"other": "sum"}, "does not match"),
    ],
)
def test_outputs_that_cannot_be_joined(kinds, message):
    loss_fn = lambda w, x: (jnp.mean(w * x), {"n": 1, "rows": x})
    with pytest.raises(ValueError, match=re.escape(message)):
        accumulating(loss_fn, 3, None, has_aux=True, aux_reduction=kinds)(1.0, X)


def test_a_key_among_the_parameters_is_refused():
    with pytest.raises(ValueError, match="has_state=True"):
        accumulating()(nnx.state(NnxNet()), BATCH)


@pytest.mark.parametrize("weight_fn", [None, lambda tokens: (tokens > 0).sum()])
@pytest.mark.on_cpu
@pytest.mark.sweep
def test_memory_and_program_are_flat_in_the_batch_and_sums_are_in_place(weight_fn):
    params = {"table": jnp.ones((4096, 64)), "blocks": jnp.ones((16, 64, 64))}

    def loss_fn(params, tokens):
        block = lambda h, w: (jnp.tanh(h @ w), None)
        return jnp.mean(jax.lax.scan(block, params["table"][tokens], params["blocks"])[0] ** 2)

    grad_fn = accumulating(loss_fn, 1, weight_fn)
    small, large = (grad_fn.lower(params, jnp.ones((rows, 8), int)) for rows in (8, 80))
    assert small.as_text().count("\n") == large.as_text().count("\n")
    scratch = [x.compile().memory_analysis().temp_size_in_bytes for x in (small, large)]
    assert scratch[1] <= scratch[0] * 1.01
    assert scratch[0] < 0.25 * sum(x.nbytes for x in params.values())
