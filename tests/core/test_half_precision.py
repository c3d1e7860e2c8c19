"""A bfloat16 buffer, and parameters in half precision."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import apply, assert_identical

import jaxaccum
from jaxaccum import GradientAccumulation

SGD = optax.sgd(1.0)


def narrow(steps):
    return GradientAccumulation(SGD, steps, buffer_dtype=jnp.bfloat16)


def mean_of(tx, grads, steps):
    """The negated update of a window in which every gradient is `grads`."""
    step = lambda carry, _: (apply(tx, *carry, grads), None)
    params = optax.tree.zeros_like(grads)
    return optax.tree.scale(-1, jax.lax.scan(step, (params, tx.init(params)), length=steps)[0][0])


@pytest.mark.parametrize("steps", [100, 512, 10_000])
@pytest.mark.sweep
def test_the_mean_of_ones_is_one_at_any_length(steps):
    mean = mean_of(narrow(steps), jnp.ones((100, 100)), steps)
    assert abs(mean.mean() - 1) < 0.003
    assert mean.std() < steps**0.5 / 256  # The limit that the manual gives.


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sweep
def test_any_value_is_summed_without_bias_and_each_leaf_has_its_own_noise(seed):
    rng = np.random.default_rng(seed)
    value = np.float32(rng.choice([-1, 1]) * 10 ** rng.uniform(-20, 20))
    first, second = mean_of(narrow(700), [jnp.full(5000, value)] * 2, 700)
    assert abs(np.mean(first / value) - 1) < 0.003
    assert abs(np.corrcoef(first / value, second / value)[0, 1]) < 0.05


@pytest.mark.slow
def test_the_engine_rounds_each_part_of_a_batch_anew():
    engine = jaxaccum.Engine(jnp.multiply, narrow(2), lambda y: y.sum(1).mean(), microbatch_size=1)
    state, _ = engine.fit(engine.init(jnp.zeros(5000)), [(np.ones((600, 1)), None)] * 2)
    assert abs(state.params.mean() + 1) < 0.003


def test_the_noise_depends_on_the_counters_alone():
    step = jax.jit(lambda state, grads: narrow(9).update(grads, state)[1])
    grads = jnp.linspace(1, 2, 64)
    state = step(narrow(9).init(grads), grads)
    assert_identical(step(jax.device_get(state), grads), step(state, grads))
    later = state._replace(updates=state.updates + 1)
    assert (step(later, grads).buffer != step(state, grads).buffer).any()


def test_rounding_keeps_special_values_and_the_derivative():
    values = jnp.array([np.nan, np.inf, -np.inf, 0, 1.5])
    add = lambda x: jaxaccum.accumulate_buffer(jnp.zeros(5, jnp.bfloat16), x, 2.0, seed=1)
    np.testing.assert_array_equal(np.float32(add(values)), 2 * values)
    assert jax.grad(lambda x: add(x).astype(float).sum())(jnp.full(5, 1.001)).tolist() == [2] * 5


def one_update(optimizer, param, grad, steps, by_flush=False, **options):
    tx = GradientAccumulation(optimizer, steps, **options)
    first = tx.init(param)
    updates, state = jax.jit(tx.update)(grad, first, param, flush=not by_flush)
    if by_flush:
        updates, state = jaxaccum.flush(tx, state, param)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, first)
    return updates, jaxaccum.report(state)


@pytest.mark.parametrize(("steps", "by_flush"), [(1, False), (2, False), (2, True)])
@pytest.mark.sweep
def test_float16_parameters_lose_no_unscaled_gradient(steps, by_flush):
    param, large, small = jnp.float16(0), jnp.float16(30000), jnp.float16(1e-8 * 2**15)
    update, report = one_update(SGD, param, large, steps, by_flush, loss_scale=0.25)
    assert update == 0 and report.skipped
    update, report = one_update(SGD, param, large, steps, by_flush, loss_scale=0.25, clip_norm=2)
    assert update == -2 and not report.skipped
    update, _ = one_update(optax.sgd(1e6), param, small, steps, by_flush, loss_scale=2**15)
    assert update.dtype == jnp.float16 and float(update) == pytest.approx(-0.01, rel=2e-3)


def test_a_small_gradient_of_float16_parameters_is_kept():
    tx, param = GradientAccumulation(optax.sgd(1e6), 1, loss_scale=2**15), jnp.float16(0)
    update, _ = tx.update(jnp.float16(1e-8 * 2**15), tx.init(param), param)
    assert update.dtype == jnp.float16 and float(update) == pytest.approx(-0.01, rel=2e-3)


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("optimizer", [SGD, optax.adamw(0.1)], ids=["sgd", "adamw"])
@pytest.mark.sweep
def test_wide_gradients_give_the_bare_optimizers_updates(optimizer, steps):
    param, grad = jnp.ones(2, jnp.bfloat16), jnp.array([1.001, -3e-8])
    bare, _ = jax.jit(optimizer.update)(grad, optimizer.init(param), param)
    update, _ = one_update(optimizer, param, grad, steps)
    assert update.dtype == bare.dtype == jnp.float32
    np.testing.assert_allclose(update, bare, rtol=1e-6)


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_optimizer_that_takes_no_wide_gradient_gets_a_narrow_one_unless_that_underflows():
    optimizer = optax.apply_if_finite(optax.sgd(1.0, momentum=0.5), 3)
    assert one_update(optimizer, jnp.bfloat16(0), jnp.float32(1.001), 2)[0] == -1
    with pytest.raises(ValueError, match="Use float32 parameters"):
        one_update(optimizer, jnp.float16(0), jnp.float32(1e-9), 2)
