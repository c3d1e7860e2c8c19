"""What evaluation sees: its own noise, the right mode, and the average if that is asked for."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, optional

from jaxaccum import EMA, Engine

ROW = np.ones(1), np.zeros(1)
mse = lambda y, target: jnp.mean((y - target) ** 2)


class Noisy(nnx.Module):
    def __init__(self):
        self.w, self.rngs = nnx.Param(jnp.zeros(())), nnx.Rngs(0)

    def __call__(self, x):
        return self.w[...] * x + jax.random.normal(self.rngs())


@pytest.mark.parametrize("library", ["function", "nnx"])
@pytest.mark.sweep
def test_each_batch_has_its_own_noise_and_the_same_every_time(library):
    model = Noisy() if library == "nnx" else lambda w, x, key: w * x + jax.random.normal(key)
    engine = Engine(model, optax.sgd(0.0), mse)
    state = engine.init(None if library == "nnx" else 0.0)
    _, history = engine.fit(state, [ROW], epochs=3, eval_loader=[ROW] * 200, progress=False)
    (loss,) = set(history["eval_loss"])
    assert loss == pytest.approx(1, abs=0.25) and len(set(history["loss"])) == 3


def test_the_average_is_judged_and_kept_but_not_trained_on(tmp_path):
    hooks, metrics_fn = [EMA(0.5, evaluate=True)], lambda y, _: {"off": abs(y + 1.25)[0]}
    engine = Engine(
        jnp.multiply, optax.sgd(1.0), lambda y, _: y.sum(), metrics_fn=metrics_fn, hooks=hooks
    )
    options = {
        "eval_loader": [ROW],
        "keep_best": "off",
        "best_mode": "min",
        "checkpoint_dir": tmp_path,
    }
    state, history = engine.fit(engine.init(0.0), [ROW], epochs=3, progress=False, **options)
    assert history["loss"] == [0, -1, -2] and history["eval_loss"] == [-0.5, -1.25, -2.125]
    assert engine.get_best_model(state, tmp_path)(1.0) == -1.25
    assert (engine.get_model(state)(1.0), engine.get_model(state, params=state.params)(1.0)) == (
        -2.125,
        -3,
    )
    with pytest.raises(ValueError, match="Only one EMA"):
        Engine(jnp.multiply, optax.sgd(1.0), mse, hooks=hooks * 2)


class Viewed(nnx.Module):
    def __init__(self):
        self.w, self.offset = nnx.Param(jnp.zeros(())), 3.0

    def set_view(self, deterministic=None):
        self.offset = 1.0 if deterministic else 2.0

    def __call__(self, x):
        return self.w[...] * x + self.offset


@pytest.mark.parametrize(("switches", "losses"), [(True, (4, 1)), (False, (9, 9))])
@pytest.mark.sweep
def test_a_layer_with_a_view_follows_the_mode(switches, losses):
    engine = Engine(nnx.Sequential(Viewed()), optax.sgd(0.0), mse, switch_modes=switches)
    state, logs = engine.train_step(engine.init(), ROW)
    assert (logs["loss"], engine.eval_step(state, ROW)["loss"]) == losses


def test_a_parameter_that_the_model_writes_is_named():
    class Writing(Viewed):
        def __call__(self, x):
            self.w[...] = self.w[...] / 2
            return super().__call__(x)

    engine = Engine(nnx.Sequential(Writing()), optax.sgd(0.0), mse)
    with pytest.raises(ValueError, match="writes to its parameter 'layers/0/w'"):
        engine.train_step(engine.init(), ROW)
    assert engine.eval_step(engine.init(), ROW)["loss"] >= 0  # A stored state can still be used.


@pytest.mark.skipif(not hasattr(nnx, "SpectralNorm"), reason="This Flax has none.")
@pytest.mark.slow
def test_spectral_norm_is_refused_until_its_kernel_is_put_back():
    class Restoring(nnx.SpectralNorm):
        def __call__(self, x):
            kernel = self.layer_instance.kernel[...]
            y = super().__call__(x)
            self.layer_instance.kernel[...] = kernel
            return y

    def train(kind):
        model = kind(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))
        engine = Engine(model, optax.sgd(1.0), jnp.mean)
        return model, engine.train_step(engine.init(), (np.ones((1, 2)), None))[0].params

    with pytest.raises(ValueError, match=r"SpectralNorm.*put the old one back"):
        train(nnx.SpectralNorm)
    model, params = train(Restoring)
    grads = nnx.grad(lambda model: model(jnp.ones((1, 2))).mean())(model)
    assert_close(params, optax.tree.sub(nnx.state(model, nnx.Param), grads))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("transformation", ["remat", "jit", "scan", "carry", "vmap"])
@pytest.mark.sweep
def test_a_layer_under_a_transformation_writes_nothing(transformation):
    call = lambda layer, x: layer(x)

    class Net(nnx.Module):
        def __init__(self):
            make = lambda key: nnx.Linear(1, 1, rngs=nnx.Rngs(key))
            self.one, self.stack = make(0), nnx.vmap(make)(jax.random.split(jax.random.key(0)))

        def __call__(self, x):
            if transformation == "scan":
                return nnx.scan(nnx.remat(call), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(
                    self.stack, x
                )
            if transformation == "carry":
                step = lambda carry: (carry[0], call(*carry))
                return nnx.scan(step, in_axes=nnx.Carry, out_axes=nnx.Carry, length=2)(
                    (self.one, x)
                )[1]
            if transformation == "vmap":
                return nnx.vmap(call, in_axes=(0, None))(self.stack, x)
            return getattr(nnx, transformation)(call)(self.one, x)

    engine = Engine(Net(), optax.sgd(0.1), jnp.mean)
    assert engine.train_step(engine.init(), (np.ones((1, 1)), None))[1]["updated"]


def test_a_keras_model_is_pointed_to_the_recipe():
    with pytest.raises(TypeError, match="stateless_call"):
        Engine(optional("keras").Sequential(), optax.sgd(0.0), mse)


@pytest.fixture
def with_todays_lines():
    """A program from the compilation cache would have the lines of whichever file first made it."""
    jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
    yield
    jax.config.update("jax_compilation_cache_include_metadata_in_key", False)


def test_memory_includes_evaluation_and_names_the_largest_array(with_todays_lines):
    def model(w, x):
        return jnp.sort(x[:, None] * w, axis=0)  # The largest.

    engine = Engine(model, optax.sgd(0.0), jnp.mean)
    state, batch = engine.init(np.ones(1000)), (np.ones(4), None)
    assert engine.memory(state, batch).total < 10**6
    memory = engine.memory(state, batch, eval_batch=(np.ones(5000), None))
    assert memory.total == memory.programs["evaluating"] == sum(memory.parts.values()) > 2e7
    line = f"{__file__}:{model.__code__.co_firstlineno + 1}"
    assert memory.largest[0] == (2 * 10**7, "f32", (5000, 1000), line)
    assert f"f32[5000, 1000]              19.07 MiB  {line.rpartition('/')[2]}" in str(memory)
