"""Hands `fit` its batches, and keeps the position that a checkpoint stores."""

import dataclasses

from jaxaccum.data import position, seeking, windows
from jaxaccum.data.batch import Batch, as_arrays
from jaxaccum.data.epochs import Epochs
from jaxaccum.data.position import Anchor, Position
from jaxaccum.data.remainder import Epoch
from jaxaccum.parallel.batches import count_rows


class Feed:
    """It reads ahead only when asked to, so that it takes no batch that the run will not use."""

    def __init__(self, epochs: Epochs, start: Position, *, is_saved: bool) -> None:
        self.epochs, self.position, self.is_saved = epochs, start, is_saved
        self.first_batch: Batch | None = None
        self.last_batch: Batch | None = None
        # A run that resumes between epochs can still be compared with the epoch before.
        self.to_compare = {} if start.batches or epochs.per_epoch else start.marks

    def begin_epoch(self) -> None:
        """Opens the epoch's loader, and goes to the position."""
        self.loader = self.epochs.loader_of(self.position.epoch)
        found = seeking.seek(self.loader, self.position)
        self.position.batches, self.position.rows = found.batches, found.rows
        self.reading = found.reading
        self.epoch = Epoch(map(as_arrays, self.reading), self.epochs.remainder, found.read_ahead)

    def check_epoch(self) -> None:
        """At the end of an epoch, raises if it gave nothing to train on."""
        if not self.position.batches:
            windows.refuse_short_epoch(self.loader, len(self.epoch.ahead), self.epochs.steps)

    def next_epoch(self) -> None:
        marks = self.current().marks if self.is_saved else {}
        self.position = Position(self.position.epoch + 1, marks=position.of_first_rows(marks))
        self.first_batch = self.last_batch = None

    def anchor_here(self) -> Anchor | None:
        """Asks the loader for its state, if that stands exactly at the position."""
        if not self.is_saved or self.epoch.ahead or (state := self.reading.state()) is None:
            return None
        return Anchor(self.position.batches, self.position.rows or 0, state)

    def next_batch(self) -> Batch:
        """The batch that the epoch has next. It counts only once it is `taken`."""
        if self.to_compare and position.contradicts(self.to_compare, self.epoch.ahead[0], 0):
            seeking.warn_of_other_data()
        self.to_compare = {}
        return self.epoch.ahead[0]

    def taken(self, anchor: Anchor | None) -> None:
        """Moves past a batch. `anchor` is from just before it, if it opened a window."""
        batch, at = self.epoch.ahead.popleft(), self.position
        at.batches += 1
        if not self.is_saved:
            return
        at.rows = (at.rows or 0) + count_rows(batch)
        if anchor is not None:
            at.anchor = anchor
        if at.batches == 1:
            at.marks, self.first_batch = {}, batch
        self.last_batch = batch

    def current(self) -> Position:
        """The position to save. Only now are fingerprints taken, so that steps cost nothing."""
        at = self.position
        marks = at.marks
        if self.first_batch is not None:
            marks = position.first_marks(self.first_batch)
        if self.last_batch is not None:
            marks = position.of_first_rows(marks) | position.last_marks(
                self.last_batch, at.rows or 0
            )
        return dataclasses.replace(at, marks=marks)
