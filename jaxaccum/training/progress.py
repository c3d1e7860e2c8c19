"""How far a run has come: its position in the data, its history and its bar."""

import dataclasses
import math
import time
from typing import Any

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


@dataclasses.dataclass
class Progress:
    """Checkpoints hold these fields by name. Updates count from the start of the run."""

    epoch: int = 0
    batches: int = 0  # Of this epoch.
    updates: int = 0
    evaluated_at: int = 0
    history: History = dataclasses.field(
        default_factory=lambda: {name: [] for name in ("epoch", "skipped", *_COLUMNS)}
    )

    def add_window(self, epoch: int, logs: dict[str, Any]) -> dict[str, Any]:
        """Records a closed window, and returns its row."""
        row = {name: logs[field].item() for name, field in _COLUMNS.items()}
        skipped = bool(logs["skipped"]) and not logs["updated"]
        row |= {"epoch": epoch, "skipped": int(skipped)}
        for name, column in self.history.items():
            column.append(row.get(name, math.nan))
        self.updates += int(logs["updated"])
        return row

    def add_evaluation(self, metrics: dict[str, float]) -> dict[str, Any]:
        """Writes the metrics into the last window's row, and returns them with their position."""
        row = {f"eval_{name}": value for name, value in metrics.items() if name != "weight"}
        for name, value in row.items():
            self.history.setdefault(name, [math.nan] * len(self.history["update"]))[-1] = value
        self.evaluated_at = self.updates
        return {"update": self.history["update"][-1], "epoch": self.history["epoch"][-1], **row}


class Bar:
    def __init__(self, done: int, total: int | None, unit: str, *, visible: bool) -> None:
        from tqdm.auto import tqdm  # Importing it warns in a notebook without ipywidgets.

        self.bar = tqdm(initial=done, total=total, unit="update", disable=not visible)
        self.unit = unit
        self.started, self.weight = time.monotonic(), 0.0

    def show(self, row: dict[str, Any], updated: bool) -> None:
        if self.bar.disable:
            return
        if math.isfinite(row["weight"]):
            self.weight += row["weight"]
        throughput = self.weight / max(time.monotonic() - self.started, 1e-9)
        self.bar.set_postfix_str(
            f"loss={row['loss']:.4g}, grad_norm={row['grad_norm']:.3g}, "
            f"scale={row['loss_scale']:g}, skips={row['skipped_windows']}, "
            f"{throughput:,.0f} {self.unit}/s",
            refresh=False,
        )
        self.bar.update(int(updated))

    def close(self) -> None:
        self.bar.close()
