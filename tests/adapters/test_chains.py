"""What is chained outside the wrapper is refused wherever it can be seen to do harm."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from helpers import apply, assert_close

import jaxaccum
from jaxaccum import GradientAccumulation, TrainState

TX = GradientAccumulation(optax.sgd(1.0), 2)
HARMFUL = {
    "clip": optax.chain(optax.clip_by_global_norm(1.0), TX),
    "a wide clip": optax.chain(optax.clip(1000.0), TX),
    "adam ahead": optax.chain(optax.scale_by_adam(), TX),
    "decay after": optax.chain(TX, optax.add_decayed_weights(-0.01)),
    "a schedule after": optax.chain(
        TX, optax.scale_by_schedule(optax.cosine_decay_schedule(1, 10**6))
    ),
}
HARMLESS = {
    "factors": optax.chain(optax.scale(0.1), TX, optax.scale(10.0)),
    "decay ahead": optax.chain(optax.add_decayed_weights(0.1), TX),
    "partition": optax.partition({"on": TX, "off": optax.set_to_zero()}, {"w": "on"}),
    "if finite": optax.apply_if_finite(TX, 3),
    "injected": optax.inject_hyperparams(lambda rate: GradientAccumulation(optax.sgd(rate), 2))(
        1.0
    ),
}


def train(tx, wrap=lambda step: step):
    state = TrainState.create(apply_fn=None, params={"w": jnp.zeros(())}, tx=tx)
    loss_fn = lambda params, x: params["w"] * x
    step = jax.jit(wrap(lambda s, x: s.apply_gradients(grads=jax.grad(loss_fn)(s.params, x))))
    return step(step(state, 10.0), -9.0).params["w"]


@pytest.mark.parametrize("name", HARMFUL)
@pytest.mark.sweep
def test_train_state_refuses(name):
    with pytest.raises(ValueError, match=r"outside GradientAccumulation.*clip_norm"):
        train(HARMFUL[name])


@pytest.mark.parametrize("name", HARMLESS)
@pytest.mark.sweep
def test_train_state_takes_what_does_no_harm(name):
    assert_close(train(HARMLESS[name]), -0.5)


def test_the_cell_the_engine_and_fuse_refuse_it_too():
    tx, model = HARMFUL["clip"], nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    step = lambda w, state: apply(tx, w, state, jax.grad(jnp.sin)(w))
    for call in (
        lambda: jaxaccum.AccumulationCell(model, tx)(0.0, nnx.state(model)),
        lambda: jaxaccum.Engine(jnp.multiply, tx, jnp.mean).init(0.0),
        lambda: jax.jit(jaxaccum.fuse(step))(0.0, tx.init(0.0)),
    ):
        with pytest.raises(ValueError, match="clip_norm"):
            call()


@pytest.mark.filterwarnings("ignore:fuse")
def test_with_one_step_the_chain_is_the_large_batchs():
    tx = optax.chain(optax.clip_by_global_norm(1.0), GradientAccumulation(optax.sgd(1.0), 1))
    assert train(tx, jaxaccum.fuse) == 0


@pytest.mark.parametrize(
    ("keyword", "meant"),
    [
        ("weights", "weight"),
        ("wieght", "weight"),
        ("sample_weight", "weight"),
        ("values", "value"),
        ("Flush", "flush"),
    ],
)
def test_a_misspelt_keyword(keyword, meant):
    with pytest.raises(TypeError, match=f"{keyword}.*Did you mean {meant}="):
        TX.update(1.0, TX.init(0.0), **{keyword: 3})


@pytest.mark.parametrize("default", [True, False])
def test_such_a_keyword_may_be_the_optimizers_own(default):
    def update(grads, state, params, **extra):
        return grads * (
            extra.get("weights", 1) if default else (lambda weights: weights)(**extra)
        ), state

    tx = GradientAccumulation(
        optax.GradientTransformationExtraArgs(optax.init_empty_state, update), 1
    )
    assert tx.update(1.0, tx.init(0.0), weights=3)[0] == 3
    assert TX.update(1.0, TX.init(0.0), value_fn=None, weight_decay=1)[0] == 0


@pytest.mark.slow
def test_flush_and_from_multisteps_take_an_nnx_optimizers_state():
    model, adam = nnx.Linear(2, 1, rngs=nnx.Rngs(0)), optax.adam(0.5)
    tx, params = GradientAccumulation(adam, 4), nnx.state(model, nnx.Param)
    expected = jax.tree.map(lambda x: x - 0.5, params)
    old = nnx.Optimizer(model, optax.MultiSteps(adam, 4).gradient_transformation(), wrt=nnx.Param)
    old.update(model, optax.tree.full_like(params, 3))
    new = nnx.Optimizer(model, tx, wrt=nnx.Param)
    structure = jax.tree.structure(new.opt_state)
    new.opt_state = jaxaccum.from_multisteps(tx, old.opt_state, params)
    assert jax.tree.structure(new.opt_state) == structure
    new.update(model, optax.tree.full_like(params, -1))
    updates, new.opt_state = jaxaccum.flush(tx, new.opt_state, params)
    nnx.update(model, optax.apply_updates(params, updates))
    assert_close(nnx.state(model, nnx.Param), expected, 1e-4)
    new.update(model, params)
    assert (jaxaccum.report(new).updates, jaxaccum.report(new).micro_step) == (1, 1)
