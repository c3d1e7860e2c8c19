"""Any folder that the file system takes holds checkpoints that can be read."""

import os
import shutil

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import FIXTURES

import jaxaccum
from jaxaccum.checkpoints import format

ENGINE = jaxaccum.Engine(jnp.multiply, optax.inject_hyperparams(optax.sgd)(1.0), jnp.sum)
NAMES = [
    *("mlp[256, 128]", "a*b?", "a\\b", "x.__lock", "gs:", os.fsdecode(b"a\xffb")),
    *("100% #1 é中|'\"{a}\n", "a/../b.orbax-checkpoint-tmp", "[a]/b"),
]


def fit(folder, updates, **options):
    data, options = (
        [(np.ones(1), None)] * 4,
        {"checkpoint_dir": folder, "progress": False} | options,
    )
    return ENGINE.fit(ENGINE.init(0.0), data, updates=updates, **options)


@pytest.mark.sweep
@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_a_run_resumes_under_any_name(name, tmp_path):
    fit(tmp_path / name, 2, checkpoint_every=1, keep_checkpoints=1)
    records = []
    assert fit(tmp_path / name, 3, callback=records.append)[0].params == -3 and len(records) == 1
    assert jaxaccum.restore_checkpoint(tmp_path / name, ENGINE.init(0.0)).params == -3
    files = (path for path in tmp_path.rglob("*") if path.is_file())
    assert all(path.is_relative_to((tmp_path / name).resolve()) for path in files)


@pytest.mark.parametrize("name", ["mlp[1]", "renamed"])
def test_what_format_3_saved_under_a_bracket_opens(name, tmp_path):
    """It was saved after three updates, and could not be read then."""
    shutil.copytree(FIXTURES / "format_3" / "run_in_brackets", tmp_path / name)
    records = []
    state, history = fit(tmp_path / name, 4, callback=records.append)
    assert (state.params, history["update"], len(records)) == (-4, [1, 2, 3, 4], 1)


def test_an_older_checkpoint_goes_only_once_the_newer_has_been_read(tmp_path, monkeypatch):
    fit(tmp_path, 1)
    write = format.write

    def write_and_lose(path, *args):
        write(path, *args)
        shutil.rmtree(path / "arrays")

    monkeypatch.setattr(format, "write", write_and_lose)
    with pytest.raises(jaxaccum.CheckpointError, match="earlier checkpoints are whole"):
        fit(tmp_path, 2, keep_checkpoints=1)
    monkeypatch.undo()
    with pytest.warns(UserWarning, match="resumes from checkpoint_000001"):
        assert fit(tmp_path, 2)[0].params == -2
