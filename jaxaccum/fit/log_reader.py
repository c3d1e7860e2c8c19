"""Brings the logs of closed windows from the device into the history, the bar and the callback.

It reads a window's logs once they are ready. It waits for them only when that window could be the
one after which the run must stop, evaluate or save, so that the host can launch work ahead.
"""

import collections
import contextlib
import logging
import math
import warnings
from typing import NamedTuple

import jax
import numpy as np

from jaxaccum.engine.figures import Figures, Finish, Tally, as_numbers, finished, host_sum
from jaxaccum.engine.programs import Logs, MicroStep
from jaxaccum.fit.options import Options
from jaxaccum.fit.progress import BUILT_IN, Bar, Progress, Record

logger = logging.getLogger("jaxaccum")
_MAX_UNREAD_WINDOWS = 16
_MAX_EMPTY_WINDOWS = 1000


class _Unread(NamedTuple):
    epoch: int
    logs: Logs
    hyperparameters: Logs
    tallies: list[Tally]

    def is_ready(self) -> bool:
        return all(x.is_ready() for x in jax.tree.leaves(self.logs["updates"]))


class LogReader:
    def __init__(
        self, progress: Progress, bar: Bar, options: Options, skips: int, finish: Finish | None
    ) -> None:
        self.finish = finish
        self.progress, self.bar, self.options = progress, bar, options
        self.unread: collections.deque[_Unread] = collections.deque()
        self.skips_in_a_row, self.empty_in_a_row = skips, 0
        self.has_warned = False

    def note(self, tally: Tally) -> None:
        """Takes the totals of a micro-batch of the open window."""
        if tally.terms or tally.metrics:
            self.progress.open_window.append(tally)

    def add(self, epoch: int, closed: MicroStep) -> None:
        """Takes the logs of a window that has just been launched, and reads what is due."""
        tallies, self.progress.open_window = self.progress.open_window, []
        self.unread.append(_Unread(epoch, closed.logs, closed.hyperparameters, tallies))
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
            window = jax.device_get(self.unread.popleft())
            with contextlib.suppress(Exception):  # The metrics may be what has failed.
                self.progress.add_window(window.epoch, window.logs, self._figures(window))
                continue
            self.progress.add_window(window.epoch, window.logs, {})

    def announce(self, record: Record) -> None:
        if self.options.callback is not None:
            self.options.callback(record)

    def _horizon(self) -> int:
        """The fewest windows after which the host might have to act."""
        options, done = self.options, self.progress.updates
        periods = [options.eval_every, options.checkpoint_every if options.checkpoint_dir else None]
        distances = [period - done % period for period in periods if period]
        if options.updates is not None:
            distances.append(options.updates - done)
        if options.max_consecutive_skips is not None:
            distances.append(options.max_consecutive_skips - self.skips_in_a_row)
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
        elif logs["updated"] and math.isnan(record["grad_norm"]) and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"The gradient of update {record['update']} was NaN, and so are the parameters. "
                "To leave such windows out, give GradientAccumulation nonfinite='skip_window'.",
                stacklevel=2,
            )

    def _note_skip(self, record: Record) -> None:
        scale, limit = record["loss_scale"], self.options.max_consecutive_skips
        logger.info("Skipped a non-finite window. The loss scale is now %g.", scale)
        if limit is not None and self.skips_in_a_row >= limit:
            raise FloatingPointError(
                f"{self.skips_in_a_row} windows in a row had non-finite gradients "
                f"(max_consecutive_skips={limit}), after update {record['update']}. The loss scale "
                f"is {scale:g} and the loss {record['loss']:g}. Look for NaN in the data, a "
                "division by zero in the loss, or too high a learning rate."
            )
