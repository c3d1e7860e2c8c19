"""Runs the cell on each replica. With `mesh=`, each has a slice of the buffer and of the sums."""

import functools
from collections.abc import Callable
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from jaxaccum.base.trees import PyTree
from jaxaccum.core import split_state
from jaxaccum.core.microstep import MicroBatch
from jaxaccum.core.settings import Settings
from jaxaccum.core.state import AccumulationState
from jaxaccum.parallel.layouts import Layout, Mapped

P = ParamSpec("P")
Result = TypeVar("Result")
Step = Callable[[AccumulationState, PyTree, PyTree], "Stepped"]
Adding = Callable[[Settings, AccumulationState, MicroBatch], AccumulationState]
Closing = Callable[Concatenate[Settings, AccumulationState, P], tuple[Result, AccumulationState]]


class Stepped(NamedTuple):
    """The state after a step on each replica, with that step's other results."""

    state: AccumulationState
    shared: PyTree = None
    split: PyTree = None


def each_with_its_own_batch(add: Adding) -> Adding:
    """Gives each replica its slice of the micro-batch. The replicas exchange nothing."""

    @functools.wraps(add)
    def on_all(
        settings: Settings, state: AccumulationState, batch: MicroBatch
    ) -> AccumulationState:
        if settings.mesh is None:
            return add(settings, state, batch)

        def step(state: AccumulationState, _: None, batch: MicroBatch) -> Stepped:
            return Stepped(add(settings, state, settings.layout.unstacked(batch)))

        return adding(settings.layout, step, state, None, batch).state

    return on_all


def all_together(close: Closing[P, Result]) -> Closing[P, Result]:
    """Gives all replicas the same arguments, from which they must compute the same result."""

    @functools.wraps(close)
    def on_all(
        settings: Settings, state: AccumulationState, /, *args: P.args, **kwargs: P.kwargs
    ) -> tuple[Result, AccumulationState]:
        if settings.mesh is None:
            return close(settings, state, *args, **kwargs)
        if settings.shard_optimizer:
            return split_state.closed(close, settings, state, *args, **kwargs)

        def step(state: AccumulationState, shared: PyTree, _: None) -> Stepped:
            result, state = close(settings, state, *shared[0], **shared[1])
            return Stepped(state, result)

        new, result, _ = _on_each(settings.layout, step, state, (args, kwargs), None)
        return result, split_state.kept_as_given(settings, new, state)

    return on_all


def adding(
    layout: Layout, step: Step, state: AccumulationState, shared: PyTree, split: PyTree
) -> Stepped:
    """As `_on_each`, but the optimizer's state stays outside, where it may be split."""
    stepped = _on_each(
        layout, step, state._replace(inner_state=None, handler_states=()), shared, split
    )
    return stepped._replace(
        state=split_state.with_optimizer(stepped.state, split_state.optimizer_of(state))
    )


def _on_each(
    layout: Layout, step: Step, state: AccumulationState, shared: PyTree, split: PyTree
) -> Stepped:
    """Calls `step(state, shared, split)` on each replica, with that replica's window."""

    def local(shared: PyTree, split: PyTree) -> Mapped:
        (common, given), (window, own) = shared, split
        result = step(common._replace(**layout.unstacked(window)), given, own)
        common, window = _without_window(result.state)
        return Mapped((common, result.shared), (layout.stacked(window), result.split))

    common, window = _without_window(state)
    (common, shared), (window, split) = layout.map(local, (common, shared), (window, split))
    return Stepped(common._replace(**window), shared, split)


def _without_window(state: AccumulationState) -> tuple[AccumulationState, dict[str, PyTree]]:
    """The part of a state that all replicas share, and the fields in which they differ."""
    window = {"buffer": state.buffer, "sums": state.sums}
    return state._replace(**dict.fromkeys(window)), window  # type: ignore[arg-type]
