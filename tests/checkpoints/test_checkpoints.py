import functools
import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import FIXTURES, assert_close, assert_identical, mlp_params
from runs import resumable_engine, shuffled, token_engine

import jaxaccum
from jaxaccum import CheckpointError, GradientAccumulation

ENGINE = resumable_engine()


def fit(folder, loader=shuffled, engine=ENGINE, state=None, **options):
    options = {"epochs": 3, "checkpoint_every": 2, "progress": False, **options}
    return engine.fit(state or engine.init(), loader, checkpoint_dir=folder, **options)


@functools.cache
def unbroken():
    return fit(None)


def assert_unbroken(result):
    assert_identical(result[0], unbroken()[0])
    assert result[1] == unbroken()[1]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("moment", "ending", "next_update"),
    [
        ("mid-window", signal.SIGKILL, 5),
        ("write", signal.SIGKILL, 3),
        ("rename", signal.SIGKILL, 3),
        ("delete", signal.SIGKILL, 7),
        ("terminated", signal.SIGTERM, 5),
    ],
)
@pytest.mark.sweep
def test_a_killed_run_resumes_bit_for_bit(moment, ending, next_update, tmp_path):
    tests = pathlib.Path(__file__).parents[1]
    command = [sys.executable, tests / "doomed_run.py", tmp_path, moment]
    child = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": str(tests.parent)}, timeout=300
    )
    assert child.returncode == -ending
    assert moment not in ("write", "rename") or any("tmp" in x.name for x in tmp_path.iterdir())
    records = []
    assert_unbroken(fit(tmp_path, callback=records.append))
    assert records[0]["update"] == next_update
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("at", [(0, 1), (1, 0), (1, 4), (1, 7), (2, 7)])
@pytest.mark.sweep
def test_ctrl_c_saves_first_and_the_used_state_can_be_passed_again(at, tmp_path):
    def loader(epoch):
        for index, batch in enumerate(shuffled(epoch)):
            if (epoch, index) == at:
                signal.raise_signal(signal.SIGINT)
            yield batch

    state = ENGINE.init()
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(tmp_path, loader, state=state, checkpoint_every=100)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    saved = jaxaccum.restore_checkpoint(tmp_path, ENGINE.init())
    assert_identical(saved, caught.value.state)
    assert saved.opt_state.micro_step == 1
    assert_unbroken(fit(tmp_path, state=state))


@pytest.mark.slow
def test_ctrl_c_saves_even_if_it_breaks_the_loader(tmp_path):
    def loader(epoch):
        yield from shuffled(epoch)[:4]
        signal.raise_signal(signal.SIGINT)
        raise RuntimeError("a worker was interrupted")

    with pytest.raises(KeyboardInterrupt) as caught:
        fit(tmp_path, loader, checkpoint_every=100)
    assert caught.value.state.opt_state.micro_step == 1
    assert_unbroken(fit(tmp_path))


def test_a_second_ctrl_c_ends_the_run_at_once_and_saves_nothing(tmp_path):
    reached = []

    def loader(epoch):
        yield from shuffled(epoch)[:4]
        for count in 1, 2:
            signal.raise_signal(signal.SIGINT)
            reached.append(count)

    with pytest.raises(KeyboardInterrupt) as caught:
        fit(tmp_path, loader, checkpoint_every=100)
    assert reached == [1] and not list(tmp_path.iterdir())
    assert caught.value.state.opt_state.micro_step == 1 and caught.value.history["update"] == [1]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.slow
def test_an_interrupt_from_a_callback_and_a_longer_run(tmp_path):
    def interrupt(row):
        if row["update"] == 4:
            raise KeyboardInterrupt

    fit(tmp_path, updates=2)
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, callback=interrupt)
    assert_unbroken(fit(tmp_path))
    before = contents(tmp_path)
    assert_unbroken(fit(tmp_path))
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_early_stopping_and_the_engines_key_survive(tmp_path):
    noisy = lambda w, x, key: (x @ w["w1"] + jax.random.normal(key))[..., :2]
    engine = token_engine(optax.sgd(-0.01), noisy, hooks=[jaxaccum.EarlyStopping(patience=3)])
    run = lambda folder, epochs: fit(
        folder,
        engine=engine,
        state=engine.init(mlp_params()),
        epochs=epochs,
        eval_loader=shuffled(9),
    )
    run(tmp_path, 2)
    (state, history), (expected, expected_history) = run(tmp_path, 20), run(None, 20)
    assert_identical(state, expected)
    np.testing.assert_equal(history, expected_history)
    assert history["epoch"][-1] == 3


