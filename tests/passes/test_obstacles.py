"""Where a gradient has to exist whole, the results are right and one warning says why."""

import inspect
import warnings

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_close
from stacked import PARAMS, batches, blocks, holds_stack_gradient, loss_and_count, step_of

import jaxaccum
from jaxaccum import GradientAccumulation, fuse

TX = GradientAccumulation(optax.sgd(0.1), 3)
TOKENS = batches(2)[0]


def warning_of(step, *args):
    """Checks the results too."""
    args = args or (PARAMS, TX.init(PARAMS), TOKENS)
    with pytest.warns(UserWarning) as caught:
        actual = jax.jit(fuse(step))(*args)
    assert_close(*(jax.tree.map(jnp.nan_to_num, x) for x in (actual, jax.jit(step)(*args))))
    (warning,) = caught
    return str(warning.message)


def line_of(fn):
    return f"{__file__}:{inspect.getsourcelines(fn)[1]}"


TREATMENTS = {
    "also reads it": lambda grads: (grads, optax.tree.norm(grads)),
    "changes it before update, with mul": lambda grads: (optax.tree.scale(0.5, grads), None),
    "changes it before update": lambda g: (optax.clip_by_global_norm(1).update(g, ())[0], None),
    "with nan_to_num": lambda grads: (jax.tree.map(jnp.nan_to_num, grads), None),
}


@pytest.mark.parametrize("cause", TREATMENTS)
@pytest.mark.sweep
def test_a_gradient_that_the_step_uses(cause):
    message = warning_of(step_of(TX, treat=TREATMENTS[cause]))
    assert cause in message and line_of(TREATMENTS[cause]) in message
    assert "clip_norm=" in message and "(32, 32, 32)" in message


@pytest.mark.slow
def test_the_other_leaves_are_still_fused():
    step = step_of(TX, treat=lambda grads: (grads, grads["embedding"]))
    message = warning_of(step)
    assert "returns it" in message and "(24, 32)" in message and "(32, 32, 32)" not in message
    with pytest.warns(UserWarning):
        assert not holds_stack_gradient(fuse(step), PARAMS, TX.init(PARAMS), TOKENS)


def test_a_norm_that_is_never_used_is_no_obstacle():
    step = step_of(TX, treat=lambda grads: (grads, optax.tree.norm(grads) is None))
    with warnings.catch_warnings(action="error"):
        assert not holds_stack_gradient(fuse(step), PARAMS, TX.init(PARAMS), TOKENS)


@pytest.mark.slow
def test_skip_microbatch():
    tx = GradientAccumulation(optax.sgd(0.1), 3, nonfinite="skip_microbatch")
    assert 'Use "skip_window"' in warning_of(step_of(tx))


MODELS = {
    "out of a cond": lambda h, stack: jax.lax.cond(h.sum() > 0, blocks, lambda h, _: h, h, stack),
    "passes through mul": lambda h, stack: blocks(h, stack * jnp.tri(32)),
    "passes through where": lambda h, stack: blocks(h, jnp.where(stack > 0, stack, 0)),
    "out of a scan": lambda h, stack: jax.lax.scan(
        lambda h, w: (jnp.tanh(h @ w[0] @ w[1]), None), h, (stack, stack.swapaxes(1, 2))
    )[0],
}


@pytest.mark.parametrize("cause", MODELS)
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.checkpoint], ids=["bare", "in checkpoint"])
@pytest.mark.sweep
def test_a_model_that_cannot_be_taken_apart(cause, wrap):
    def loss_fn(params, tokens):
        return wrap(MODELS[cause])(params["embedding"][tokens], params["stack"]).sum(), 1

    message = warning_of(step_of(TX, loss_fn))
    assert cause in message and line_of(MODELS[cause]) in message


@pytest.mark.slow
def test_a_gradient_that_is_an_argument():
    message = warning_of(lambda *args: TX.update(*args), PARAMS, TX.init(PARAMS))
    assert "argument of the step" in message


def test_a_step_without_an_update():
    step = lambda params, *_: optax.sgd(0.1).update(params, optax.sgd(0.1).init(params))
    assert "found no update" in warning_of(step)


def test_an_update_under_vmap():
    def step(params, state, tokens):  # Square, so that no shape shows which axis is mapped.
        grads = jax.grad(lambda x: jnp.sum(jnp.cumsum(x) ** 2))(params["stack"][0])
        add = lambda total, grad: jaxaccum.accumulate_buffer(total, grad, 0.5)
        return jax.vmap(add, (0, 1))(params["stack"][1], grads)

    assert "under vmap" in warning_of(step)


@pytest.mark.parametrize("derive", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_derivative_of_the_update_is_not_taken_for_the_addition(derive, shape):
    def after_update(w, scale):
        grads = jax.grad(lambda w: scale * jnp.sum(w**3))(w)
        return jnp.sum(jaxaccum.accumulate_buffer(w * scale, grads, scale) ** 2)

    step = lambda w, scale: derive(after_update, (0, 1))(w, scale)
    assert "under vmap, grad" in warning_of(step, jnp.full(shape, 0.7), 1.3)


@pytest.mark.slow
def test_a_call_without_jit():
    step, args = step_of(TX), (PARAMS, TX.init(PARAMS), TOKENS)
    with pytest.warns(UserWarning, match="only under jit"):
        assert_close(fuse(jax.jit(step))(*args)[1].buffer, jax.jit(step)(*args)[1].buffer)


def test_it_warns_once_however_often_it_is_traced():
    fused = fuse(step_of(TX, loss_and_count, TREATMENTS["also reads it"]))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for rows in 2, 3:
            jax.eval_shape(fused, PARAMS, TX.init(PARAMS), batches(2, rows)[0])
    assert len(caught) == 1
