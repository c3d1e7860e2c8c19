"""Unequal micro-batches equal the large batch, whatever the optimizer."""

import functools

import jax
import optax
import pytest
from helpers import (
    apply,
    assert_close,
    count_tokens,
    large_batch,
    mlp_params,
    relative_error,
    split,
    token_batch,
    token_loss,
    token_step,
    train,
)
from optimizers import OPTIMIZERS

from jaxaccum import GradientAccumulation

BATCHES = [token_batch(6, seed, empty=[0, 1] if seed == 1 else []) for seed in range(3)]
MICROBATCHES = [piece for batch in BATCHES for piece in split(batch, 2)]
loss_and_grads = jax.jit(jax.value_and_grad(token_loss))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sweep
def test_equals_the_large_batch_with_one_compilation(name):
    optimizer, traces = OPTIMIZERS[name](), []
    tx = GradientAccumulation(optimizer, 3)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, grads, keywords):
        traces.append(1)
        return apply(tx, params, state, grads, **keywords)

    params = mlp_params()
    state = tx.init(params)
    for index, batch in enumerate(MICROBATCHES):
        loss, grads = loss_and_grads(params, batch)
        keywords = {"weight": count_tokens(batch), "value": loss, "flush": index == 5}
        params, state = step(params, state, grads, keywords)
    assert relative_error(params, mlp_params()) > 1e-4
    assert_close(params, large_batch(optimizer, mlp_params(), BATCHES))
    assert len(traces) == 1


def test_without_weights_it_would_differ():
    tx = GradientAccumulation(optax.sgd(0.05), 3)
    step = lambda params, state, batch: apply(tx, params, state, loss_and_grads(params, batch)[1])
    params, _ = train(step, mlp_params(), tx.init(mlp_params()), MICROBATCHES[:3])
    assert relative_error(params, large_batch(optax.sgd(0.05), mlp_params(), BATCHES[:1])) > 1e-3


def test_weight_reaches_it_as_a_member_of_a_chain():
    tx = optax.chain(GradientAccumulation(optax.adam(0.1), 3), optax.scale(0.5))
    params, _ = train(token_step(tx), mlp_params(), tx.init(mlp_params()), MICROBATCHES)
    assert_close(params, large_batch(optax.adam(0.05), mlp_params(), BATCHES))


@pytest.mark.slow
def test_a_line_search_works_with_a_value_fn_of_the_whole_window():
    optimizer, params = optax.lbfgs(), mlp_params()
    loss, grads = loss_and_grads(params, BATCHES[0])
    search = {"grad": grads, "value_fn": lambda params: token_loss(params, BATCHES[0])}
    expected, _ = apply(optimizer, params, optimizer.init(params), grads, value=loss, **search)
    tx = GradientAccumulation(optimizer, 3)
    step = jax.jit(lambda *args, **keywords: apply(tx, *args, **keywords, **search))
    state = tx.init(params)
    for batch in MICROBATCHES[:3]:
        loss, grads = loss_and_grads(params, batch)
        params, state = step(params, state, grads, weight=count_tokens(batch), value=loss)
    assert_close(params, expected)