def edit_manifest(checkpoint, edit):
    path = checkpoint / "manifest" / "metadata"
    manifest = json.loads(path.read_text())
    edit(manifest)
    path.write_text(json.dumps(manifest))


def truncate_arrays(checkpoint):
    for path in (checkpoint / "arrays").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:100])


DAMAGE = {
    "truncated": (truncate_arrays, "is damaged"),
    "no arrays": (lambda c: shutil.rmtree(c / "arrays"), "is damaged"),
    "no manifest": (lambda c: shutil.rmtree(c / "manifest"), "not a jaxaccum checkpoint"),
    "other values": (
        lambda c: edit_manifest(c, lambda m: m["leaves"][0].update(crc32=1)),
        "checksum",
    ),
    "other position": (lambda c: edit_manifest(c, lambda m: m["run"].update(epoch=1)), "checksum"),
}


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.sweep
def test_a_damaged_checkpoint_is_named_passed_over_and_left_alone(kind, tmp_path):
    fit(tmp_path / "run", updates=3)
    (damage, message), latest = DAMAGE[kind], max((tmp_path / "run").iterdir())
    damage(latest)
    before = contents(latest)
    with pytest.warns(UserWarning, match=f"(?s){message}.*resumes from checkpoint_000001"):
        assert_unbroken(fit(tmp_path / "run"))
    assert contents(latest) == before and len(list(latest.parent.iterdir())) == 3

    shutil.copytree(latest, tmp_path / "alone" / latest.name)
    with pytest.raises(CheckpointError, match=message):
        fit(tmp_path / "alone")


def test_a_newer_format_is_not_passed_over(tmp_path):
    fit(tmp_path, updates=3)
    edit_manifest(max(tmp_path.iterdir()), lambda manifest: manifest.update(version=99))
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="format version 99"):
        fit(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["7", "checkpoint_7"])
def test_a_foreign_checkpoint_is_left_alone(name, tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / name, mlp_params())
    before = contents(tmp_path)
    for call in lambda: fit(tmp_path), lambda: jaxaccum.save_checkpoint(tmp_path, [1.0], keep=1):
        with pytest.raises(CheckpointError, match="jaxaccum checkpoint"):
            call()
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "steps", "message"),
    [
        ({"b1": jnp.zeros(9)}, 2, r"\['b1'\] was saved with shape \(8,\)"),
        ({"b1": jnp.zeros(8, jnp.bfloat16)}, 2, "params/b1 is float32 there"),
        ({"b2": jnp.zeros(2)}, 2, "it has no params/b2"),
        ({}, 1, "steps=1"),
    ],
)
def test_a_mismatched_checkpoint(change, steps, message, tmp_path):
    engine_of = lambda steps: token_engine(GradientAccumulation(optax.sgd(0.1), steps))
    jaxaccum.save_checkpoint(tmp_path, engine_of(2).init(mlp_params()))
    before, engine = contents(tmp_path), engine_of(steps)
    with pytest.raises(CheckpointError, match=message):
        fit(tmp_path, engine=engine, state=engine.init(mlp_params() | change))
    assert contents(tmp_path) == before


def test_a_loader_that_became_shorter(tmp_path):
    fit(tmp_path, updates=2)
    with pytest.raises(ValueError, match="now has only 4"):
        fit(tmp_path, shuffled(0)[:4])


def test_any_tree_of_arrays_and_any_of_the_kept_checkpoints(tmp_path):
    tree = lambda n: {
        "half": jnp.full(3, n, jnp.bfloat16),
        "a/b": [jnp.zeros((0, 2)), None, jnp.array(n > 1), jnp.array(n * 1j)],
        "keys": jax.random.split(jax.random.key(n)),
    }
    paths = [jaxaccum.save_checkpoint(tmp_path, tree(n), keep=2) for n in (1, 2, 3)]
    assert sorted(tmp_path.iterdir()) == paths[1:]
    assert_identical(jaxaccum.restore_checkpoint(tmp_path, tree(0)), tree(3))
    assert_identical(jaxaccum.restore_checkpoint(paths[1], tree(0)), tree(2))


