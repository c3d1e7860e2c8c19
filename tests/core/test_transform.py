"""The arithmetic and the bookkeeping of a window."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import NAN, apply, assert_close, assert_identical, run_scalar, x64

import jaxaccum
from jaxaccum import GradientAccumulation

POLICIES = ["propagate", "skip_window", "skip_microbatch"]
SGD = optax.sgd(1.0)
ZERO, ONE = jnp.zeros(()), jnp.ones(())


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize(
    ("grads", "steps", "options", "expected"),
    [
        pytest.param([4, 0], 2, {"weights": [1, 3]}, -1, id="uneven token counts"),
        pytest.param([2], 1, {"weights": [0.25]}, -2, id="small total weight"),
        pytest.param([2, 4], 2, {"weights": [1e-9, 1e-9]}, -3, id="tiny total weight"),
        pytest.param([NAN, 3], 2, {"weights": [0, 5]}, -3, id="pure padding"),
        pytest.param([NAN], 1, {"weights": [0]}, 0, id="pure padding without a buffer"),
        pytest.param(
            [NAN, 1, 1, 1, 1, 1],
            2,
            {"optimizer": optax.apply_if_finite(SGD, 5)},
            -2,
            id="NaN in the buffer",
        ),
        pytest.param([10, -4], 2, {"clip_norm": 1}, -1, id="clip order"),
        pytest.param([0.2, 0.4], 2, {"clip_norm": 1}, -0.3, id="below the clip"),
        pytest.param([0, 0], 2, {"clip_norm": 1}, 0, id="clipping zeros"),
        pytest.param([1e30, 1e30], 2, {"clip_norm": 1}, -1, id="clipping a huge gradient"),
        pytest.param([NAN, 1, 2, 4], 2, {"nonfinite": "skip_window"}, -3, id="skip a window"),
        pytest.param([np.inf, 1, 2], 3, {"nonfinite": "skip_microbatch"}, -1.5, id="skip one"),
    ],
)
@pytest.mark.sweep
def test_result(grads, steps, options, expected, jit):
    assert run_scalar(grads, steps, jit=jit, **options)[0] == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sweep
def test_random_runs_match_a_float64_model(seed):
    rng = np.random.default_rng(seed)
    policy, steps = POLICIES[1 + seed % 2], int(rng.integers(1, 6))
    tx = GradientAccumulation(SGD, steps, clip_norm=1.0, nonfinite=policy)
    step = jax.jit(lambda *args, **keywords: apply(tx, *args, **keywords))
    params, expected, window, seen, updates = jnp.zeros(3), np.zeros(3), [], 0, 0
    state = tx.init(params)
    for _ in range(80):
        grad = rng.normal(size=3) + (NAN if rng.random() < 0.1 else 0)
        weight, flush = float(rng.choice([0, 0.25, 1, 700])), bool(rng.random() < 0.15)
        params, state = step(params, state, jnp.float32(grad), weight=weight, flush=flush)
        seen += 1
        if weight and (policy == "skip_window" or np.isfinite(grad).all()):
            window.append((grad, weight))
        if flush or seen == steps:
            if window and np.isfinite([g for g, _ in window]).all():
                mean = sum(g * w for g, w in window) / sum(w for _, w in window)
                expected -= mean / max(1, np.linalg.norm(mean))
                updates += 1
            window, seen = [], 0
        assert (state.micro_step, state.updates) == (seen, updates)
        assert_close(params, expected)


def test_propagate_spreads_nan_and_the_buffer_recovers():
    param, state, reports = run_scalar([NAN, 1], 2)
    assert np.isnan(param) and state.buffer == 0 and reports[-1].updated


def test_the_optimizers_clock_counts_windows():
    tx = GradientAccumulation(optax.adamw(0.1, weight_decay=0.5), 3)
    params = jnp.array([1.0, -2.0])
    state = tx.init(params)
    for index in range(6):
        new_params, new_state = apply(tx, params, state, jnp.ones(2))
        if index % 3 < 2:
            assert_identical((new_params, new_state.inner_state), (params, state.inner_state))
        params, state = new_params, new_state
    assert optax.tree.get(state, "count") == 2


def test_the_optimizer_executes_once_per_window():
    calls = []

    def counting(grads, _):
        jax.debug.callback(lambda: calls.append(1))
        return grads

    run_scalar([1] * 8, 4, optimizer=optax.stateless(counting))
    jax.effects_barrier()
    assert len(calls) == 2


def test_a_skipped_window_does_not_advance_the_schedule():
    optimizer = optax.sgd(lambda count: 10.0**count)
    param, _, reports = run_scalar([1, 1, np.inf, 1, 1, 1], 2, optimizer=optimizer, loss_scale=4)
    assert param == -11
    assert [int(r.consecutive_skips) for r in reports] == [0, 0, 0, 1, 1, 0]
    assert (reports[-1].updates, reports[-1].skipped_windows) == (2, 1)


def test_flush_closes_a_short_window_with_or_without_a_gradient():
    tx = GradientAccumulation(SGD, 4)
    before, state, _ = run_scalar([1] * 5, 4)
    assert apply(tx, jnp.array(before), state, ONE, flush=True)[0] == -2
    before, state, _ = run_scalar([1] * 6, 4)
    updates, state = jax.jit(lambda state: jaxaccum.flush(tx, state, ZERO))(state)
    assert (before + updates, state.micro_step, state.buffer, state.updates) == (-2, 0, 0, 2)


@pytest.mark.parametrize("steps", [1, 2])
def test_flush_does_nothing_on_an_empty_window(steps):
    optimizer = optax.adamw(0.1)
    _, state, _ = run_scalar([1, 2], steps, optimizer=optimizer, values=[1, 2])
    updates, after = jaxaccum.flush(GradientAccumulation(optimizer, steps), state, ONE)
    assert updates == 0 and not after.updated
    assert_identical(after._replace(updated=state.updated), state)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
@pytest.mark.parametrize(("values", "expected"), [(None, 7), ([3], 3)])
@pytest.mark.sweep
def test_flush_passes_a_value_only_if_the_window_has_one(wrap, values, expected):
    update = lambda grads, state, params=None, *, value=7.0: (grads * value, state)
    optimizer = optax.GradientTransformationExtraArgs(lambda _: (), update)
    _, state, _ = run_scalar([1], 4, optimizer=optimizer, values=values)
    flush = wrap(lambda state: jaxaccum.flush(GradientAccumulation(optimizer, 4), state, ZERO))
    assert flush(state)[0] == expected


def test_flush_under_jit_serves_an_optimizer_that_needs_a_value():
    optimizer = optax.chain(SGD, optax.contrib.reduce_on_plateau())
    _, state, _ = run_scalar([1], 4, optimizer=optimizer, values=[3])
    updates, state = jax.jit(lambda s: jaxaccum.flush(GradientAccumulation(optimizer, 4), s, ZERO))(
        state
    )
    assert (updates, optax.tree.get(state, "best_value")) == (-1, 3)


def test_reset_discards_only_the_open_window():
    _, state, _ = run_scalar([1, 1, NAN], 2, loss_scale=8)
    (state,) = jaxaccum.reset((state,))
    assert (state.micro_step, state.buffer, state.updates, state.loss_scale) == (0, 0, 1, 8)
    tx = GradientAccumulation(SGD, 2, loss_scale=8)
    assert apply(tx, ZERO, state, 8 * ONE, flush=True)[0] == -1


def test_steps_follow_a_schedule_of_updates_and_are_at_least_one():
    _, _, reports = run_scalar([1] * 7, lambda updates: jnp.array([2, -5, 3, 9])[updates])
    assert [bool(r.updated) for r in reports] == [0, 1, 1, 0, 0, 1, 0]
    assert GradientAccumulation(SGD, lambda _: 1).init(ZERO).buffer is not None


def test_a_window_finishes_as_it_began_under_other_steps():
    _, state, _ = run_scalar([1, 2], 4)
    tx, param, seen = GradientAccumulation(SGD, np.int64(2)), ZERO, []
    for grad in 3.0, 6.0, 1.0, 1.0:
        param, state = apply(tx, param, state, grad)
        seen.append(float(param))
    assert seen == [0, -3, -3, -4]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.sweep
def test_a_window_without_weight_changes_nothing(policy):
    scale = None if policy == "propagate" else jaxaccum.DynamicLossScale(growth_interval=2)
    options = {"nonfinite": policy, "loss_scale": scale, "optimizer": optax.adamw(0.1)}
    for first in ([1, 1], [NAN, NAN]) if scale else ([1, 1],):
        _, before, _ = run_scalar(first, 2, weights=[1, 1], **options)
        _, after, _ = run_scalar([*first, NAN, 1], 2, weights=[1, 1, 0, 0], **options)
        assert not after.updated and not after.skipped and after.last_weight == 0
        kept = "inner_state loss_scale good_windows consecutive_skips updates skipped_microbatches"
        assert_identical(*([getattr(s, name) for name in kept.split()] for s in (after, before)))


@pytest.mark.parametrize("weight", [-1, NAN, np.inf])
@pytest.mark.sweep
def test_a_bad_traced_weight_makes_the_microbatch_nonfinite(weight):
    results = [run_scalar([1, 3], 2, weights=[weight, 1], nonfinite=p)[0] for p in POLICIES]
    np.testing.assert_equal(results, [NAN, 0, -3])


@pytest.mark.slow
def test_the_logged_loss_is_the_windows_weighted_mean():
    plateau = optax.chain(SGD, optax.contrib.reduce_on_plateau())
    _, state, reports = run_scalar([1, 1], 2, values=[1, 3], optimizer=plateau)
    assert reports[-1].value == optax.tree.get(state, "best_value") == 2
    _, _, reports = run_scalar(
        [1, NAN, NAN, 5, 9],
        4,
        values=[1, 50, NAN, 5, 9],
        weights=[3, 1, 0, 1, 1],
        nonfinite="skip_microbatch",
    )
    assert (reports[-1].value, reports[-1].weight, reports[-1].grad_norm) == (2, 4, 2)


def test_flags_tell_what_this_very_call_did():
    _, _, reports = run_scalar([1, 1, NAN, 1, 1], 2, nonfinite="skip_microbatch")
    assert [bool(r.updated) for r in reports] == [0, 1, 0, 1, 0]
    assert [bool(r.skipped) for r in reports] == [0, 0, 1, 0, 0]
    assert (reports[-1].skipped_microbatches, reports[-1].skipped_windows) == (1, 0)


def test_other_keywords_reach_the_optimizer_from_the_closing_step():
    update = lambda grads, state, params=None, *, rate, **_: (grads * rate, state)
    tx = GradientAccumulation(optax.GradientTransformationExtraArgs(lambda _: (), update), 2)
    _, state = tx.update(ONE, tx.init(ZERO), rate=3.0)
    assert tx.update(ONE, state, rate=5.0)[0] == 5
    assert jaxaccum.flush(tx, state, ZERO, rate=7.0)[0] == 7


def test_handlers_run_in_order_before_clipping_and_never_on_a_skipped_window():
    seen = []

    def record(grad):
        jax.debug.callback(lambda x: seen.append(float(x)), grad)
        return grad + 1

    options = {"handlers": [record, optax.trace(0.5), optax.scale(2)], "loss_scale": 16}
    param, _, reports = run_scalar([1, 3, NAN, 0, 4, 4], 2, clip_norm=10, **options)
    jax.effects_barrier()
    assert seen == [2, 4] and reports[-1].grad_norm == 4
    assert param == pytest.approx(-6 - 10)  # The second is (5 + 3 / 2) * 2, clipped.


def test_the_mean_of_many_bfloat16_ones_is_one():
    tx = GradientAccumulation(SGD, 1024)
    param = jnp.zeros((), jnp.bfloat16)
    step = lambda carry, grad: (apply(tx, *carry, grad), None)
    (param, state), _ = jax.lax.scan(step, (param, tx.init(param)), jnp.ones(1024, jnp.bfloat16))
    assert (param, param.dtype, state.buffer.dtype) == (-1, jnp.bfloat16, jnp.float32)


def test_complex_and_float64_are_kept():
    tx = GradientAccumulation(SGD, 3, clip_norm=100, buffer_dtype=jnp.bfloat16)
    param = jnp.zeros((), jnp.complex64)
    param, state = apply(tx, param, tx.init(param), jnp.array(1 + 2j), flush=True)
    assert_close((param, state.last_grad_norm), (-1 - 2j, 5**0.5))
    with x64():
        tx, param = GradientAccumulation(SGD, 3), jnp.zeros((), jnp.float64)
        state, step = tx.init(param), jax.jit(lambda *a, **k: apply(tx, *a, **k))
        for weight in 0.1, 0.7, 1.3:
            param, state = step(param, state, jnp.float64(1 + 1e-12), weight=weight)
        assert abs(float(param) + 1 + 1e-12) < 1e-15


def test_buffer_dtype_changes_the_buffer_but_not_what_the_optimizer_gets():
    dtypes = []
    spy = optax.stateless(lambda grad, _: dtypes.append(grad.dtype) or -grad)
    param, state, _ = run_scalar([1, 2], 2, optimizer=spy, buffer_dtype=jnp.bfloat16)
    assert (param, state.buffer.dtype, dtypes) == (-1.5, jnp.bfloat16, [jnp.float32])


def test_the_norm_of_a_large_leaf_is_accurate():
    grads = jnp.full((2048, 2048), 0.1)
    tx = GradientAccumulation(SGD, 1)
    _, state = jax.jit(tx.update)(grads, tx.init(grads))
    assert float(state.last_grad_norm) == pytest.approx(204.8, rel=5e-5)


def test_buffer_operations():
    buffer = jaxaccum.accumulate_buffer({"w": jnp.ones(2)}, {"w": jnp.array([2.0, np.inf])}, 0.5)
    assert buffer["w"].tolist() == [2, np.inf]
    assert jaxaccum.clear_buffer(buffer)["w"].tolist() == [0, 0]
    assert jax.jit(jaxaccum.clear_buffer)(buffer)["w"].tolist() == [0, 0]
