"""A fused step gives the results of the step as written, and holds no whole gradient."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import stacked
from helpers import assert_close, assert_identical, relative_error
from random_programs import fused_error_of
from stacked import PARAMS, batches, holds_stack_gradient, loss_and_count, run, scratch, step_of

import jaxaccum
from jaxaccum import GradientAccumulation, fuse

pytestmark = pytest.mark.filterwarnings("error")
SGD = optax.sgd(0.1, momentum=0.9)
TX = GradientAccumulation(SGD, 3)
BATCHES = batches(7)


def assert_fuses(step, params, state, tokens=BATCHES, tolerance=1e-5):
    fused = jax.jit(fuse(step))
    assert not holds_stack_gradient(fused, params, state, tokens[0])
    actual, expected = (run(fn, params, state, tokens) for fn in (fused, jax.jit(step)))
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    assert_close(*(jax.tree.map(jnp.nan_to_num, x) for x in (actual, expected)), tolerance)
    assert relative_error(actual[0], params) > 5e-4


def test_it_gives_the_update_of_the_large_batch():
    tx = GradientAccumulation(SGD, 4)
    params, _ = run(jax.jit(fuse(step_of(tx))), PARAMS, tx.init(PARAMS), BATCHES[:4])
    grads, _ = jax.grad(loss_and_count, has_aux=True)(PARAMS, np.concatenate(BATCHES[:4]))
    assert_close(params, optax.tree.add_scale(PARAMS, -0.1, grads))


@pytest.mark.on_cpu
def test_it_saves_the_memory_of_a_gradient():
    step, args = step_of(TX), (PARAMS, TX.init(PARAMS), BATCHES[0])
    assert holds_stack_gradient(step, *args) and scratch(step, *args) > 1
    assert scratch(fuse(step), *args) < 0.3


OPTIONS = {
    "clipping": {"clip_norm": 0.1},
    "a schedule": {"steps": lambda updates: updates + 2},
    "steps=1": {"steps": 1},
    "a handler": {"handlers": [optax.clip(0.01)]},
    "a fixed scale": {"loss_scale": 128},
    "a dynamic scale": {"loss_scale": jaxaccum.DynamicLossScale(4, growth_interval=1)},
    "skip_window": {"nonfinite": "skip_window"},
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.sweep
def test_an_option_of_the_transform(options):
    tx = GradientAccumulation(SGD, **{"steps": 3, **OPTIONS[options]})
    assert_fuses(step_of(tx), PARAMS, tx.init(PARAMS), tolerance=1e-4)


@pytest.mark.slow
def test_a_flush_that_is_known_or_traced():
    assert_fuses(step_of(TX, flush=True), PARAMS, TX.init(PARAMS), tolerance=1e-4)
    traced = lambda params, state, x: step_of(TX, flush=x[0] > 11)(params, state, x)
    assert_fuses(traced, PARAMS, TX.init(PARAMS), tolerance=1e-4)


@pytest.mark.slow
def test_steps_1_without_parameters():
    tx = GradientAccumulation(SGD, 1)

    def step(params, state, tokens):
        grads, count = jax.grad(loss_and_count, has_aux=True)(params, tokens)
        updates, state = tx.update(grads, state, weight=count)
        return optax.apply_updates(params, updates), state

    assert_fuses(step, PARAMS, tx.init(PARAMS), BATCHES[:3])


@pytest.mark.slow
def test_autocast_skips_the_same_windows():
    tx = GradientAccumulation(SGD, 2, loss_scale=jaxaccum.DynamicLossScale(2**22, 2, 2**-12))
    step = step_of(tx, jaxaccum.autocast(loss_and_count, jnp.float16))
    assert_fuses(step, PARAMS, tx.init(PARAMS), BATCHES[:6], tolerance=2e-3)
    report = jaxaccum.report(run(jax.jit(fuse(step)), PARAMS, tx.init(PARAMS), BATCHES)[1])
    assert (report.skipped_windows, report.updates) == (1, 2)


@pytest.mark.slow
def test_bfloat16_parameters():
    params = optax.tree.cast(PARAMS, jnp.bfloat16)
    step = step_of(TX)
    fused, plain = (jax.jit(fn)(params, TX.init(params), BATCHES[0]) for fn in (fuse(step), step))
    assert relative_error(fused[1].buffer, plain[1].buffer) < 2**-7


@pytest.mark.slow
def test_a_bfloat16_buffer_is_right_on_average_and_each_layer_has_its_own_noise():
    tx = GradientAccumulation(SGD, 1000, buffer_dtype=jnp.bfloat16)
    slopes = jnp.asarray(np.random.default_rng(0).uniform(1, 2, (32, 32)), jnp.float32)

    def loss_fn(params, _):  # Every layer has the same gradient.
        return jax.lax.map(lambda w: jnp.sum(w * slopes), params["stack"]).sum(), 1

    step, state = jax.jit(fuse(step_of(tx, loss_fn))), tx.init(PARAMS)
    assert not holds_stack_gradient(step, PARAMS, state, 0)
    sums = np.float64(run(step, PARAMS, state, [0] * 600)[1].buffer["stack"])
    assert np.mean(sums / (0.6 * np.float64(slopes))) == pytest.approx(1, abs=2e-3)
    assert np.mean(sums[0] == sums[1]) < 0.2


@pytest.mark.slow
def test_a_tied_embedding_in_a_bfloat16_buffer_gives_no_warning():
    tx = GradientAccumulation(SGD, 3, buffer_dtype=jnp.bfloat16)
    step, args = step_of(tx), (PARAMS, tx.init(PARAMS), BATCHES[0])
    fused, plain = (jax.jit(fn)(*args)[1].buffer for fn in (fuse(step), step))
    assert relative_error(fused, plain) < 2**-7


@pytest.mark.slow
def test_a_step_that_is_jitted_and_has_run():
    step = jax.jit(step_of(TX))
    step(PARAMS, TX.init(PARAMS), BATCHES[0])
    assert_fuses(step, PARAMS, TX.init(PARAMS))


@pytest.mark.slow
def test_a_weight_that_comes_from_the_same_jit_as_the_gradient():
    def step(params, state, tokens):
        grads, count = jax.jit(jax.grad(loss_and_count, has_aux=True))(params, tokens)
        updates, state = TX.update(grads, state, params, weight=count)
        return optax.apply_updates(params, updates), state

    assert_fuses(step, PARAMS, TX.init(PARAMS))


def _scanned(params, state, tokens):
    body = lambda carry, tokens: (step_of(TX)(*carry, tokens)[:2], None)
    return jax.lax.scan(body, (params, state), jnp.stack([tokens, tokens[::-1]]))[0]


def _twice(params, state, tokens):
    return step_of(TX)(*step_of(TX)(params, state, tokens)[:2], tokens[::-1])


def _looped(params, state, tokens):
    body = lambda _, carry: step_of(TX)(*carry, tokens)[:2]
    return jax.lax.fori_loop(0, tokens[0] % 2 + 1, body, (params, state))


def _branched(params, state, tokens):
    idle = lambda params, state, _: (params, state, None)
    return jax.lax.cond(tokens[0] > 0, step_of(TX), idle, params, state, tokens)


@pytest.mark.parametrize("step", [_scanned, _twice, _looped, _branched])
@pytest.mark.slow
def test_a_step_inside_a_larger_one(step):
    assert_fuses(step, PARAMS, TX.init(PARAMS), BATCHES[:5], tolerance=1e-4)


@pytest.mark.slow
def test_a_fused_step_under_scan_and_vmap():
    def window(step, params, tokens):
        body = lambda carry, tokens: (step(*carry, tokens)[:2], None)
        return jax.lax.scan(body, (params, TX.init(params)), tokens)[0][0]

    tokens = np.stack([BATCHES[:3], BATCHES[3:6]])
    fused, plain = (
        jax.jit(jax.vmap(functools.partial(window, step, PARAMS)))(tokens)
        for step in (fuse(step_of(TX)), step_of(TX))
    )
    assert_close(fused, plain)


@pytest.mark.parametrize("shares_backward_pass", [True, False])
@pytest.mark.on_cpu
@pytest.mark.slow
def test_two_optimizers(shares_backward_pass):
    other = GradientAccumulation(optax.adam(0.01, eps=1e-3), 2)
    grad_fn = jax.grad(loss_and_count, has_aux=True)

    def step(params, states, tokens):
        grads, count = grad_fn(params, tokens)
        update, first = other.update(grads["embedding"], states[0], weight=count)
        params = {**params, "embedding": params["embedding"] + update}
        if not shares_backward_pass:
            grads, count = grad_fn(params, tokens)
        update, second = TX.update(grads["stack"], states[1], weight=count)
        return {**params, "stack": params["stack"] + update}, (first, second)

    states = other.init(PARAMS["embedding"]), TX.init(PARAMS["stack"])
    assert scratch(fuse(step), PARAMS, states, BATCHES[0]) < 0.3
    fused, plain = (run(jax.jit(fn), PARAMS, states, BATCHES) for fn in (fuse(step), step))
    assert_close(*(jax.tree.map(jnp.nan_to_num, x) for x in (fused, plain)), 1e-4)


@pytest.mark.slow
def test_parameters_that_are_unused_scalar_integer_or_used_only_together():
    params = {**PARAMS, "unused": jnp.ones(3), "gain": 1.5, "a": jnp.ones(2), "b": jnp.ones(2)}
    params["integer"] = jnp.int32(2)

    def loss_fn(params, tokens):
        loss, count = loss_and_count(params, tokens)
        return loss * params["gain"] * jnp.sin(params["a"] + params["b"]).sum() / 4, count

    def step(params, state, tokens):
        grads, count = jax.grad(loss_fn, has_aux=True, allow_int=True)(params, tokens)
        updates, state = TX.update(grads, state, params, weight=count)
        return optax.apply_updates(params, updates), state

    assert_fuses(step, params, TX.init(params), BATCHES[:4])


@pytest.mark.slow
def test_the_tiled_loss_with_a_learned_first_state():
    def loss_fn(params, tokens):
        h = stacked.blocks(params["start"], params["stack"]) + params["embedding"][tokens]
        return jaxaccum.linear_cross_entropy(h / 8, params["embedding"], tokens, chunk_size=1), 2

    params = {**PARAMS, "start": jnp.ones((2, 32))}
    assert_fuses(step_of(TX, loss_fn), params, TX.init(params), BATCHES[:4])


@pytest.mark.slow
def test_side_effects_keep_their_order():
    seen = []
    note = lambda name: jax.debug.callback(lambda: seen.append(name), ordered=True)

    def step(params, state, tokens):
        note("first")
        result = step_of(TX, treat=lambda grads: (grads, note("second")))(params, state, tokens)
        note("third")
        return result

    jax.block_until_ready(jax.jit(fuse(step))(PARAMS, TX.init(PARAMS), BATCHES[0]))
    jax.effects_barrier()
    assert seen == ["first", "second", "third"]


@pytest.mark.slow
def test_it_keeps_the_signature_static_arguments_and_other_results():
    def train(params, state, tokens, *, name):
        """Trains."""
        return step_of(TX)(params, state, tokens)[0], len(name)

    fused = fuse(train)
    assert inspect.signature(fused) == inspect.signature(train) and fused.__doc__ == "Trains."
    jitted = jax.jit(fused, static_argnames="name")
    assert jitted(PARAMS, TX.init(PARAMS), BATCHES[0], name="four")[1] == 4
    with pytest.raises(TypeError, match="step must be a function"):
        fuse(TX)


def test_the_mark_adds_no_operation():
    add = lambda total, grad: jaxaccum.accumulate_buffer(total, grad, 0.5)
    text = jax.jit(add).lower(PARAMS, PARAMS).as_text()
    assert "add_to_buffer" in text and "custom_call" not in text
    assert_identical(jax.jit(add)(PARAMS, PARAMS), jax.tree.map(lambda x: x + x / 2, PARAMS))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sweep
def test_a_random_step(seed):
    assert fused_error_of(seed) < 1e-4
