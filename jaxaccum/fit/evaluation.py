"""When a run evaluates, what its hooks learn of that, and which evaluation is its best."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator

from jaxaccum.base import arguments
from jaxaccum.data.windows import check_iterable
from jaxaccum.engine import hooks, sharing
from jaxaccum.engine.figures import Figures, direction, evaluated
from jaxaccum.engine.setup import Setup
from jaxaccum.engine.state import EngineState
from jaxaccum.fit.progress import Best, Progress
from jaxaccum.parallel import mesh


@dataclasses.dataclass(frozen=True)
class Evaluation:
    evaluate: Callable[[EngineState, Iterable[object]], Figures]
    loader: Iterable[object] | None
    every: int | None
    keep_best: str | None
    best_mode: str | None

    def __post_init__(self) -> None:
        if self.every is not None:
            arguments.positive_int("eval_every", self.every)
        if self.loader is not None:
            check_iterable(self.loader, "eval_loader")
        elif self.every is not None:
            raise ValueError("eval_every needs an eval_loader.")
        if isinstance(self.loader, Iterator):
            raise TypeError("eval_loader is read more than once, so it cannot be an iterator.")
        if not isinstance(self.keep_best, str | None):
            raise TypeError(
                "keep_best must name a metric, such as 'eval_loss', got "
                f"{arguments.describe(self.keep_best)}."
            )
        direction("best_mode", self.best_mode, self.keep_best or "loss")

    def is_due(self, progress: Progress) -> bool:
        if self.every is None:
            return False
        return progress.updates // self.every > progress.evaluated_at // self.every

    def new_best(self, metrics: Figures, best: Best | None) -> Best | None:
        """The evaluation as the run's best, still without a checkpoint, if it beats `best`."""
        if self.keep_best is None:
            return None
        figure = evaluated(metrics, self.keep_best, "keep_best")
        mode = direction("best_mode", self.best_mode, self.keep_best)
        new = Best(self.keep_best.removeprefix("eval_"), mode, figure, checkpoint="")
        if math.isnan(figure):
            return None
        if best is None or (best.metric, best.mode) != (new.metric, new.mode):
            return new
        is_better = figure < best.figure if mode == "min" else figure > best.figure
        return new if is_better else None


def with_hooks_told(
    setup: Setup, state: EngineState, metrics: Figures, *, is_scheduled: bool
) -> EngineState:
    """An evaluation that only the end of a call causes must not change where the run stops."""
    deciding = [] if is_scheduled else hooks.overridden(setup.hooks, "should_stop")
    own, base = sharing.parted(setup, state)
    told = hooks.advance(
        setup.hooks, "after_evaluation", own.hook_states, metrics, skipping=deciding
    )
    told = mesh.replicate_loose(told, mesh.mesh_of(state.params))
    return sharing.joined(setup, own._replace(hook_states=told), base)
