"""The GPU's benchmark, on a decoder that is small enough for a CPU."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import relative_error

from benchmarks import gpu
from benchmarks.decoders import Decoder


@pytest.mark.slow
def test_the_ways_with_weights_make_the_large_batchs_update():
    model = Decoder(jnp.float32, vocabulary=50, width=64, inner=8, depth=1, tokens=8)
    change = lambda run: optax.tree.sub(run(), gpu.random_params(model))
    grad_fn, batch = jax.value_and_grad(model.plain_loss), gpu.whole(gpu.window(model))
    expected = change(gpu.with_optax(gpu.CLIPPED, grad_fn, model, [batch]))
    for name in "A fused step, tiled loss", "fit, tiled loss", "value_and_grad, tiled loss":
        assert relative_error(change(gpu.WAYS[name](model)), expected) < 0.01
    assert relative_error(change(gpu.WAYS[gpu.PEER](model)), expected) > 0.05
