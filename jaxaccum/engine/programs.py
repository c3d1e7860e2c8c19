"""The Engine's compiled programs: a pass over a batch, joined to the window and the hooks.

A micro-step has three stages: accumulate, close the window if it is due, and `after_microstep`.
`train_step` runs them as one program. `fit` launches each on its own, and only when it is needed.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxaccum.base import control
from jaxaccum.base.totals import keeping_weight
from jaxaccum.base.trees import PyTree
from jaxaccum.core.closing import is_due
from jaxaccum.core.report import report
from jaxaccum.core.state import AccumulationState
from jaxaccum.engine import hooks
from jaxaccum.engine.figures import Tally, hyperparameters
from jaxaccum.engine.frozen import with_trained
from jaxaccum.engine.passes import Measured, Passes, Trained
from jaxaccum.engine.sharing import Donating, Sharing
from jaxaccum.engine.state import EngineState, Pending

Logs = dict[str, jax.Array]


class MicroStep(NamedTuple):
    state: EngineState
    logs: Logs
    hyperparameters: Logs
    tally: Tally = Tally({}, {})
    figures: Logs | None = None  # Those of the tally.
    outputs: PyTree = None

    @property
    def all_logs(self) -> Logs:
        return {**self.hyperparameters, **(self.figures or {}), **self.logs}


class Accumulated(NamedTuple):
    state: EngineState
    loss: jax.Array
    tally: Tally


class _Changing(NamedTuple):
    """What closing a window changes."""

    trained: PyTree
    window: AccumulationState
    hook_states: tuple[PyTree, ...]


def _over_replicas(trained: Trained) -> Accumulated:
    """Joins what the replicas have measured, if there is a mesh."""
    loss, weight, tally = trained.measured
    if loss is None:
        loss = jnp.float32(jnp.nan)
    elif weight.ndim:
        loss = jax.tree.map(jnp.sum, keeping_weight(loss, weight)).value
    if weight.ndim:
        tally = jax.tree.map(lambda x: x.sum(0), tally)
    return Accumulated(trained.state, loss, tally)


class Programs:
    """Those that take a micro-step, or a stage of one, donate the state that they are given."""

    def __init__(self, passes: Passes) -> None:
        self.passes = passes
        self.forward = jax.jit(passes.forward, static_argnames="training")
        self.evaluate = jax.jit(passes.evaluate, static_argnames="keep_outputs")
        self.backward = jax.jit(self._backward)
        self.backward_by_grad = jax.jit(self._backward_by_grad)
        self.sharing = sharing = Sharing(passes.runner.frozen, passes.runner.hooks)
        self.train = Donating(self._train, sharing, static_argnames="keep_outputs")
        self.step = Donating(self._step, sharing)
        self.accumulate = Donating(self._accumulate, sharing)
        self.close = Donating(self._close, sharing)
        self.after_microstep = Donating(self._after_microstep, sharing)

    def lowered_for_fit(self, state: EngineState, batch: PyTree) -> dict[str, jax.stages.Lowered]:
        """The programs that `fit` runs, by what they do."""
        if not self.passes.tx.keeps_buffer:
            return {"stepping": self.train.lower(state, batch, False, keep_outputs=False)}
        accumulating = self.accumulate.lower(state, batch)
        loss = jax.ShapeDtypeStruct((), accumulating.out_info.loss.dtype)
        return {"accumulating": accumulating, "closing": self.close.lower(state, loss, False)}

    def _backward(self, state: EngineState, batch: PyTree) -> tuple[PyTree, jax.Array]:
        trained = self.passes.backward(state, batch, keep_outputs=False)
        return _changes_of(trained.state), _over_replicas(trained).loss

    def _backward_by_grad(self, state: EngineState, batch: PyTree, cotangent: PyTree) -> PyTree:
        return _changes_of(self.passes.backward_by_grad(state, batch, cotangent))

    def _train(
        self, state: EngineState, batch: PyTree, flush: chex.Numeric, keep_outputs: bool
    ) -> MicroStep:
        return self._finish(self.passes.accumulate(state, batch, keep_outputs), flush)

    def _step(self, state: EngineState, pending: Pending, flush: chex.Numeric) -> MicroStep:
        state = self.passes.add_pending(state._replace(pending=pending))
        measured = Measured(pending.loss, pending.weight, Tally({}, {}))
        return self._finish(Trained(state, measured, None), flush)

    def _finish(self, trained: Trained, flush: chex.Numeric) -> MicroStep:
        state, loss, tally = _over_replicas(trained)
        closed = self._close(state, loss, flush, has_loss=trained.measured.loss is not None)
        state = self._after_microstep(closed.state, loss)
        figures = tally.figures(jnp, 0)
        return closed._replace(state=state, tally=tally, figures=figures, outputs=trained.outputs)

    def _accumulate(self, state: EngineState, batch: PyTree) -> Accumulated:
        """This program has no condition in it, and leaves the parameters unwritten."""
        return _over_replicas(self.passes.accumulate(state, batch, keep_outputs=False))

    def _close(
        self, state: EngineState, loss: jax.Array, flush: chex.Numeric, has_loss: bool = True
    ) -> MicroStep:
        """Closes the window if the state says that it is full, or if `flush` asks for it."""
        tx, own_hooks = self.passes.tx, self.passes.runner.hooks

        def close(before: _Changing) -> _Changing:
            trained, window = tx.close_onto_params(
                before.window, before.trained, passes_value=has_loss
            )

            def after_update(hook_states: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
                params, logs = with_trained(trained, state.params), _logs(window, loss)
                return hooks.advance(own_hooks, "after_update", hook_states, params, logs)

            has_hook = bool(hooks.overridden(own_hooks, "after_update"))
            hook_states = control.run_if(
                has_hook and window.updated, after_update, before.hook_states
            )
            return _Changing(trained, window, hook_states)

        before = _Changing(self.passes.trained(state), state.opt_state, state.hook_states)
        after = control.run_if(is_due(tx, state.opt_state, flush), close, before)
        state = state._replace(
            params=with_trained(after.trained, state.params),
            opt_state=after.window,
            hook_states=after.hook_states,
        )
        return MicroStep(
            state, _logs(after.window, loss), hyperparameters(after.window.inner_state)
        )

    def _after_microstep(self, state: EngineState, loss: jax.Array) -> EngineState:
        logs = _logs(state.opt_state, loss)
        hook_states = hooks.advance(
            self.passes.runner.hooks, "after_microstep", state.hook_states, state.params, logs
        )
        return state._replace(hook_states=hook_states)


def _logs(window: AccumulationState, loss: jax.Array) -> Logs:
    return {"loss": loss, **report(window)._asdict()}


def _changes_of(state: EngineState) -> dict[str, PyTree]:
    """The fields that a backward pass changes. Returning the others would copy them."""
    return {"model_state": state.model_state, "key": state.key, "pending": state.pending}
