"""The data of a run, epoch by epoch, and how many updates it gives."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from jaxaccum.base import arguments
from jaxaccum.core.settings import Settings, StepsSchedule
from jaxaccum.data import windows
from jaxaccum.data.remainder import REMAINDERS, count_updates

Loader = Iterable[object] | Callable[[int], Iterable[object]]


@dataclasses.dataclass(frozen=True)
class Epochs:
    loader: Any
    steps: int | StepsSchedule
    remainder: str

    @classmethod
    def of(cls, loader: Loader, steps: int | StepsSchedule, remainder: str | None) -> Self:
        if isinstance(loader, windows.Windows):
            if loader.steps != steps or remainder not in (None, loader.remainder):
                raise ValueError(
                    f"The windows have steps={loader.steps} and remainder={loader.remainder!r}, "
                    f"but the run has steps={steps} and remainder={remainder!r}. Pass the loader."
                )
            remainder, loader = loader.remainder, loader.loader
        remainder = arguments.one_of("remainder", remainder or "flush", REMAINDERS)
        if callable(steps) and remainder == "drop":
            raise ValueError("remainder='drop' needs an integer steps, not a schedule.")
        return cls(loader, steps, remainder)

    @property
    def per_epoch(self) -> bool:
        return callable(self.loader) and not hasattr(self.loader, "__iter__")

    @property
    def is_iterator(self) -> bool:
        return isinstance(self.loader, Iterator)

    @property
    def is_quick_to_count(self) -> bool:
        return (
            not self.per_epoch and not callable(self.steps) and bool(windows.length_of(self.loader))
        )

    def loader_of(self, epoch: int) -> Iterable[object]:
        loader = self.loader(epoch) if self.per_epoch else self.loader
        windows.check_iterable(loader)
        return loader

    def total_updates(self, tx: Settings, epochs: int) -> int:
        """The number of windows that close in so many epochs, if none is skipped."""
        length = None if self.per_epoch else self._length(0)
        if length is not None and not callable(self.steps):
            return windows.windows(range(length), self.steps, self.remainder).total_updates(epochs)
        lengths = map(self._length, range(epochs)) if length is None else [length] * epochs
        steps = (lambda done: int(tx.window_length(done))) if callable(self.steps) else self.steps
        return count_updates(lengths, steps, self.remainder)

    def _length(self, epoch: int) -> int:
        loader = self.loader_of(epoch)
        if (length := windows.length_of(loader)) is not None:
            return length
        if self.is_iterator:
            raise TypeError(
                "Counting the batches of an iterator would use it up. Pass a loader that can start "
                "again, or a function from the epoch's number to a new iterator."
            )
        return sum(1 for _ in loader)
