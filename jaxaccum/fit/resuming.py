"""Finding the checkpoint that a run resumes from, and fitting it to the Engine of this call."""

import contextlib
import pathlib
import warnings
from typing import NamedTuple

import jax
import numpy as np

from jaxaccum.base import paths, trees
from jaxaccum.base.trees import PyTree
from jaxaccum.checkpoints import folder, format, states
from jaxaccum.checkpoints.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
)
from jaxaccum.checkpoints.format import Json
from jaxaccum.engine import sharing
from jaxaccum.engine.first_state import first_hook_state
from jaxaccum.engine.setup import Setup
from jaxaccum.engine.state import EngineState, idle, is_donated
from jaxaccum.fit import changes, stored_run
from jaxaccum.parallel import mesh


class Stored(NamedTuple):
    path: pathlib.Path
    manifest: Json


class Resumed(NamedTuple):
    path: pathlib.Path
    run: Json
    state: EngineState
    is_given: bool  # Whether the caller's state is the checkpoint's own, perhaps edited.
    asked: changes.Asked
    damaged: set[pathlib.Path]  # The later checkpoints, which could not be read.


def latest_in(directory: pathlib.Path, setup: Setup, given: EngineState) -> Resumed | None:
    """The latest whole checkpoint, in the place of `given`, which is freed once that fits."""
    found, errors = folder.checkpoints_in(directory), []
    for count in range(len(found), 0, -1):
        try:
            stored, with_run = _to_resume_from(found[:count])
            run = format.read_run(*with_run)
            on_host = _read_on_host(stored, run, setup, given)
            break
        except DamagedCheckpointError as error:
            errors.append(error)
    else:
        if errors:
            raise errors[0]
        return None
    if errors:
        warnings.warn(f"{errors[0]} The run resumes from {stored.path.name}.", stacklevel=2)
    _check_base(stored.path, sharing.parted(setup, given).base, on_host.params)
    # A checkpoint that the user has edited and saved is newer than any state that fit returned.
    is_given = _is_the_same_run(stored.path, given, on_host) and stored.manifest["run"] is not None
    before = changes.Asked(**run["asked"]) if "asked" in (run or {}) else None
    is_own_start = _has_values(given) and not is_given
    asked = changes.asked_for(setup, given, is_own_start=is_own_start, before=before)
    if is_given:
        state, before = idle(given), before or asked
    else:
        state = _in_the_place_of(given, on_host, setup)
    state = changes.with_new_constants(state, asked, before)
    return Resumed(stored.path, run, state, is_given, asked, set(found[count:]))


def _read_on_host(stored: Stored, run: Json, setup: Setup, like: EngineState) -> EngineState:
    """It has `None` for the state of each hook that is new."""
    saved = format.read_leaves(*stored)
    saved, fresh = changes.with_hooks_matched(saved, run, setup.hooks, like)
    kept = tuple(None if index in fresh else x for index, x in enumerate(like.hook_states))
    base = sharing.parted(setup, like).base
    return states.fitted(stored.path, saved, like._replace(hook_states=kept), base)


def _in_the_place_of(given: EngineState, on_host: EngineState, setup: Setup) -> EngineState:
    """Frees `given` and fills its devices. A new hook starts from the checkpoint's parameters."""
    for leaf in jax.tree.leaves(sharing.parted(setup, given).own):
        if isinstance(leaf, jax.Array) and not leaf.is_deleted():
            leaf.delete()
    pairs = zip(on_host.hook_states, given.hook_states)
    like = given._replace(hook_states=tuple(None if read is None else x for read, x in pairs))
    state = states.placed(on_host, like)
    hook_states = (
        tuple(
            first_hook_state(setup, hook, state.params) if read is None else read
            for hook, read in zip(setup.hooks, state.hook_states)
        )
        + state.hook_states[len(setup.hooks) :]
    )
    hook_states = mesh.replicate_loose(hook_states, mesh.mesh_of(state.params))
    return sharing.joined(setup, *sharing.parted(setup, state._replace(hook_states=hook_states)))


