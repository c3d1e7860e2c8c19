"""The other tests switch the CPU compiler's optimisations off. Users do not."""

import os
import subprocess
import sys

import pytest

CHOSEN = [
    "tests/test_docs.py::test_the_examples_of_a_page_run_in_order[README.md]",
    "tests/test_docs.py::test_the_examples_of_a_page_run_in_order[precision.md]",
    "tests/engine/runs/test_fit.py::test_two_epochs_equal_the_large_batches[flush]",
    "tests/core/test_compiled.py",
]


@pytest.mark.on_cpu
@pytest.mark.slow
def test_with_the_default_settings(pytestconfig):
    env = {**os.environ, "XLA_FLAGS": "", "JAXACCUM_TEST_DEFAULT_COMPILER": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", *CHOSEN]
    child = subprocess.run(command, env=env, cwd=pytestconfig.rootpath, capture_output=True)
    assert child.returncode == 0, child.stdout.decode()


TRAINING = """
import jax, jax.numpy as jnp, optax
{before}
import jaxaccum

tx = jaxaccum.GradientAccumulation(optax.sgd(1.0), steps=2)
weights, rows = jnp.zeros((512, 512)), jnp.ones((128, 512))
state, product = tx.init(weights), jax.jit(jnp.dot)

def step(weights, state):
    updates, state = tx.update(-jnp.ones_like(weights), state, weights)
    return optax.apply_updates(weights, updates), state

step = jax.jit(step, donate_argnums=(0, 1))
for index in range(6):
    assert product(rows, weights)[0, 0] == 512 * (index // 2)
    weights, state = step(weights, state)
"""


@pytest.mark.on_cpu
@pytest.mark.parametrize("before", ["", "jax.devices()"])
def test_products_never_use_the_old_values_of_donated_weights(before, pytestconfig):
    command = [sys.executable, "-c", TRAINING.format(before=before)]
    env = {**os.environ, "XLA_FLAGS": ""}
    child = subprocess.run(command, env=env, cwd=pytestconfig.rootpath, capture_output=True)
    is_refused = b"import jaxaccum before JAX computes" in child.stderr
    assert child.returncode == 0 or (before and is_refused), child.stderr.decode()


@pytest.mark.on_cpu
def test_a_file_of_flags_still_holds(pytestconfig, tmp_path):
    (tmp_path / "flags").write_text("--xla_force_host_platform_device_count=3\n")
    command = [sys.executable, "-c", "import jax, jaxaccum; assert jax.device_count() == 3"]
    env = {**os.environ, "XLA_FLAGS": str(tmp_path / "flags")}
    subprocess.run(command, env=env, cwd=pytestconfig.rootpath, check=True)
