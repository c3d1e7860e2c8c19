"""What makes the transform fast, read from the compiled program instead of a clock."""

import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import apply
from hlo import waits

import jaxaccum
from jaxaccum import GradientAccumulation

PARAMS = [jnp.zeros((256, 256)) for _ in range(4)]
SIZE = sum(x.nbytes for x in PARAMS)
ADAMW = optax.adamw(1e-3)


def copies_and_scratch(tx, **keywords):
    return measure(functools.partial(apply, tx), PARAMS, tx.init(PARAMS), PARAMS, **keywords)


def measure(step, *args, **keywords):
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*args, **keywords).compile()
    assert waits(compiled.as_text()) <= 1
    copies = re.findall(r"\[256,256\]\S* copy\(", compiled.as_text())
    return len(copies), compiled.memory_analysis().temp_size_in_bytes / SIZE


@pytest.mark.parametrize("clip_norm", [None, 1.0])
@pytest.mark.parametrize(
    ("nonfinite", "loss_scale"),
    [
        ("propagate", None),
        ("propagate", 128),
        ("skip_window", None),
        ("skip_window", jaxaccum.DynamicLossScale()),
        ("skip_microbatch", None),
        ("skip_microbatch", jaxaccum.DynamicLossScale()),
    ],
)
@pytest.mark.on_cpu
@pytest.mark.sweep
def test_no_buffer_copies_and_little_scratch(nonfinite, loss_scale, clip_norm):
    options = {"nonfinite": nonfinite, "loss_scale": loss_scale, "clip_norm": clip_norm}
    for keywords in {}, {"weight": 2.0, "value": 1.0, "flush": False}:
        copies, scratch = copies_and_scratch(GradientAccumulation(ADAMW, 8, **options), **keywords)
        assert copies == 0 and scratch <= 0.25
    state = GradientAccumulation(optax.sgd(1.0), 1, **options).init(PARAMS)
    assert state.buffer is None and all(x.ndim == 0 for x in jax.tree.leaves(state))


@pytest.mark.on_cpu
def test_flush_copies_nothing_either():
    tx = GradientAccumulation(ADAMW, 8)

    def flush(params, state):
        updates, state = jaxaccum.flush(tx, state, params)
        return optax.apply_updates(params, updates), state

    assert measure(flush, PARAMS, tx.init(PARAMS)) == (0, pytest.approx(0, abs=0.25))


@pytest.mark.on_cpu
@pytest.mark.slow
def test_a_bfloat16_buffer_does_not_spend_its_saving_on_scratch():
    _, scratch = copies_and_scratch(GradientAccumulation(ADAMW, 8, buffer_dtype=jnp.bfloat16))
    assert scratch <= 0.25


@pytest.mark.on_cpu
def test_the_measure_does_see_the_waste_of_multisteps():
    _, scratch = copies_and_scratch(optax.MultiSteps(ADAMW, 8))
    assert scratch > 1


@pytest.mark.on_cpu
def test_the_measure_does_see_a_copy():
    assert measure(lambda params, others: (params[::-1], others), PARAMS, PARAMS)[0] > 0


def test_the_program_does_not_grow_with_steps():
    def lines(steps):
        tx = GradientAccumulation(ADAMW, steps)
        return jax.jit(tx.update).lower(PARAMS, tx.init(PARAMS), PARAMS).as_text().count("\n")

    assert lines(8) == lines(800)
