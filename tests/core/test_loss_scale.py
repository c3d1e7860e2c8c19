import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    NAN,
    apply,
    assert_close,
    assert_identical,
    mlp_params,
    run_scalar,
    split,
    token_batch,
    token_step,
    train,
)

import jaxaccum
from jaxaccum import DynamicLossScale, GradientAccumulation


def scales(reports):
    return [float(report.loss_scale) for report in reports]


@pytest.mark.parametrize("floor", [1, 2.0**-5])
def test_the_scale_stays_within_its_bounds_and_the_report_shows_a_stuck_run(floor):
    rule = DynamicLossScale(growth_factor=10, growth_interval=1, min_scale=floor)
    _, _, reports = run_scalar([1] * 70 + [np.inf] * 200, 1, loss_scale=rule)
    assert max(scales(reports)) == reports[69].loss_scale == rule.max_scale
    assert min(scales(reports)) == reports[-1].loss_scale == floor
    assert reports[-1].consecutive_skips == 200


@pytest.mark.parametrize("policy", ["skip_window", "skip_microbatch"])
def test_one_backoff_per_window_and_only_when_it_closes(policy):
    rule = DynamicLossScale(init_scale=64, growth_interval=2)
    param, _, reports = run_scalar([NAN, NAN, 3] + [1] * 6, 3, loss_scale=rule, nonfinite=policy)
    assert scales(reports) == [64, 64, 32, 32, 32, 32, 32, 32, 64]
    assert param == pytest.approx(-2 if policy == "skip_window" else -5)


def test_a_window_whose_microbatches_all_overflow_is_a_skip():
    rule = DynamicLossScale(init_scale=64)
    _, state, _ = run_scalar([np.inf] * 2, 2, loss_scale=rule, nonfinite="skip_microbatch")
    assert (state.loss_scale, state.consecutive_skips, state.skipped_microbatches) == (32, 1, 2)


def test_a_fixed_scale_never_moves():
    param, _, reports = run_scalar([NAN, 1, 1], 1, loss_scale=128)
    assert (param, scales(reports)) == (-2, [128] * 3)


def test_without_a_scale_the_loss_is_untouched():
    state, loss = GradientAccumulation(optax.sgd(1.0), 2).init(0.0), jnp.ones((), jnp.float16)
    assert jaxaccum.scale_loss(loss, state) is loss and jaxaccum.report(state).loss_scale == 1


@pytest.mark.slow
def test_the_scale_does_not_change_a_clipped_run():
    def fit(scale):
        tx = GradientAccumulation(optax.sgd(0.5), 2, clip_norm=0.1, loss_scale=scale)
        return train(token_step(tx), mlp_params(), tx.init(mlp_params()), split(token_batch(8), 2))

    (params, state), (scaled_params, scaled_state) = fit(1), fit(1024)
    assert state.last_grad_norm > 0.1
    assert_identical((scaled_params, scaled_state.last_grad_norm), (params, state.last_grad_norm))


def test_a_skipped_window_leaves_everything_bit_identical():
    optimizer = optax.adamw(optax.linear_schedule(0.1, 0, 5))
    tx = GradientAccumulation(
        optimizer, 2, loss_scale=DynamicLossScale(), handlers=[optax.ema(0.9)]
    )
    step, batches = token_step(tx), split(token_batch(8), 2)
    batches[2]["x"][0] = NAN
    kept = lambda params, state: (params, state.inner_state, state.handler_states)
    before = train(step, mlp_params(), tx.init(mlp_params()), batches[:2])
    after = train(step, *before, batches[2:])
    assert after[1].skipped
    assert_identical(kept(*after), kept(*before))


@pytest.mark.parametrize("policy", ["skip_window", "skip_microbatch"])
@pytest.mark.parametrize("size", [1e20, 3e38])
def test_large_finite_gradients_are_no_overflow(size, policy):
    tx = GradientAccumulation(optax.sgd(1.0), 2, loss_scale=4, nonfinite=policy)
    params, grads = jnp.zeros((2, 2)), jnp.full((2, 2), size)
    state = tx.init(params)
    for _ in range(2):
        params, state = apply(tx, params, state, grads)
    assert_close((params, state.last_grad_norm), (np.full((2, 2), -size / 4), size / 2))


def test_float16_gradients_are_unscaled_in_float32():
    tx = GradientAccumulation(optax.sgd(1.0), 2, loss_scale=2**24, handlers=[optax.scale(2.0**24)])
    param, grad = jnp.zeros((), jnp.float16), jnp.float16(0.125)
    assert apply(tx, param, tx.init(param), grad, weight=1e6, flush=True)[0] == -0.125


@pytest.mark.slow
def test_float16_learns_only_with_a_scale():
    x = jax.random.normal(jax.random.key(0), (32, 8))
    y = x @ jnp.ones((8, 2))
    error = lambda w: jnp.mean((x @ w - y) ** 2)
    # So small a loss has gradients below the smallest float16.
    loss_fn = jaxaccum.autocast(lambda w: error(w) * 1e-8, jnp.float16)

    def fit(loss_scale):
        tx = GradientAccumulation(optax.adam(0.1, eps=1e-20), 2, loss_scale=loss_scale)

        def step(_, carry):
            w, state = carry
            grads = jax.grad(lambda w: jaxaccum.scale_loss(loss_fn(w), state))(w)
            return apply(tx, w, state, grads)

        w = jnp.zeros((8, 2))
        return error(jax.lax.fori_loop(0, 200, step, (w, tx.init(w)))[0]) / error(w)

    assert fit(None) == pytest.approx(1) and fit(DynamicLossScale()) < 0.01
