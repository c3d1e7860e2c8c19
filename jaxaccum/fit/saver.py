"""The checkpoints of one run of `fit`: when it saves, and what it keeps."""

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
from jaxaccum.checkpoints import folder, states
from jaxaccum.checkpoints.writer import Writer
from jaxaccum.data.position import Position
from jaxaccum.engine import hooks, sharing
from jaxaccum.engine.first_state import completed
from jaxaccum.engine.setup import Setup
from jaxaccum.engine.state import EngineState, check_state, idle, is_donated
from jaxaccum.fit import changes, resuming, stored_run
from jaxaccum.fit.packed_history import Packer
from jaxaccum.fit.progress import Best, Progress

logger = logging.getLogger("jaxaccum")


class Snapshot(NamedTuple):
    state: EngineState
    progress: Progress
    position: Position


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
        self.digests, self.packer = states.Digests(), Packer()
        self.saved_at = 0
        self.first_flaws: list[_Flaws] = []  # A bias may mask with infinities from the start.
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

    def resume(self, state: EngineState) -> tuple[Snapshot, bool]:
        """The latest checkpoint if there is one, and otherwise `state` at the start of a run.

        Also tells whether that checkpoint is of `state` itself.
        """
        # In a notebook, the cell is often run again with the state that its first run used up.
        check_state(state, allow_donated=True)
        hooks.check_states(self.setup.hooks, state.hook_states)
        state = state if is_donated(state) else completed(self.setup, state)
        if self.writer is None:
            return Snapshot(idle(state), Progress(), Position()), False
        if (resumed := resuming.latest_in(self.writer.directory, self.setup, state)) is None:
            start = Snapshot(idle(state), Progress(), Position())
            self.asked = changes.asked_for(self.setup, state, is_own_start=True, before=None)
        else:
            start, self.asked = (
                Snapshot(resumed.state, *stored_run.from_json(resumed.run)),
                resumed.asked,
            )
            self.saved_at, self.writer.damaged = start.progress.updates, resumed.damaged
            logger.info("Resuming from %s, after %d updates.", resumed.path, self.saved_at)
        self.first_flaws = _flaws_in(self.setup.freezing.trained(start.state.params))
        return start, resumed is not None and resumed.is_given

    def latest(self) -> pathlib.Path | None:
        """The last whole checkpoint, once any save has ended."""
        if self.writer is None:
            return None
        self.writer.join()
        found = [x for x in folder.numbered(self.writer.directory) if x not in self.writer.damaged]
        return found[-1] if found else None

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
            {
                **stored_run.as_json(progress, position, self.packer),
                "hooks": changes.hooks_as_json(self.setup.hooks),
                "asked": self.asked._asdict(),
            },
            keep=self.keep,
            spared=progress.best.checkpoint if progress.best else None,
        )

    def wait(self) -> None:
        if self.writer is not None:
            self.writer.wait()

    def _is_sound(self, state: EngineState) -> bool:
        """A run that has turned to NaN saves nothing more, so its last finite checkpoint stays."""
        window = state.opt_state
        params = _flaws_in(self.setup.freezing.trained(state.params))
        # Under the other policies, a non-finite window is skipped and does no harm.
        buffer = _flaws_in(window.buffer if self.setup.tx.propagates else None)
        # This may hold infinity on purpose, as the best loss before the first does.
        optimizer = _flaws_in((window.inner_state, window.handler_states))
        has_grown = any(
            x.infinities > first.infinities for x, first in zip(params, self.first_flaws)
        )
        has_nan = any(x.has_nan for x in params + buffer + optimizer)
        if not (has_nan or has_grown or any(x.infinities for x in buffer)):
            return True
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(
                "The state holds NaN or infinity, so it is not saved. The last finite checkpoint "
                "stays, and resuming starts from there.",
                stacklevel=2,
            )
        return False


class _Flaws(NamedTuple):
    has_nan: bool
    infinities: int


def _flaws_in(tree: PyTree) -> list[_Flaws]:
    """One array after the other, since a CPU needs scratch memory for each."""
    return [_Flaws(*jax.device_get(_count_flaws(x))) for x in trees.pick(tree, trees.is_inexact)[0]]


@jax.jit
def _count_flaws(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.isnan(x).any(), jnp.isinf(x).sum()
