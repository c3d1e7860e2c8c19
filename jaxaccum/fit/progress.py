"""How far a run has come: its updates, its history and its bar."""

import dataclasses
import math
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxaccum.engine.figures import Figures, Tally

# What the history holds of one window, or of one evaluation: numbers, and arrays as nested lists.
Record = dict[str, Any]
History = dict[str, list[Any]]
_COLUMNS = {
    "update": "updates",
    "loss": "value",
    "grad_norm": "grad_norm",
    "weight": "weight",
    "loss_scale": "loss_scale",
    "skipped_windows": "skipped_windows",
    "skipped_microbatches": "skipped_microbatches",
}
BUILT_IN = "epoch", "skipped", *_COLUMNS


class Best(NamedTuple):
    """The best evaluation of a run so far, and the name of the checkpoint that holds its state."""

    metric: str
    mode: str
    figure: float
    checkpoint: str


@dataclasses.dataclass
class Progress:
    """Updates count from the start of the run."""

    updates: int = 0
    evaluated_at: int = 0  # The update of the last evaluation that the run's schedule asked for.
    last_evaluated_at: int = 0  # That of the last of any kind, such as the one that ends a call.
    best: Best | None = None
    open_window: list[Tally] = dataclasses.field(default_factory=list)  # Of its micro-batches.
    history: History = dataclasses.field(default_factory=lambda: {name: [] for name in BUILT_IN})

    def add_window(self, epoch: int, logs: dict[str, Any], figures: Figures) -> Record:
        """Adds a closed window, and returns its record."""
        record = {name: logs[field].item() for name, field in _COLUMNS.items()}
        skipped = bool(logs["skipped"]) and not logs["updated"]
        record |= {"epoch": epoch, "skipped": int(skipped)}
        if taken := sorted(record.keys() & figures.keys()):
            raise ValueError(f"The history has a column {taken[0]!r} already. Rename that metric.")
        record |= _as_record(figures, "")
        for column in self.history.values():
            column.append(math.nan)
        self._write(record)
        self.updates += int(logs["updated"])
        return record

    def add_evaluation(self, metrics: Figures, *, is_scheduled: bool) -> Record:
        """Writes the metrics into the last window's record, and returns them with its position."""
        record = _as_record({name: x for name, x in metrics.items() if name != "weight"}, "eval_")
        self._write(record)
        self.last_evaluated_at = self.updates
        if is_scheduled:
            self.evaluated_at = self.updates
        return {"update": self.history["update"][-1], "epoch": self.history["epoch"][-1], **record}

    def _write(self, record: Record) -> None:
        """Writes into the last record. A new column is NaN before it."""
        for name, value in record.items():
            if name not in self.history:
                self.history[name] = [math.nan] * len(self.history["update"])
            self.history[name][-1] = value


def _as_record(figures: Figures, prefix: str) -> Record:
    return {prefix + name: np.asarray(x).tolist() for name, x in figures.items()}


class Bar:
    def __init__(self, done: int, total: int | None, *, visible: bool) -> None:
        from tqdm.auto import tqdm  # Importing it warns in a notebook without ipywidgets.

        self.bar = tqdm(initial=done, total=total, unit="update", disable=not visible)
        self.unit = "rows"
        self.started, self.weight = time.monotonic(), 0.0
        self.first: Record = {}

    def show(self, record: Record, updated: bool, hyperparameters: Iterable[str]) -> None:
        if self.bar.disable:
            return
        if math.isfinite(record["weight"]):
            self.weight += record["weight"]
        throughput = self.weight / max(time.monotonic() - self.started, 1e-9)
        self.first = self.first or record
        # Constants such as Adam's b1 would crowd out the rest.
        constant = [name for name in hyperparameters if record[name] == self.first[name]]
        hidden = {*BUILT_IN, *(x for x in constant if "learning_rate" not in x)}
        more = [f"{k}={x:.3g}, " for k, x in record.items() if k not in hidden and not np.ndim(x)]
        self.bar.set_postfix_str(
            f"loss={record['loss']:.4g}, {''.join(more)}grad_norm={record['grad_norm']:.3g}, "
            f"scale={record['loss_scale']:g}, skips={record['skipped_windows']}, "
            f"{throughput:,.0f} {self.unit}/s",
            refresh=False,
        )
        self.bar.update(int(updated))

    def close(self) -> None:
        self.bar.close()