@pytest.mark.filterwarnings("error:The resumed run")
@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_a_stored_run_of_each_format_still_resumes(version, tmp_path):
    """Each was saved mid-window by Ctrl-C in the second epoch. Never regenerate them."""
    shutil.copytree(FIXTURES / f"format_{version}" / "run", tmp_path / "run")
    saved = jaxaccum.report(jaxaccum.restore_checkpoint(tmp_path / "run", ENGINE.init()))
    assert (saved.micro_step, saved.updates, saved.loss_scale) == (1, 4, 32)
    state, history = fit(tmp_path / "run")
    recorded = json.loads((FIXTURES / "format_1" / "losses.json").read_text())
    assert_close(history["loss"], recorded, 1e-3)
    assert state.opt_state.updates == 9


@pytest.mark.parametrize(
    "number", [np.array(5_000_000_000), np.array([0.1, 1e300]), np.float64(0.1), 5_000_000_000, 0.1]
)
def test_wide_numbers_come_back_whole(number, tmp_path):
    jaxaccum.save_checkpoint(tmp_path, [number])
    (restored,) = jaxaccum.restore_checkpoint(tmp_path, [number * 0])
    assert restored.tolist() == np.asarray(number).tolist()


def test_a_wide_number_is_narrowed_for_a_jax_array(tmp_path):
    jaxaccum.save_checkpoint(tmp_path, [np.float64(0.1), 3])
    restored = jaxaccum.restore_checkpoint(tmp_path, [jnp.zeros(()), jnp.int32(0)])
    assert_identical(restored, [jnp.float32(0.1), jnp.int32(3)])


def test_only_a_missing_checkpoint_is_not_found(tmp_path):
    for folder in tmp_path, tmp_path / "new":
        with pytest.raises(jaxaccum.CheckpointNotFoundError):
            jaxaccum.restore_checkpoint(folder, [1.0])
    path = jaxaccum.save_checkpoint(tmp_path, [1.0])
    shutil.copytree(path, tmp_path / "renamed")
    assert jaxaccum.restore_checkpoint(tmp_path / "renamed", [0.0]) == [1]
    shutil.rmtree(path / "manifest")
    for folder in tmp_path, path, "gs://bucket/run", pathlib.Path("gs://bucket/run"):
        with pytest.raises(CheckpointError, match=r"damaged|not a local folder") as caught:
            jaxaccum.restore_checkpoint(folder, [1.0])
        assert not isinstance(caught.value, jaxaccum.CheckpointNotFoundError)


@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.MT19937, np.random.Philox])
@pytest.mark.sweep
def test_metadata_carries_a_generator(kind, tmp_path):
    rng, other = np.random.Generator(kind(0)), np.random.Generator(kind(1))
    first = jaxaccum.save_checkpoint(tmp_path, [1.0])
    notes = {"z": [jnp.int32(3), float("inf"), None], "a": "caf\xe9 \N{SNOWMAN}"}
    jaxaccum.save_checkpoint(tmp_path, [2.0], metadata={"rng": rng.bit_generator.state, **notes})
    found = jaxaccum.read_metadata(tmp_path)
    other.bit_generator.state = found.pop("rng")
    assert other.random() == rng.random() and list(found.items()) == list(notes.items())
    assert jaxaccum.read_metadata(first) is None


@pytest.mark.parametrize(
    ("metadata", "message"),
    [({"at": {3: 4}}, r"metadata\['at'\] has the key 3"), ([{1}], r"metadata\[0\] is \{1\}")],
)
def test_metadata_that_would_not_come_back_is_refused_before_saving(metadata, message, tmp_path):
    with pytest.raises(TypeError, match=message):
        jaxaccum.save_checkpoint(tmp_path, [1.0], metadata=metadata)
    with pytest.raises(jaxaccum.CheckpointNotFoundError):
        jaxaccum.read_metadata(tmp_path)


def test_changed_metadata_is_noticed(tmp_path):
    path = jaxaccum.save_checkpoint(tmp_path, [1.0], metadata="row 41")
    manifest = path / "manifest" / "metadata"
    manifest.write_text(manifest.read_text().replace("row 41", "row 14"))
    with pytest.raises(CheckpointError, match="checksum of its metadata"):
        jaxaccum.read_metadata(tmp_path)
