import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from helpers import (
    assert_close,
    count_tokens,
    large_batch,
    mlp_params,
    split,
    token_batch,
    token_loss,
)

import jaxaccum

BATCH = token_batch(10)
EXPECTED = lambda: large_batch(optax.adam(0.1), mlp_params(), split(BATCH, 6))
TX = jaxaccum.GradientAccumulation(optax.adam(0.1), 3, loss_scale=16)


class Model(nnx.Module):
    def __init__(self):
        self.b1, self.w1, self.w2 = map(nnx.Param, jax.tree.leaves(mlp_params()))

    def __getitem__(self, name):
        return getattr(self, name)[...]


@pytest.mark.slow
def test_the_cell_applies_in_place_and_counts_updates():
    traces = []

    @nnx.jit
    def step(cell, batch, flush):
        traces.append(1)
        grads = nnx.grad(lambda m: jaxaccum.scale_loss(token_loss(m, batch), cell))(cell.model)
        return cell(token_loss(cell.model, batch), grads, weight=count_tokens(batch), flush=flush)

    model = Model()
    cell, counts = jaxaccum.AccumulationCell(model, TX), []
    for batch, flush in jaxaccum.windows(split(BATCH, 2), 3):
        expected_loss = token_loss(model, batch)
        assert_close(step(cell, batch, flush), expected_loss)
        counts.append((int(cell.step), int(cell.optimizer.step[...])))
    assert counts == [(n, n) for n in (0, 0, 1, 1, 2)] and len(traces) == 1
    assert_close(nnx.state(model), EXPECTED())
    assert not any(x.any() for x in jax.tree.leaves(cell.optimizer.opt_state.buffer))


@pytest.mark.slow
def test_the_train_state_takes_keywords_and_counts_updates():
    class WithExtra(jaxaccum.TrainState):
        extra: jax.Array

    traces = []

    def step(state, batch, flush):
        traces.append(1)
        loss, grads = jax.value_and_grad(token_loss)(state.params, batch)
        grads = jax.tree.map(lambda x: jaxaccum.scale_loss(x, state), grads)
        keywords = {"weight": count_tokens(batch), "value": loss, "flush": flush}
        return state.apply_gradients(grads=grads, extra=state.extra + 1, **keywords)

    step = jax.jit(step, donate_argnums=0)
    state, counts = (
        WithExtra.create(apply_fn=None, params=mlp_params(), tx=TX, extra=jnp.int32(0)),
        [],
    )
    for batch, flush in jaxaccum.windows(split(BATCH, 2), 3):
        state = step(state, batch, flush)
        counts.append(int(state.step))
    assert (counts, state.extra, len(traces)) == ([0, 0, 1, 1, 2], 5, 1)
    assert_close(state.params, EXPECTED())


def test_both_need_an_accumulation():
    with pytest.raises(ValueError, match="GradientAccumulation"):
        jaxaccum.AccumulationCell(Model(), optax.sgd(1.0))
    with pytest.raises(ValueError, match="GradientAccumulation"):
        jaxaccum.TrainState.create(apply_fn=None, params=mlp_params(), tx=optax.sgd(1.0))
