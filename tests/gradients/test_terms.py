"""Losses and outputs that are `Mean`s, against the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, make_mesh, mlp_params, predict, split, token_batch

import jaxaccum
from jaxaccum import Mean

# Rows 2 and 3 have no tokens, and rows 4 to 7 do not count as sequences.
BATCH = token_batch(12, empty=(2, 3)) | {"rated": np.float32(np.arange(12) // 4 != 1)}


def two_terms(outputs, batch):
    errors = jnp.square(outputs - batch["y"]).sum(-1)
    return {
        "tokens": Mean((errors * batch["mask"]).sum(), batch["mask"].sum()),
        "rows": Mean((outputs[:, 0, 0] ** 2 * batch["rated"]).sum(), batch["rated"].sum()),
    }


def one_term(outputs, batch):
    return two_terms(outputs, batch)["tokens"]


def counted_by_the_model(outputs, batch):
    positive = Mean(jnp.sum(outputs, where=outputs > 0), (outputs > 0).sum())
    return {"positive": positive, "tokens": one_term(outputs, batch)}


def over_all_rows(outputs, batch):
    """The rows that are not counted add to the total too."""
    return Mean(jnp.sum(outputs**2) / 8, batch["rated"].sum())


def with_such_a_term(outputs, batch):
    return {"all": over_all_rows(outputs, batch), "tokens": one_term(outputs, batch)}


def nan_on_padding(outputs, batch):
    term = one_term(outputs, batch)
    return Mean(term.total / term.count * term.count, term.count)


def with_an_empty_term(outputs, batch):
    return {**two_terms(outputs, batch), "none": Mean(outputs.sum(), 0)}


def whole(criterion):
    def loss_fn(params):
        terms = criterion(predict(params, BATCH["x"]), BATCH)
        terms = terms.values() if isinstance(terms, dict) else [terms]
        return sum(term.total / jnp.maximum(term.count, 1) * (term.count > 0) for term in terms)

    return jax.jit(jax.value_and_grad(loss_fn))(mlp_params())


def loss_of(criterion):
    return lambda params, batch: criterion(predict(params, batch["x"]), batch)


def engine_for(criterion, steps=1, mesh=None, **options):
    tx = jaxaccum.GradientAccumulation(optax.sgd(1.0), steps, mesh=mesh, loss_scale=8)
    return jaxaccum.Engine(predict, tx, criterion, batch_fn=lambda b: (b["x"], b), **options)


@pytest.mark.parametrize(
    ("criterion", "options"),
    [
        (nan_on_padding, {"microbatch_size": 2}),
        (over_all_rows, {"microbatch_size": 2}),
        (with_such_a_term, {"microbatch_size": 4, "mesh": 2}),
        (two_terms, {"microbatch_size": 2, "weight_fn": lambda batch: batch["mask"].sum()}),
        (counted_by_the_model, {"microbatch_size": 5}),
        (with_an_empty_term, {"microbatch_size": 2}),
    ],
)
@pytest.mark.sweep
def test_value_and_grad_and_the_engine_give_the_whole_batchs_gradient(criterion, options):
    if "mesh" in options:
        options = {**options, "mesh": make_mesh(options["mesh"])}
    loss, grads = whole(criterion)
    grad_fn = jaxaccum.value_and_grad(loss_of(criterion), **options)
    assert_close(jax.jit(grad_fn)(mlp_params(), BATCH), (loss, grads))
    engine = engine_for(criterion, **options)
    state, logs = engine.train_step(engine.init(mlp_params()), BATCH)
    assert_close((logs["loss"], logs["value"]), (loss, loss))
    assert_close(state.params, optax.tree.sub(mlp_params(), grads))


@pytest.mark.slow
def test_replicas_share_their_denominators_without_micro_batches():
    engine, (loss, grads) = engine_for(two_terms, mesh=make_mesh(2)), whole(two_terms)
    state, logs = engine.train_step(engine.init(mlp_params()), BATCH)
    assert_close(logs["loss/tokens"] + logs["loss/rows"], loss)
    assert_close(state.params, optax.tree.sub(mlp_params(), grads))


@pytest.mark.parametrize("by_grad", [False, True])
@pytest.mark.sweep
def test_a_single_mean_works_across_a_window(by_grad):
    engine = engine_for(one_term, steps=6)
    state = engine.init(mlp_params())
    for batch in split(BATCH, 2):
        if by_grad:
            cotangent = jax.grad(engine.calc_loss)(engine.forward(state, batch["x"]), batch)
            state, logs = engine.step(engine.backward_by_grad(state, batch, cotangent))
        else:
            state, logs = engine.train_step(state, batch)
    assert_close(state.params, optax.tree.sub(mlp_params(), whole(one_term)[1]))
    assert logs["weight"] == BATCH["mask"].sum()


@pytest.mark.parametrize("criterion", [over_all_rows, nan_on_padding])
@pytest.mark.slow
def test_a_window_takes_a_batch_of_count_zero(criterion):
    engine, (loss, grads) = engine_for(criterion, steps=6), whole(criterion)
    state, history = engine.fit(engine.init(mlp_params()), split(BATCH, 2), progress=False)
    assert_close((history["loss"], state.params), ([loss], optax.tree.sub(mlp_params(), grads)))


@pytest.mark.parametrize("names", ["a", "ab"])
@pytest.mark.sweep
def test_a_batch_that_counts_nothing_gives_zeros_and_no_update(names):
    criterion = lambda outputs, _: {name: Mean(outputs.sum(), 0) for name in names}
    grad_fn = jax.jit(jaxaccum.value_and_grad(loss_of(criterion), microbatch_size=6))
    assert not any(x.any() for x in jax.tree.leaves(grad_fn(mlp_params(), BATCH)))
    engine = engine_for(criterion)
    assert not engine.train_step(engine.init(mlp_params()), BATCH)[1]["updated"]


def test_several_terms_cannot_share_a_window_but_are_evaluated_exactly():
    engine = engine_for(two_terms, steps=2)
    state = engine.init(mlp_params())
    with pytest.raises(ValueError, match=r"Use steps=1.*microbatch_size"):
        engine.train_step(state, BATCH)
    assert_close(engine.evaluate(state, split(BATCH, 2))["loss"], whole(two_terms)[0])


def test_counts_from_the_batch_cost_no_second_forward_pass():
    def products(loss_fn):
        grad_fn = jax.jit(jaxaccum.value_and_grad(loss_fn, microbatch_size=2))
        return grad_fn.lower(mlp_params(), BATCH).as_text().count("dot_general")

    plain = products(lambda params, batch: loss_of(one_term)(params, batch).value)
    assert products(loss_of(two_terms)) == plain < products(loss_of(counted_by_the_model))


@pytest.mark.slow
def test_an_auxiliary_mean_keeps_its_own_count_and_the_loss_can_be_scaled():
    state = jaxaccum.GradientAccumulation(optax.sgd(1.0), 1, loss_scale=4).init(0.0)

    def loss_fn(params, batch):
        terms = loss_of(two_terms)(params, batch)
        return jaxaccum.scale_loss(terms, state), terms

    grad_fn = jaxaccum.value_and_grad(loss_fn, microbatch_size=5, has_aux=True)
    (loss, terms), grads = jax.jit(grad_fn)(mlp_params(), BATCH)
    assert_close(terms, loss_of(two_terms)(mlp_params(), BATCH))
    assert_close((loss, grads), optax.tree.scale(4, whole(two_terms)))
    assert jaxaccum.check_equivalence(loss_of(two_terms), mlp_params(), BATCH)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ({}, "a dict without terms"),
        ({"a": Mean(1.0, 1), "b": 2.0}, "term 'b' must be a jaxaccum.Mean"),
        (Mean(np.ones(2), 2), "total must be a real scalar"),
        (Mean(1.0, np.ones(2)), "count must be a real scalar"),
    ],
)
def test_bad_losses(loss, message):
    with pytest.raises(ValueError, match=message):
        jaxaccum.value_and_grad(lambda w, x: loss, microbatch_size=1)(1.0, np.ones(2))


@pytest.mark.parametrize("others", [{}, {"b": Mean(1.0, 1)}])
def test_a_negative_count_gives_nan(others):
    loss_fn = lambda w, x: {"a": Mean(w * x.sum(), x.sum()), **others}
    grad_fn = jax.jit(jaxaccum.value_and_grad(loss_fn, microbatch_size=1))
    assert np.isnan(grad_fn(1.0, jnp.array([3.0, -1.0]))).all()
