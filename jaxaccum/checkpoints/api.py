"""`save_checkpoint` and `restore_checkpoint`."""

import contextlib
import pathlib

from jaxaccum.base import arguments
from jaxaccum.base.trees import PyTree, Tree
from jaxaccum.checkpoints import folder, format, states
from jaxaccum.checkpoints.errors import CheckpointError, CheckpointNotFoundError
from jaxaccum.checkpoints.folder import PathLike
from jaxaccum.checkpoints.writer import Writer


def save_checkpoint(directory: PathLike, state: PyTree, *, keep: int | None = None) -> pathlib.Path:
    """Adds a checkpoint to a folder. An interrupted save leaves the earlier ones whole.

    Args:
        directory: A new or empty folder, or one that holds such checkpoints.
        state: Any pytree of arrays, such as an `EngineState` or `(params, opt_state)`.
        keep: Deletes all but so many of the latest checkpoints, though none that `fit` wrote. By
            default all are kept.

    Returns:
        The path of the new checkpoint, which is complete by then.

    Raises:
        CheckpointError: If the folder holds other things, or the save fails.

    Example:
        >>> jaxaccum.save_checkpoint("saved", {"w": jnp.ones(2)}).name
        'checkpoint_000001'
    """
    keep = None if keep is None else arguments.positive_int("keep", keep)
    writer = Writer(folder.local_path(directory))
    folder.make_writable(writer.directory)
    path = writer.reserve()
    for previous in folder.checkpoints_in(writer.directory)[-1:]:
        format.read_manifest(previous)  # Someone else's folder must not be added to.
    writer.start(path, states.leaves_of(state, {}), None, keep=keep, spared=None)
    writer.wait()
    return path


def restore_checkpoint(directory: PathLike, like: Tree) -> Tree:
    """Reads the latest checkpoint in a folder, or the one at a path from `save_checkpoint`.

    Args:
        directory: The folder or the checkpoint.
        like: A fresh state, which gives the structure and the shardings. It may be for another
            number of replicas, and may consist of `jax.ShapeDtypeStruct`s.

    Returns:
        The saved state. A 64-bit number that JAX would cut off comes back as a NumPy array.

    Raises:
        CheckpointNotFoundError: If there is no checkpoint.
        CheckpointError: If it is damaged, foreign or does not fit.

    Example:
        >>> _ = jaxaccum.save_checkpoint("saved", {"w": jnp.ones(2)})
        >>> jaxaccum.restore_checkpoint("saved", {"w": jnp.zeros(2)})["w"].tolist()
        [1.0, 1.0]
    """
    path = _checkpoint_at(folder.local_path(directory))
    # No name holds the arrays on the host, so each is let go once it is on its device.
    return states.placed(
        states.fitted(path, format.read_leaves(path, format.read_manifest(path)), like), like
    )


def _checkpoint_at(path: pathlib.Path) -> pathlib.Path:
    if path in folder.numbered(path.parent):
        return path
    if not folder.numbered(path):
        with contextlib.suppress(CheckpointError):
            format.read_manifest(path)
            return path  # A checkpoint that was renamed.
    if not (found := folder.checkpoints_in(path)):
        raise CheckpointNotFoundError(f"There is no checkpoint in {path}.")
    return found[-1]