def _check_base(path: pathlib.Path, base: PyTree, params: PyTree) -> None:
    """A frozen parameter that has the saved values has been taken over as it is."""
    taken = set(map(id, jax.tree.leaves(params)))
    for name, leaf in paths.with_names(base):
        if trees.is_array(leaf) and id(leaf) not in taken:
            raise CheckpointError(
                f"{path} was saved with other values for the frozen {name}. It was left as it is. "
                "To train on these, use another folder. To go on with the saved ones, give fit the "
                "state from jaxaccum.restore_checkpoint(folder, state)."
            )


def _has_values(state: EngineState) -> bool:
    return trees.is_array(state.opt_state.micro_step) and not is_donated(state)


def _is_the_same_run(path: pathlib.Path, given: EngineState, stored: EngineState) -> bool:
    """Whether `given` is the stored run at the stored moment. Raises if it must not be replaced."""
    if not _has_values(given):
        return False

    def moment_and_figures(state: EngineState) -> tuple[tuple[int, int], list[jax.Array]]:
        x = states.fetched(state.opt_state._replace(buffer=None, inner_state=None))
        moment = int(x.updates) + int(x.skipped_windows), int(x.micro_step)
        return moment, [x.last_value, x.last_weight, x.last_grad_norm]

    (mine, my_figures), (theirs, their_figures) = map(moment_and_figures, (given, stored))
    if mine < theirs or not any(mine):
        return False
    if mine == theirs and np.array_equal(my_figures, their_figures, equal_nan=True):
        return True
    raise CheckpointError(
        f"The state is after {mine[0]} windows and {mine[1]} micro-steps, and is not that of "
        f"{path}, which is after {theirs[0]} and {theirs[1]}. Resuming would lose its training, so "
        "nothing was changed. To go on from the state, use another checkpoint_dir. To go on from "
        "the checkpoint, pass a new state from engine.init."
    )


def _to_resume_from(found: list[pathlib.Path]) -> tuple[Stored, Stored]:
    """The last of these, and the one with its position. One from `save_checkpoint` has none."""
    latest = Stored(found[-1], format.read_manifest(found[-1]))
    if latest.manifest["run"] is not None or (of_fit := _latest_of_fit(found)) is None:
        return latest, latest
    if _moment(latest) == _moment(of_fit):
        return latest, of_fit
    warnings.warn(
        f"{latest.path.name} was not saved by fit, and is not its state at any known place in the "
        f"data. It is left as it is, and the run resumes from {of_fit.path.name}.",
        stacklevel=2,
    )
    return of_fit, of_fit


def _latest_of_fit(found: list[pathlib.Path]) -> Stored | None:
    for path in reversed(found):
        with contextlib.suppress(DamagedCheckpointError):
            if (manifest := format.read_manifest(path))["run"] is not None:
                return Stored(path, manifest)
    return None


def _moment(stored: Stored) -> list[tuple[str, int | None]]:
    """The paths of a state's leaves, with the checksums of those that count its steps."""
    counters = [f"opt_state/{name}" for name in ("updates", "skipped_windows", "micro_step")]
    leaves = stored.manifest["leaves"]
    return [(x["path"], x["crc32"] if x["path"] in counters else None) for x in leaves]


def read_best(directory: folder.PathLike, setup: Setup, like: EngineState) -> EngineState:
    """The state of the best checkpoint, on the host apart from the frozen parameters of `like`."""
    path = folder.local_path(directory)
    of_fit = _latest_of_fit(folder.checkpoints_in(path))
    best = of_fit and stored_run.best_of(of_fit.manifest["run"])
    if not best or not (path / best.checkpoint).exists():
        raise CheckpointNotFoundError(
            f"There is no best checkpoint in {path}. Give fit an eval_loader and keep_best."
        )
    path /= best.checkpoint
    manifest = format.read_manifest(path)
    return _read_on_host(Stored(path, manifest), manifest["run"], setup, like)
