"""What the Engine's programs hold and decide, read from the compiler."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, make_mesh
from hlo import compiled_text, waits

import jaxaccum
from jaxaccum import Engine, GradientAccumulation, Mean

STACK = np.full((64, 64, 64), 0.01, np.float32)
BATCH = np.ones((4, 64), np.float32), None


def blocks(stack, x):
    return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, stack)[0]


def make_engine(transform=(), **options):
    tx = GradientAccumulation(optax.adamw(1e-3), 4, **dict(transform))
    return Engine(blocks, tx, jnp.mean, weight_fn=lambda batch: batch[0].sum(), **options)


def scratch(engine):
    memory = engine.memory(jax.eval_shape(engine.init, STACK), BATCH)
    return memory.parts["activations and scratch"] / STACK.nbytes


class Seeing(jaxaccum.Hook):
    def after_backward(self, hook_state, grads):
        return grads / grads.max()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"microbatch_size": 2},
        {"transform": {"loss_scale": jaxaccum.DynamicLossScale(), "clip_norm": 1}},
        {"hooks": [jaxaccum.EMA()]},
    ],
    ids=str,
)
@pytest.mark.on_cpu
@pytest.mark.sweep
def test_gradients_go_straight_into_the_buffer(options):
    assert scratch(make_engine(**options)) < 0.4


@pytest.mark.parametrize("coupled", [False, True])
@pytest.mark.on_cpu
@pytest.mark.sweep
def test_several_terms_and_coupled_rows_are_added_in_place_too(coupled):
    terms = lambda y: {"a": Mean(y.sum(), y.size), "b": Mean(y[:, 0].sum(), len(y))}
    engine = Engine(blocks, optax.adamw(1e-3), terms, microbatch_size=2, coupled=coupled)
    assert scratch(engine) < 1.4  # With steps=1, the one sum is scratch.


@pytest.mark.parametrize(
    "options", [{"hooks": [Seeing()]}, {"transform": {"nonfinite": "skip_microbatch"}}]
)
@pytest.mark.on_cpu
@pytest.mark.sweep
def test_what_needs_a_whole_gradient_pays_for_one(options):
    assert scratch(make_engine(**options)) >= 1


def test_a_bfloat16_buffer_is_rounded_once_per_batch():
    # Term by term, the sum would stop growing at 256.
    model = lambda w, x: jax.lax.scan(lambda h, x: (h + w * x, None), 0.0, x[0])[0]
    tx = GradientAccumulation(optax.sgd(1.0), 2, buffer_dtype=jnp.bfloat16)
    engine = Engine(model, tx, lambda y: y, weight_fn=lambda _: 1)
    state, _ = engine.fit(engine.init(0.0), [(np.ones((1, 1024)), None)] * 2, progress=False)
    assert_close(state.params, -1024)


@pytest.mark.on_cpu
def test_accumulating_decides_nothing_and_a_whole_step_one_thing():
    engine = make_engine(
        {"nonfinite": "skip_microbatch"}, hooks=[jaxaccum.EMA()], microbatch_size=2
    )
    state = engine.init(STACK)
    accumulating = engine._programs.accumulate.trace(state, BATCH)
    assert waits(accumulating.lower().compile().as_text()) == 0
    assert waits(compiled_text(jax.jit(engine.train_step), state, BATCH)) == 1


@pytest.mark.parametrize("devices", [0, 2])
@pytest.mark.sweep
def test_the_breakdown_is_per_device_and_needs_only_shapes(devices):
    mesh = make_mesh(devices) if devices else None
    engine = make_engine({"mesh": mesh})
    state = engine.init(STACK)
    memory = engine.memory(state, BATCH)
    sizes = [memory.parts[name] / STACK.nbytes for name in ("parameters", "gradient buffer")]
    assert sizes == [1, 1] and memory.parts["batch"] == BATCH[0].nbytes / max(devices, 1)
    assert memory.total == sum(memory.parts.values()) == max(memory.programs.values())
    assert 4 < memory.programs["accumulating"] / STACK.nbytes < 4.5 and "2.00 MiB" in str(memory)

    shape_of = lambda x: jax.ShapeDtypeStruct(
        x.shape, x.dtype, sharding=getattr(x, "sharding", None)
    )
    from_shapes = engine.memory(*jax.tree.map(shape_of, (state, BATCH)))
    assert from_shapes.parts == pytest.approx(memory.parts, abs=256)
    assert engine.train_step(state, BATCH)[1]["micro_step"] == 1
