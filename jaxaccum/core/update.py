"""The `init` and `update` functions of the transform, and the halves of `update`."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxaccum.base import arguments, totals, trees
from jaxaccum.base.trees import PyTree
from jaxaccum.core import closing, microstep
from jaxaccum.core.applying import Request
from jaxaccum.core.buffer import clear_buffer, new_buffer
from jaxaccum.core.first_state import first_state
from jaxaccum.core.settings import Settings
from jaxaccum.core.state import AccumulationState
from jaxaccum.parallel.layouts import Mapped


class Stepped(NamedTuple):
    """The state after a step on each replica, with that step's other results."""

    state: AccumulationState
    shared: PyTree = None
    split: PyTree = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Update(Settings):
    """The transform's `update`. As a field of the transform, it carries the settings everywhere."""

    def __repr__(self) -> str:
        return f"<update of GradientAccumulation(steps={self.steps})>"

    def init(self, params: PyTree) -> AccumulationState:
        return first_state(self, params)

    def __call__(
        self,
        grads: PyTree,
        state: AccumulationState,
        params: PyTree = None,
        *,
        weight: chex.Numeric | None = None,
        value: chex.Numeric | None = None,
        flush: chex.Numeric = False,
        **extra: object,
    ) -> tuple[PyTree, AccumulationState]:
        arguments.real_scalar("flush", flush)
        state = self.add(state, grads, params, weight=weight, value=value)
        dtypes = _dtypes(state.buffer, grads, grads if params is None else params)
        request = Request(params, dtypes, extra, passes_value=value is not None)
        return self._close_into_updates(state, closing.is_due(self, state, flush), request)

    def add(
        self,
        state: AccumulationState,
        grads: PyTree,
        params: PyTree,
        *,
        weight: chex.Numeric | None,
        value: chex.Numeric | None,
    ) -> AccumulationState:
        """Adds a micro-batch. With `steps=1`, the state has a buffer from here until it closes."""
        totals.refuse_visibly_bad(weight)
        given = {"grads": grads, "weight": 1 if weight is None else weight, "value": value}
        self.layout.check_stacked(given)
        self.check_state(state, params)

        def step(state: AccumulationState, params: PyTree, given: dict[str, PyTree]) -> Stepped:
            own = self.layout.unstacked(given)
            if not self.keeps_buffer:
                state = state._replace(buffer=_passing_buffer(own["grads"], params))
            return Stepped(microstep.add_gradient(self, state, **own))

        return self.on_replicas(step, state, params, given).state

    def close_onto_params(
        self, state: AccumulationState, params: PyTree, *, passes_value: bool
    ) -> tuple[PyTree, AccumulationState]:
        """Closes a window that is due. Returns the updated parameters and the next state."""

        def step(state: AccumulationState, request: Request, _: None) -> Stepped:
            params, state = closing.close_onto_params(self, state, request)
            return Stepped(state if self.keeps_buffer else state._replace(buffer=None), params)

        request = Request(params, _dtypes(state.buffer, params), {}, passes_value)
        closed = self.on_replicas(step, state, request, None)
        return closed.shared, closed.state

    def flush(
        self, state: AccumulationState, params: PyTree, extra: dict[str, object]
    ) -> tuple[PyTree, AccumulationState]:
        """Closes the window without a new micro-batch, unless it is empty."""
        self.check_state(state, params)
        state = state._replace(
            updated=jnp.zeros_like(state.updated), skipped=jnp.zeros_like(state.skipped)
        )
        if not self.keeps_buffer:  # Then no window is ever open.
            return jax.tree.map(_no_update, params), state
        is_open = state.micro_step > 0
        # This changes no value, but a CPU copies a buffer that goes straight into the loop.
        buffer = trees.map_inexact(lambda x: jnp.where(is_open, x, 0), state.buffer)
        dtypes = _dtypes(buffer, buffer if params is None else params)
        request = Request(params, dtypes, extra, passes_value=None, knows_gradients=False)
        return self._close_into_updates(state._replace(buffer=buffer), is_open, request)

    def on_replicas(
        self,
        step: Callable[[AccumulationState, PyTree, PyTree], Stepped],
        state: AccumulationState,
        shared: PyTree,
        split: PyTree,
    ) -> Stepped:
        """Calls `step(state, shared, split)` on each replica, with that replica's window."""

        def local(shared: dict[str, PyTree], split: dict[str, PyTree]) -> Mapped:
            state = shared["state"]._replace(**self.layout.unstacked(split["window"]))
            result = step(state, shared["other"], split["other"])
            common, window = _without_window(result.state)
            return Mapped(
                {"state": common, "other": result.shared},
                {"window": self.layout.stacked(window), "other": result.split},
            )

        common, window = _without_window(state)
        shared, split = self.layout.map(
            local, {"state": common, "other": shared}, {"window": window, "other": split}
        )
        return Stepped(shared["state"]._replace(**split["window"]), shared["other"], split["other"])

    def _close_into_updates(
        self, state: AccumulationState, condition: closing.Condition, request: Request
    ) -> tuple[PyTree, AccumulationState]:
        def step(state: AccumulationState, shared: PyTree, _: None) -> Stepped:
            updates, state = closing.close_into_updates(self, state, *shared)
            return Stepped(state if self.keeps_buffer else state._replace(buffer=None), updates)

        closed = self.on_replicas(step, state, (condition, request), None)
        return closed.shared, closed.state

    def check_state(self, state: object, params: PyTree) -> None:
        """Raises unless `state` was made with settings like these."""
        if not isinstance(state, AccumulationState):
            raise TypeError(
                f"state must be the AccumulationState from init, got {arguments.describe(state)}. "
                "The order is update(grads, state, params). Restore a checkpoint into that type."
            )
        has_buffer = state.buffer is not None
        if has_buffer != self.keeps_buffer and jax.tree.leaves((params, state.buffer)):
            raise ValueError(
                f"steps is {self.steps}, but the state was made with steps"
                f"{' above 1' if has_buffer else '=1'}, and steps=1 keeps no buffer. Start from "
                "tx.init(params)._replace(inner_state=state.inner_state)."
            )
        if (state.loss_scale is None) != (self.loss_scale is None):
            raise ValueError(
                f"loss_scale is {self.loss_scale}, but the state was made "
                f"{'with' if self.loss_scale is None else 'without'} one. Start from "
                "tx.init(params)._replace(inner_state=state.inner_state)."
            )
        if len(state.handler_states) != len(self.handlers):
            raise ValueError(
                f"There are {len(self.handlers)} handlers, but the state was made with "
                f"{len(state.handler_states)}."
            )
        if (found := jnp.shape(state.sums.weight_sum)) != self.layout.shape:
            raise ValueError(
                f"The state has a replica axis of shape {found}, but this transform needs "
                f"{self.layout.shape}. Convert it with "
                "jaxaccum.fold_replicas(state, tx.init(params))."
            )


