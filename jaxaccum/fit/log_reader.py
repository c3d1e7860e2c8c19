"""Brings the logs of closed windows from the device into the history, the bar and the callback.

It reads a window's logs once they are ready. It waits for them only when that window could be the
one after which the run must stop, evaluate or save, so that the host can launch work ahead.
"""

import collections
import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxaccum.base import arguments
from jaxaccum.engine.figures import Figures, Finish, Logs, Tally, as_numbers, finished, host_sum
from jaxaccum.engine.passes import Learned
from jaxaccum.engine.steps import Closed
from jaxaccum.fit.progress import BUILT_IN, Bar, Progress, Record

logger = logging.getLogger("jaxaccum")
_MAX_UNREAD_WINDOWS = 16
_MAX_EMPTY_WINDOWS = 1000


@dataclasses.dataclass(frozen=True)
class Limits:
    """What ends a run. `None` is no limit."""

    epochs: int | None
    updates: int | None
    max_consecutive_skips: int | None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None:
                arguments.positive_int(name, limit)


class _Unread(NamedTuple):
    epoch: int
    logs: Logs
    hyperparameters: Logs
    tallies: list[Tally]

    def is_ready(self) -> bool:
        return all(x.is_ready() for x in jax.tree.leaves(self.logs["updates"]))


@dataclasses.dataclass(kw_only=True)
class LogReader:
    progress: Progress
    bar: Bar
    callback: Callable[[Record], object] | None
    finish: Finish | None
    limits: Limits
    periods: list[int]  # The run evaluates or saves whenever its updates are a multiple of one.
    expects_overflows: bool
    skips_in_a_row: int
    empty_in_a_row: int = 0
    has_warned: bool = False
    is_stuck: bool = False
    unread: collections.deque[_Unread] = dataclasses.field(default_factory=collections.deque)

    def note(self, learned: Learned) -> None:
        """Takes the totals of a micro-batch of the open window."""
        self.bar.unit = learned.unit.name
        if learned.tally.terms or learned.tally.metrics:
            self.progress.open_window.append(learned.tally)

    def add(self, epoch: int, closed: Closed) -> None:
        """Takes the logs of a window that has just been launched, and reads what is due."""
        tallies, self.progress.open_window = self.progress.open_window, []
        self.unread.append(_Unread(epoch, *closed, tallies))
        while self.unread:
            if len(self.unread) < self._horizon() and not self.unread[0].is_ready():
                return
            self._read_one()

    def read_all(self) -> None:
        while self.unread:
            self._read_one()

    def salvage(self) -> None:
        """Completes the history of a run that has failed, without the callback or any check."""
        while self.unread:
            try:
                window = jax.device_get(self.unread.popleft())
            except jax.errors.JaxRuntimeError:  # The device has failed in this window.
                return
            with contextlib.suppress(Exception):  # The metrics may be what has failed.
                self.progress.add_window(window.epoch, window.logs, self._figures(window))
                continue
            self.progress.add_window(window.epoch, window.logs, {})

    def announce(self, record: Record) -> None:
        if self.callback is not None:
            self.callback(record)

    def _horizon(self) -> int:
        """The fewest windows after which the host might have to act."""
        limits, done = self.limits, self.progress.updates
        distances = [period - done % period for period in self.periods]
        if limits.updates is not None:
            distances.append(limits.updates - done)
        if limits.max_consecutive_skips is not None:
            distances.append(limits.max_consecutive_skips - self.skips_in_a_row)
        return min([_MAX_UNREAD_WINDOWS, *distances])

    def _figures(self, window: _Unread) -> Figures:
        """The window's hyperparameters, loss terms and metrics."""
        figures = host_sum(window.tallies).figures(np, math.nan) if window.tallies else {}
        if self.finish is not None:
            known = {"loss": window.logs["value"], "weight": window.logs["weight"]}
            figures = finished(as_numbers(known | figures), self.finish)
            figures = {name: x for name, x in figures.items() if name not in known}
        free = {name: x for name, x in window.hyperparameters.items() if name not in BUILT_IN}
        return as_numbers(free | figures)

    def _read_one(self) -> None:
        window = jax.device_get(self.unread[0])
        logs = window.logs
        record = self.progress.add_window(window.epoch, logs, self._figures(window))
        self.unread.popleft()
        self.skips_in_a_row = int(logs["consecutive_skips"])
        was_empty = not logs["updated"] and not record["skipped"]
        self.empty_in_a_row = self.empty_in_a_row + 1 if was_empty else 0
        self.bar.show(record, logs["updated"], window.hyperparameters)
        self.announce(record)
        if self.empty_in_a_row == _MAX_EMPTY_WINDOWS:
            raise ValueError(
                f"{self.empty_in_a_row} windows in a row had weight 0. Check weight_fn."
            )
        if record["skipped"]:
            self._note_skip(record)

    def _note_skip(self, record: Record) -> None:
        # A dynamic loss scale overflows on purpose. Without one, the user should hear of it once.
        is_news = not (self.expects_overflows or self.has_warned)
        self.has_warned = True
        logger.log(
            logging.WARNING if is_news else logging.INFO,
            "Skipped a non-finite window after update %d. The loss scale is now %g.",
            record["update"],
            record["loss_scale"],
        )
        limit = self.limits.max_consecutive_skips
        if limit is not None and self.skips_in_a_row >= limit:
            self._give_up(
                f"{self.skips_in_a_row} windows in a row", f" (max_consecutive_skips={limit})"
            )

    def refuse_only_skips(self) -> None:
        """At the end of a run that was too short to reach the limit."""
        is_limited = self.limits.max_consecutive_skips is not None
        if is_limited and not self.progress.updates and any(self.progress.history["skipped"]):
            self._give_up("All windows of the run", "")

    def _give_up(self, which: str, limit: str) -> None:
        self.is_stuck = True
        last = {name: column[-1] for name, column in self.progress.history.items()}
        raise FloatingPointError(
            f"{which} had non-finite gradients{limit}, after update {last['update']}. The loss "
            f"scale is {last['loss_scale']:g} and the loss {last['loss']:g}. Look for NaN in the "
            "data, a division by zero in the loss, or too high a learning rate."
        )
