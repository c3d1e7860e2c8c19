"""What can be wrong with a checkpoint or its folder."""


class CheckpointError(ValueError):
    """A checkpoint or its folder is damaged, foreign, unusable, or does not fit the state.

    Nothing was changed. To start afresh where there is no checkpoint, catch only the subclass
    `CheckpointNotFoundError`, so that damage is not mistaken for a first run.

    Example:
        >>> _ = jaxaccum.save_checkpoint("saved", jnp.zeros(2))
        >>> try:
        ...     jaxaccum.restore_checkpoint("saved", jnp.zeros(3))
        ... except jaxaccum.CheckpointError as error:
        ...     print("does not fit" in str(error))
        True
    """


class CheckpointNotFoundError(CheckpointError):
    """The folder does not exist, or holds no checkpoint yet.

    Example:
        >>> try:
        ...     jaxaccum.restore_checkpoint("no-such-folder", jnp.zeros(2))
        ... except jaxaccum.CheckpointNotFoundError:
        ...     print("starting afresh")
        starting afresh
    """


class DamagedCheckpointError(CheckpointError):
    """Its files cannot be read, or are not all there. An earlier checkpoint may be whole."""
