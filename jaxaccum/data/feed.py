"""Hands `fit` its batches, and keeps the position that a checkpoint stores."""

import dataclasses
import zlib

from jaxaccum.data import position, seeking, shuffling, windows
from jaxaccum.data.batch import Batch, as_arrays
from jaxaccum.data.epochs import Epochs
from jaxaccum.data.position import Anchor, Position
from jaxaccum.data.remainder import Epoch
from jaxaccum.parallel.batches import count_rows

_OPENING_BATCHES = 8  # The first rows of so many tell whether two epochs have the same order.


class Feed:
    """It reads ahead only when asked to, so that it takes no batch that the run will not use."""

    def __init__(self, epochs: Epochs, start: Position, *, is_saved: bool) -> None:
        self.epochs, self.position, self.is_saved = epochs, start, is_saved
        self.first_batch: Batch | None = None
        self.last_batch: Batch | None = None
        self.epoch: Epoch[Batch] = Epoch(iter(()), epochs.remainder)
        self.opening: int | None = None
        self.generators_at_start: dict[str, object] | None = None  # None before the first epoch.

    def begin_epoch(self) -> None:
        """Opens the epoch's loader, and goes to the position."""
        at, source = self.position, self.epochs.loader
        if self.generators_at_start is None:
            shuffling.wind_to(at.epoch, source, at.shuffling)
        shuffling.begin(at.epoch, source)
        self.generators_at_start = shuffling.generator_states(source) if self.is_saved else {}
        self.opening = None if at.batches else 0
        self.loader = self.epochs.loader_of(at.epoch)
        found = seeking.seek(self.loader, at)
        at.batches, at.rows, self.reading = found.batches, found.rows, found.reading
        self.epoch = Epoch(map(as_arrays, self.reading), self.epochs.remainder, found.read_ahead)

    def check_epoch(self) -> None:
        """At the end of an epoch, raises if it gave nothing to train on."""
        if not self.position.batches:
            windows.refuse_short_epoch(self.loader, len(self.epoch.ahead), self.epochs.steps)

    def next_epoch(self) -> None:
        known = self.position.shuffling
        if self.is_saved:
            now = shuffling.generator_states(self.epochs.loader)
            known = known.after_epoch(
                {name: now[name] for name in self._drawn_from()}, self.opening
            )
            self.generators_at_start = now
        self.position = Position(self.position.epoch + 1, shuffling=known)
        self.first_batch = self.last_batch = None

    @property
    def holds_a_spent_batch(self) -> bool:
        """Whether it has read ahead in an iterator, which will not give that batch again."""
        return self.epochs.is_iterator and bool(self.epoch.ahead)

    def anchor_here(self) -> Anchor | None:
        """Asks the loader for its state, if that stands exactly at the position."""
        if not self.is_saved or self.epoch.ahead or (state := self.reading.state()) is None:
            return None
        return Anchor(self.position.batches, self.position.rows or 0, state)

    def taken(self, anchor: Anchor | None) -> None:
        """Moves past the next batch. `anchor` is from just before it, if it opened a window."""
        batch, at = self.epoch.ahead.popleft(), self.position
        at.batches += 1
        if not self.is_saved:
            return
        at.rows = (at.rows or 0) + count_rows(batch)
        if anchor is not None:
            at.anchor = anchor
        if at.batches == 1:
            at.marks, self.first_batch = {}, batch
        if self.opening is not None and at.batches <= _OPENING_BATCHES and count_rows(batch):
            self.opening = zlib.crc32(repr(position.fingerprint(batch, 0)).encode(), self.opening)
        self.last_batch = batch

    def current(self) -> Position:
        """The position to save. Only now are its marks taken, so that steps cost nothing."""
        at = self.position
        marks, known = at.marks, at.shuffling
        if self.first_batch is not None:
            marks = position.first_marks(self.first_batch)
        if self.last_batch is not None:
            last = position.last_marks(self.last_batch, at.rows or 0)
            marks = position.of_first_rows(marks) | last
        if self.generators_at_start is not None:
            drawn = {name: self.generators_at_start[name] for name in self._drawn_from()}
            known = dataclasses.replace(known, generators=drawn)
        return dataclasses.replace(at, marks=marks, shuffling=known)

    def _drawn_from(self) -> set[str]:
        """The generators that have moved in any epoch. The others are left alone."""
        before, now = self.generators_at_start or {}, shuffling.generator_states(self.epochs.loader)
        return shuffling.moved(before, now) | (self.position.shuffling.generators.keys() & before)
