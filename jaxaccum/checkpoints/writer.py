"""Adds checkpoints to a folder in the background, one at a time."""

import concurrent.futures
import logging
import pathlib
import weakref

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxaccum.checkpoints import folder, format
from jaxaccum.checkpoints.errors import CheckpointError
from jaxaccum.checkpoints.format import Deferred, Json, Leaf

logger = logging.getLogger("jaxaccum")

# A callback may save into the folder that `fit` is writing to, and must not take the same number.
_writers: weakref.WeakSet["Writer"] = weakref.WeakSet()


class Writer:
    """With several processes, all of them call each method, and the first one writes."""

    def __init__(self, directory: pathlib.Path) -> None:
        self.directory = directory
        self.running: concurrent.futures.Future[None] | None = None
        self.damaged: set[pathlib.Path] = set()  # These are neither counted nor deleted.
        _writers.add(self)

    def reserve(self) -> pathlib.Path:
        """Waits until no save is under way in the folder, and returns the next one's path."""
        self.wait()
        others = [writer.running for writer in _writers if writer.directory == self.directory]
        concurrent.futures.wait(filter(None, others))
        _agree(True)
        path = folder.next_path(self.directory)
        _agree(True)  # No process may start to write before all have looked.
        return path

    def start(
        self,
        path: pathlib.Path,
        leaves: list[Leaf],
        run: Json,
        *,
        keep: int | None,
        spared: str | None,
    ) -> None:
        """Returns at once and writes afterwards, unless the arrays are still the state's own."""
        if jax.process_index() != 0:
            self.running = concurrent.futures.Future()
            self.running.set_result(None)
            return
        must_wait = any(isinstance(leaf.array, Deferred) for leaf in leaves)
        pool = concurrent.futures.ThreadPoolExecutor(1, "jaxaccum-checkpoint")
        writing = pool.submit(_write, path, leaves, run)
        self.running = pool.submit(_finish, writing, path, keep, spared, self.damaged)
        pool.shutdown(wait=False)
        if must_wait:
            concurrent.futures.wait([writing])

    def raise_if_failed(self) -> None:
        """Returns at once if a save is still under way."""
        # Several processes would not find the save finished at the same step.
        if self.running is not None and self.running.done() and jax.process_count() == 1:
            self.wait()

    def join(self) -> None:
        """Lets a save finish while another error is on its way to the user."""
        if self.running is not None and (error := self.running.exception()):
            logger.error("Saving a checkpoint in %s failed: %s", self.directory, error)

    def wait(self) -> None:
        if self.running is None:
            return
        error = self.running.exception()
        self.running = None
        if not _agree(error is None):
            raise CheckpointError(
                f"Saving a checkpoint in {self.directory} failed: "
                f"{error or 'see the first process'}. The earlier checkpoints are whole."
            ) from error


def _agree(is_fine: bool) -> bool:
    """Waits for all processes, and tells whether all of them are fine."""
    if jax.process_count() == 1:
        return is_fine
    return bool(np.all(multihost_utils.process_allgather(np.array(is_fine))))


def _write(path: pathlib.Path, leaves: list[Leaf], run: Json) -> None:
    format.write(path, leaves, run)
    leaves.clear()


def _finish(
    writing: concurrent.futures.Future[None],
    path: pathlib.Path,
    keep: int | None,
    spared: str | None,
    damaged: set[pathlib.Path],
) -> None:
    """Opens the new checkpoint again, and only then deletes older ones."""
    writing.result()
    has_run = format.verify(path)["run"] is not None
    logger.info("Saved %s.", path)
    if keep is not None:
        # `fit` and `save_checkpoint` each delete only their own kind.
        older = (x for x in folder.numbered(path.parent) if x not in {*damaged, path})
        folder.thin_out(
            [*(x for x in older if _is_of_kind(x, has_run=has_run)), path], keep, spared
        )


def _is_of_kind(path: pathlib.Path, *, has_run: bool) -> bool:
    try:
        return (format.read_manifest(path)["run"] is not None) == has_run
    except CheckpointError:  # What cannot be read is not known to be ours.
        return False
