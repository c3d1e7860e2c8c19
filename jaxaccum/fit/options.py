"""The options of `Engine.fit`, and their checks."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator

from jaxaccum.base import arguments
from jaxaccum.base.trees import PyTree
from jaxaccum.fit.progress import Best, Record, evaluated


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    epochs: int | None
    updates: int | None
    eval_loader: Iterable[PyTree] | None
    eval_every: int | None
    callback: Callable[[Record], object] | None
    checkpoint_dir: str | os.PathLike[str] | None
    checkpoint_every: int
    keep_checkpoints: int | None
    save_frozen: bool
    keep_best: str | None
    best_mode: str
    max_consecutive_skips: int | None
    progress: bool

    def __post_init__(self) -> None:
        for name in "epochs", "updates", "eval_every", "keep_checkpoints", "max_consecutive_skips":
            if getattr(self, name) is not None:
                arguments.positive_int(name, getattr(self, name))
        arguments.positive_int("checkpoint_every", self.checkpoint_every)
        arguments.function("callback", self.callback, optional=True)
        if self.eval_every is not None and self.eval_loader is None:
            raise ValueError("eval_every needs an eval_loader.")
        if isinstance(self.eval_loader, Iterator):
            raise TypeError("eval_loader is read more than once, so it cannot be an iterator.")
        arguments.one_of("best_mode", self.best_mode, ("min", "max"))
        if self.keep_best is None:
            return
        if not isinstance(self.keep_best, str):
            raise TypeError(
                "keep_best must name a metric, such as 'eval_loss', got "
                f"{arguments.describe(self.keep_best)}."
            )
        if self.eval_loader is None or self.checkpoint_dir is None:
            raise ValueError("keep_best needs an eval_loader and a checkpoint_dir.")

    def new_best(self, metrics: dict[str, float], best: Best | None) -> Best | None:
        """The evaluation as the run's best, still without a checkpoint, if it beats `best`."""
        if self.keep_best is None:
            return None
        figure = evaluated(metrics, self.keep_best, "keep_best")
        new = Best(self.keep_best.removeprefix("eval_"), self.best_mode, figure, checkpoint="")
        if math.isnan(figure):
            return None
        if best is None or (best.metric, best.mode) != (new.metric, new.mode):
            return new
        is_better = figure < best.figure if self.best_mode == "min" else figure > best.figure
        return new if is_better else None
