"""Data windows: what happens to the batches at the end of an epoch."""

import collections
import copy
import itertools
import math
from collections.abc import Iterable, Iterator

import jax
import numpy as np
import optax

from jaxaccum.base import arguments
from jaxaccum.base.trees import PyTree
from jaxaccum.core.transform import GradientAccumulation

REMAINDERS = ("flush", "drop", "carry")
_END = object()


class Windows:
    """The result of `windows`. Each iteration over it is one epoch of `(batch, flush)`.

    `len`, `updates_per_epoch` and `total_updates` need a loader that has a length.

    Example:
        >>> data = jaxaccum.windows(range(10), 4, remainder="carry")
        >>> len(data), data.updates_per_epoch, data.total_updates(epochs=2)
        (10, 2.5, 5)
    """

    def __init__(self, loader: Iterable[PyTree], steps: int, *, remainder: str = "flush") -> None:
        check_iterable(loader)
        self.loader = loader
        self.steps = arguments.positive_int("steps", steps)
        self.remainder = arguments.one_of("remainder", remainder, REMAINDERS)
        if remainder == "drop" and (length := length_of(loader)) is not None:
            _check_fills_a_window(length, self.steps)

    def __iter__(self) -> Iterator[tuple[PyTree, bool]]:
        batches = nonempty(self.loader, "loader")
        if self.remainder == "drop":
            return self._full_windows(map(snapshot, batches))
        if self.remainder == "flush" and self.steps > 1:
            return mark_last(map(snapshot, batches))
        return ((batch, False) for batch in batches)

    def __len__(self) -> int:
        """The number of micro-batches in an epoch."""
        length = length_of(self.loader)
        if length is None:
            raise TypeError("The loader has no length, so neither have its windows.")
        return length - length % self.steps if self.remainder == "drop" else length

    @property
    def updates_per_epoch(self) -> float:
        """An integer, except under `"carry"`, where it is the average."""
        return len(self) / self.steps if self.remainder == "carry" else self.total_updates(1)

    def total_updates(self, epochs: int) -> int:
        """The number of windows that close in so many epochs, for sizing a schedule."""
        epochs = arguments.positive_int("epochs", epochs)
        if self.remainder == "carry":
            return epochs * len(self) // self.steps
        return epochs * math.ceil(len(self) / self.steps)

    def _full_windows(self, batches: Iterator[PyTree]) -> Iterator[tuple[PyTree, bool]]:
        window = collections.deque(itertools.islice(batches, self.steps))
        _check_fills_a_window(len(window), self.steps)
        while len(window) == self.steps:
            while window:
                yield window.popleft(), False
            window.extend(itertools.islice(batches, self.steps))


def _check_fills_a_window(length: int, steps: object) -> None:
    if isinstance(steps, int) and length < steps:
        raise ValueError(
            f"The loader has {length} batches, fewer than steps={steps}, so "
            "remainder='drop' would never update. Use remainder='flush' or fewer steps."
        )


def check_iterable(loader: object) -> None:
    if not hasattr(loader, "__iter__") and not hasattr(loader, "__getitem__"):
        raise TypeError(f"loader must be iterable, got {arguments.describe(loader)}.")


def refuse_short_epoch(loader: Iterable[PyTree], length: int, steps: object) -> None:
    """Raises for an epoch of `length` batches, none of which could be used."""
    if not length:
        _refuse_empty(loader, "loader")
    _check_fills_a_window(length, steps)


def snapshot(batch: PyTree) -> PyTree:
    """A copy of a batch that is held while the loader goes on, and may refill the same arrays."""
    if isinstance(batch, np.ndarray):
        return batch.copy()
    if arguments.is_from(batch, "torch", "Tensor"):
        return batch.clone()
    if isinstance(batch, dict | collections.UserDict):
        copied = copy.copy(batch)
        copied.update({key: snapshot(x) for key, x in batch.items()})
        return copied
    if jax.tree_util.all_leaves([batch]):
        return batch
    return jax.tree.map(snapshot, batch, is_leaf=lambda child: child is not batch)


def length_of(loader: PyTree) -> int | None:
    try:
        return len(loader)
    except TypeError:  # Also what a PyTorch DataLoader over a stream raises.
        return None


def nonempty(loader: Iterable[PyTree], name: str) -> Iterator[PyTree]:
    """The loader's batches. Raises if there are none."""
    empty = True
    for batch in loader:
        empty = False
        yield batch
    if empty:
        _refuse_empty(loader, name)


def _refuse_empty(loader: Iterable[PyTree], name: str) -> None:
    if isinstance(loader, Iterator):
        raise ValueError(
            f"{name} gave no batches: it is a generator or iterator, and is exhausted after one "
            "pass. Use a list or a loader that can start again."
        )
    raise ValueError(f"{name} gave no batches: it is empty, or exhausted by an earlier pass.")


def mark_last(batches: Iterator[PyTree]) -> Iterator[tuple[PyTree, bool]]:
    batch = next(batches, _END)
    while batch is not _END:
        following = next(batches, _END)
        yield batch, following is _END
        batch = following


def windows(loader: Iterable[PyTree], steps: int, remainder: str = "flush") -> Windows:
    """Pairs each batch with the `flush` flag to pass to `tx.update`.

    Args:
        loader: PyTree iterable of micro-batches. At most one window of them is held in memory.
        steps: The transform's `steps`, as an integer.
        remainder: What to do with batches that do not fill the last window of an epoch. `"flush"`
            closes the window with the last batch, `"drop"` leaves them out, and `"carry"` lets the
            next epoch fill it.

    Returns:
        An iterable of `(batch, flush)` that can be used for every epoch.

    Example:
        >>> list(jaxaccum.windows("abc", steps=2))
        [('a', False), ('b', False), ('c', True)]
    """
    return Windows(loader, steps, remainder=remainder)


def accumulate_gradient(
    optimizer: optax.GradientTransformation,
    loader: Iterable[PyTree],
    steps: int,
    *,
    remainder: str = "flush",
    **options: PyTree,
) -> tuple[optax.GradientTransformationExtraArgs, Windows]:
    """Returns `GradientAccumulation(optimizer, steps, **options)` and the `windows` that match it.

    Example:
        >>> tx, data = jaxaccum.accumulate_gradient(optax.sgd(0.1), range(10), 4, clip_norm=1.0)
        >>> data.updates_per_epoch
        3
    """
    data = windows(loader, steps, remainder)
    return GradientAccumulation(optimizer, steps, **options), data
