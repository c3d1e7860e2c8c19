"""The other tests switch the CPU compiler's optimisations off. Users do not."""

import os
import subprocess
import sys

import pytest

CHOSEN = [
    "tests/test_docs.py::test_the_examples_of_a_page_run_in_order[README.md]",
    "tests/test_docs.py::test_the_examples_of_a_page_run_in_order[precision.md]",
    "tests/fit/test_fit.py::test_two_epochs_equal_the_large_batches[flush]",
    "tests/core/test_compiled.py",
]


@pytest.mark.on_cpu
@pytest.mark.slow
def test_with_the_default_settings(pytestconfig):
    env = {**os.environ, "XLA_FLAGS": "", "JAXACCUM_TEST_DEFAULT_COMPILER": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", *CHOSEN]
    child = subprocess.run(command, env=env, cwd=pytestconfig.rootpath, capture_output=True)
    assert child.returncode == 0, child.stdout.decode()
