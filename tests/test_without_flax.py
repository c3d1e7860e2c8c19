"""Colab's Flax fails with Colab's JAX. All that does not need it must work there."""

import subprocess
import sys

import flax.core.tracers
import flax.linen as nn
import jax.numpy as jnp
import optax
import pytest

import jaxaccum

CODE = """
import sys
sys.modules["flax.nnx"] = None  # Importing it now raises.
from jaxaccum import *
import jaxaccum.demo.__main__, jax.numpy as jnp, optax
engine = Engine(jnp.multiply, GradientAccumulation(optax.sgd(1.0), 2), jnp.mean, frozen=False)
print(engine.fit(engine.init(0.0), [(jnp.ones(1), None)] * 2, progress=False)[0].params)
AccumulationCell(None, None)
"""


def test_only_what_needs_nnx_fails_and_names_the_remedy():
    child = subprocess.run([sys.executable, "-c", CODE], capture_output=True, text=True)
    assert child.stdout.strip() == "-1.0"
    assert (
        "AccumulationCell needs a Flax" in child.stderr and "--upgrade flax jax==" in child.stderr
    )


def test_so_does_a_linen_model(monkeypatch):
    def removed():
        raise AttributeError("jax.core.get_opaque_trace_state was removed")

    monkeypatch.setattr(flax.core.tracers, "current_trace", removed)
    engine = jaxaccum.Engine(nn.Dense(1), optax.sgd(1.0), jnp.mean)
    with pytest.raises(ImportError, match="--upgrade flax jax=="):
        engine.init(batch=(jnp.ones((1, 1)), None))