def _without_window(state: AccumulationState) -> tuple[AccumulationState, dict[str, PyTree]]:
    """The part of a state that all replicas share, and the fields in which they differ."""
    window = {"buffer": state.buffer, "sums": state.sums}
    return state._replace(**dict.fromkeys(window)), window  # type: ignore[arg-type]


def _dtypes(buffer: PyTree, *like: PyTree) -> PyTree:
    """For each leaf that has a gradient, the widest dtype that it has in those trees."""
    return trees.map_with_none(
        lambda x, *like: jnp.result_type(*like) if trees.is_inexact(x) else None, buffer, *like
    )


def _passing_buffer(grads: PyTree, params: PyTree) -> PyTree:
    """The buffer of `steps=1`, which lives only during the call."""

    def zeros(grad: PyTree) -> jax.Array:  # The gradient of an integer has the type float0.
        return jnp.zeros_like(grad) if trees.is_numeric(grad) else jnp.zeros(grad.shape, int)

    if params is None:
        return new_buffer(jax.tree.map(zeros, grads))
    # An unfiltered Equinox model has leaves where its gradient has None.
    untrained = {p for p, g in trees.named_leaves(grads, "", keep_none=True).items() if g is None}
    trained = jax.tree.map_with_path(
        lambda path, x: None if jax.tree_util.keystr(path) in untrained else x, params
    )
    return new_buffer(trained)


def _no_update(param: PyTree) -> jax.Array | None:
    return clear_buffer(param) if trees.is_array(param) or trees.is_inexact(param) else None
