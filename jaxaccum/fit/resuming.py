"""Finding the checkpoint that a run resumes from, and fitting it to the Engine of this call."""

import contextlib
import pathlib
import warnings
from typing import NamedTuple

import jax
import numpy as np

from jaxaccum.base import trees
from jaxaccum.base.trees import PyTree
from jaxaccum.checkpoints import folder, format, states
from jaxaccum.checkpoints.errors import CheckpointNotFoundError, DamagedCheckpointError
from jaxaccum.checkpoints.format import Json
from jaxaccum.engine import hooks, sharing
from jaxaccum.engine.figures import hyperparameters
from jaxaccum.engine.setup import Setup
from jaxaccum.engine.state import EngineState, is_donated
from jaxaccum.fit import stored_run


class Stored(NamedTuple):
    path: pathlib.Path
    manifest: Json


class Resumed(NamedTuple):
    stored: Stored
    state: EngineState
    damaged: set[pathlib.Path]  # The later checkpoints, which could not be read.


def latest_in(directory: pathlib.Path, setup: Setup, state: EngineState) -> Resumed | None:
    """The latest whole checkpoint, in the place of `state`, which is freed once that fits."""
    own, base = sharing.parted(setup, state)
    found, errors = folder.checkpoints_in(directory), []
    for count in range(len(found), 0, -1):
        try:
            stored = _to_resume_from(found[:count])
            on_host = states.read_on_host(stored.path, stored.manifest, state, base)
            break
        except DamagedCheckpointError as error:
            errors.append(error)
    else:
        if errors:
            raise errors[0]
        return None
    if errors:
        warnings.warn(f"{errors[0]} The run resumes from {stored.path.name}.", stacklevel=2)
    if not is_donated(state):
        _warn_of_other_constants(state, on_host)
    on_host = _with_watchers_restarted(setup, on_host, stored.manifest["run"])
    for leaf in jax.tree.leaves(own):
        if isinstance(leaf, jax.Array) and not leaf.is_deleted():
            leaf.delete()
    placed = sharing.joined(setup, *sharing.parted(setup, states.placed(on_host, state)))
    return Resumed(stored, placed, set(found[count:]))


def _warn_of_other_constants(given: EngineState, stored: EngineState) -> None:
    new, old = (hyperparameters(x.opt_state.inner_state, constant=True) for x in (given, stored))
    for name, value in states.fetched(old).items():
        if name in new and not np.array_equal(value, new[name]):
            warnings.warn(
                f"The checkpoint has {name}={float(value):g}, and the run goes on with that and "
                f"not with {float(new[name]):g}. To change it, call restore_checkpoint, then "
                f"optax.tree.set(state, {name.rpartition('/')[2]}=...) with an array, and "
                "save_checkpoint into the same folder.",
                stacklevel=2,
            )


def _with_watchers_restarted(setup: Setup, state: EngineState, run: Json) -> EngineState:
    """A best value and a patience mean nothing for another metric."""
    hook_states = list(state.hook_states)
    for index, (hook, watched) in enumerate(zip(setup.hooks, (run or {}).get("watched", []))):
        if watched is not None and watched != hooks.watched_by(hook):
            hook_states[index] = trees.cast_like(hook.init(state.params), hook_states[index])
    return state._replace(hook_states=tuple(hook_states))


def _to_resume_from(found: list[pathlib.Path]) -> Stored:
    """The last of these. One from `save_checkpoint` has no position, so it takes `fit`'s."""
    latest = Stored(found[-1], format.read_manifest(found[-1]))
    if latest.manifest["run"] is not None or (of_fit := _latest_of_fit(found)) is None:
        return latest
    if _moment(latest) == _moment(of_fit):
        return latest._replace(manifest={**latest.manifest, "run": of_fit.manifest["run"]})
    warnings.warn(
        f"{latest.path.name} was not saved by fit, and is not its state at any known place in the "
        f"data. It is left as it is, and the run resumes from {of_fit.path.name}.",
        stacklevel=2,
    )
    return of_fit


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


def read_best(directory: folder.PathLike, like: EngineState, base: PyTree) -> EngineState:
    """The state of the best checkpoint, on the host apart from the frozen `base`."""
    path = folder.local_path(directory)
    of_fit = _latest_of_fit(folder.checkpoints_in(path))
    best = of_fit and stored_run.from_json(of_fit.manifest["run"])[0].best
    if not best or not (path / best.checkpoint).exists():
        raise CheckpointNotFoundError(
            f"There is no best checkpoint in {path}. Give fit an eval_loader and keep_best."
        )
    path /= best.checkpoint
    return states.read_on_host(path, format.read_manifest(path), like, base)
