"""The checkpoints of one run of `fit`: where it resumes, when it saves, and what it keeps."""

import contextlib
import logging
import pathlib
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxaccum.base import arguments, trees
from jaxaccum.base.trees import PyTree
from jaxaccum.checkpoints import folder, format, states
from jaxaccum.checkpoints.errors import CheckpointNotFoundError
from jaxaccum.checkpoints.format import Json
from jaxaccum.checkpoints.writer import Writer
from jaxaccum.data.position import Position
from jaxaccum.engine import sharing
from jaxaccum.engine.setup import Setup
from jaxaccum.engine.state import EngineState, check_state, idle
from jaxaccum.fit import stored_run
from jaxaccum.fit.progress import Best, Progress

logger = logging.getLogger("jaxaccum")


class Snapshot(NamedTuple):
    state: EngineState
    progress: Progress
    position: Position


class _Stored(NamedTuple):
    path: pathlib.Path
    manifest: Json


class Saver:
    def __init__(
        self,
        setup: Setup,
        directory: folder.PathLike | None,
        every: int,
        keep: int | None,
        saves_frozen: bool,
    ) -> None:
        self.setup, self.saves_frozen = setup, saves_frozen
        self.every = arguments.positive_int("checkpoint_every", every)
        self.keep = None if keep is None else arguments.positive_int("keep_checkpoints", keep)
        self.writer = None if directory is None else Writer(folder.local_path(directory))
        self.digests = states.Digests()
        self.saved_at = 0
        self.has_warned = False

    @contextlib.contextmanager
    def claiming(self) -> Iterator[None]:
        """Checks the folder at the start, and keeps other runs out until the last save is done."""
        with contextlib.ExitStack() as stack:
            if self.writer is not None:
                folder.make_writable(self.writer.directory)
                if jax.process_index() == 0:
                    stack.enter_context(folder.claimed(self.writer.directory))
                stack.callback(self.writer.join)
            yield

    def resume(self, state: EngineState) -> Snapshot:
        """The latest checkpoint if there is one, and otherwise `state` at the start of a run."""
        # In a notebook, the cell is often run again with the state that its first run used up.
        check_state(state, allow_donated=True)
        if self.writer is None or (stored := _to_resume_from(self.writer.directory)) is None:
            return Snapshot(idle(state), Progress(), Position())
        progress, position = stored_run.from_json(stored.manifest["run"])
        self.saved_at = progress.updates
        logger.info("Resuming from %s, after %d updates.", stored.path, progress.updates)
        state = states.placed(_read_in_place_of(stored, state, self.setup), state)
        state = sharing.joined(self.setup, *sharing.parted(self.setup, state))
        return Snapshot(state, progress, position)

    def is_due(self, progress: Progress) -> bool:
        if self.writer is None:
            return False
        self.writer.raise_if_failed()
        return progress.updates // self.every > self.saved_at // self.every

    def save(self, snapshot: Snapshot, *, as_best: Best | None = None) -> None:
        """Begins to save. `as_best` is the evaluation of this state, if that is the best so far."""
        if self.writer is None:
            return
        state, progress, position = snapshot
        self.saved_at = progress.updates
        if not self._is_sound(state):
            return
        path = self.writer.reserve()
        if as_best is not None:
            progress.best = as_best._replace(checkpoint=path.name)
        base = None if self.saves_frozen else sharing.parted(self.setup, state).base
        left_out = {id(x): self.digests.of(x) for x in trees.pick(base, trees.is_numeric)[0]}
        self.writer.start(
            path,
            states.leaves_of(state, left_out),
            stored_run.as_json(progress, position),
            keep=self.keep,
            spared=progress.best.checkpoint if progress.best else None,
        )

    def wait(self) -> None:
        if self.writer is not None:
            self.writer.wait()

    def _is_sound(self, state: EngineState) -> bool:
        """A run that has turned to NaN saves nothing more, so its last finite checkpoint stays."""
        window = state.opt_state
        # Under the other policies, a non-finite window is skipped and does no harm.
        buffer = window.buffer if self.setup.tx.nonfinite == "propagate" else None
        trained = self.setup.freezing.trained(state.params)
        if _is_sound((trained, buffer), (window.inner_state, window.handler_states)):
            return True
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(
                "The state holds NaN or infinity, so it is not saved. The last finite checkpoint "
                "stays, and resuming starts from there.",
                stacklevel=2,
            )
        return False


@jax.jit
def _is_sound(finite: PyTree, without_nan: PyTree) -> jax.Array:
    """An optimizer's state may hold infinity on purpose, as the best loss before the first does."""
    checks = [jnp.isfinite(x).all() for x in trees.pick(finite, trees.is_inexact)[0]]
    checks += [~jnp.isnan(x).any() for x in trees.pick(without_nan, trees.is_inexact)[0]]
    return jnp.stack(checks).all()


def _read_in_place_of(stored: _Stored, state: EngineState, setup: Setup) -> EngineState:
    """Frees the donated state, once the checkpoint is on the host and is known to fit."""
    own, base = sharing.parted(setup, state)
    on_host = states.read_on_host(stored.path, stored.manifest, state, base)
    for leaf in jax.tree.leaves(own):
        if isinstance(leaf, jax.Array) and not leaf.is_deleted():
            leaf.delete()
    return on_host


def _latest_and_latest_of_fit(directory: pathlib.Path) -> tuple[_Stored | None, _Stored | None]:
    latest = None
    for path in reversed(folder.checkpoints_in(directory)):
        stored = _Stored(path, format.read_manifest(path))
        latest = latest or stored
        if stored.manifest["run"] is not None:
            return latest, stored
    return latest, None


def _to_resume_from(directory: pathlib.Path) -> _Stored | None:
    """The latest checkpoint. One from `save_checkpoint` has no position, so it takes `fit`'s."""
    latest, of_fit = _latest_and_latest_of_fit(directory)
    if latest is None or of_fit is None or latest is of_fit:
        return latest
    if _moment(latest) == _moment(of_fit):
        return latest._replace(manifest={**latest.manifest, "run": of_fit.manifest["run"]})
    warnings.warn(
        f"{latest.path.name} was not saved by fit, and is not its state at any known place in the "
        f"data. It is left as it is, and the run resumes from {of_fit.path.name}.",
        stacklevel=2,
    )
    return of_fit


def _moment(stored: _Stored) -> list[tuple[str, int | None]]:
    """The paths of a state's leaves, with the checksums of those that count its steps."""
    counters = [f"opt_state/{name}" for name in ("updates", "skipped_windows", "micro_step")]
    leaves = stored.manifest["leaves"]
    return [(x["path"], x["crc32"] if x["path"] in counters else None) for x in leaves]


def read_best(directory: folder.PathLike, like: EngineState, base: PyTree) -> EngineState:
    """The state of the best checkpoint, on the host apart from the frozen `base`."""
    path = folder.local_path(directory)
    _, of_fit = _latest_and_latest_of_fit(path)
    best = of_fit and stored_run.from_json(of_fit.manifest["run"])[0].best
    if not best or not (path / best.checkpoint).exists():
        raise CheckpointNotFoundError(
            f"There is no best checkpoint in {path}. Give fit an eval_loader and keep_best."
        )
    path /= best.checkpoint
    return states.read_on_host(path, format.read_manifest(path), like, base)
