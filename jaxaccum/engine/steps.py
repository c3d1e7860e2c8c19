"""A micro-step of the Engine: accumulate, close the window if it is due, and `after_microstep`.

`train_step` runs the three as one program. `fit` launches each on its own, and only when needed.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from jaxaccum.base import control
from jaxaccum.core import applying, cell, closing, replicas
from jaxaccum.core.applying import Request
from jaxaccum.core.report import report
from jaxaccum.core.settings import Settings
from jaxaccum.core.state import AccumulationState
from jaxaccum.data.batch import Batch
from jaxaccum.engine import hooks, passes
from jaxaccum.engine.figures import Logs, hyperparameters
from jaxaccum.engine.frozen import with_trained
from jaxaccum.engine.hooks import HookStates
from jaxaccum.engine.optimizer import rounding_at_random
from jaxaccum.engine.passes import Learned
from jaxaccum.engine.setup import Setup
from jaxaccum.engine.state import EngineState, Pending


class Closed(NamedTuple):
    logs: Logs
    hyperparameters: Logs


class Stepped(NamedTuple):
    learned: Learned
    closed: Closed
    figures: Logs  # Those of the tally.


class _Changing(NamedTuple):
    """What closing a window changes."""

    trained: optax.Params
    window: AccumulationState
    hook_states: HookStates


def train(
    setup: Setup, state: EngineState, batch: Batch, flush: chex.Numeric, keep_outputs: bool = False
) -> tuple[EngineState, Stepped]:
    state, learned = passes.accumulate(setup, state, batch, keep_outputs)
    state, closed = close(setup, state, learned.loss, flush)
    state, _ = after_microstep(setup, state, learned.loss)
    return state, Stepped(learned, closed, learned.tally.figures(jnp, 0))


def step(
    setup: Setup, state: EngineState, pending: Pending, flush: chex.Numeric
) -> tuple[EngineState, Closed]:
    """As `train`, from the gradient that `backward` left."""
    has_loss, loss = pending.loss is not None, jnp.float32(jnp.nan)
    if pending.loss is not None:
        loss = passes.joined(Learned(pending.loss, pending.weight)).loss
    state, closed = close(setup, passes.add_pending(setup, state, pending), loss, flush, has_loss)
    return after_microstep(setup, state, loss)[0], closed


def close(
    setup: Setup, state: EngineState, loss: jax.Array, flush: chex.Numeric, has_loss: bool = True
) -> tuple[EngineState, Closed]:
    """Closes the window if the state says that it is full, or if `flush` asks for it."""
    has_hook = bool(hooks.overridden(setup.hooks, "after_update"))

    def apply(before: _Changing) -> _Changing:
        dtypes = applying.working_dtypes(before.window.buffer, before.trained)
        request = Request(before.trained, dtypes, {}, passes_value=has_loss)
        trained, window = _apply_and_clear(setup.tx, before.window, request)

        def after_update(hook_states: HookStates) -> HookStates:
            params, logs = with_trained(trained, state.params), _logs(window, loss)
            moved = hooks.advance(setup.hooks, "after_update", hook_states, params, logs)
            return hooks.with_statistics_averaged(setup.hooks, moved, state.model_state, logs)

        hook_states = control.run_if(has_hook and window.updated, after_update, before.hook_states)
        return _Changing(trained, window, hook_states)

    before = _Changing(setup.freezing.trained(state.params), state.opt_state, state.hook_states)
    trained, window, hook_states = control.run_if(
        cell.is_due(setup.tx, state.opt_state, flush), apply, before
    )
    params = with_trained(trained, state.params)
    state = state._replace(params=params, opt_state=window, hook_states=hook_states)
    return state, Closed(_logs(window, loss), hyperparameters(window.inner_state))


def after_microstep(setup: Setup, state: EngineState, loss: jax.Array) -> tuple[EngineState, None]:
    logs = _logs(state.opt_state, loss)
    moved = hooks.advance(setup.hooks, "after_microstep", state.hook_states, state.params, logs)
    return state._replace(hook_states=moved), None


@replicas.all_together
def _apply_and_clear(
    tx: Settings, window: AccumulationState, request: Request
) -> tuple[optax.Params, AccumulationState]:
    """As the cell's, but the Engine owns the parameters, and so can change them in place."""
    buffer, verdict = applying.judge(tx, window, request.dtypes)

    def apply(
        carry: tuple[optax.Params, AccumulationState],
    ) -> tuple[optax.Params, AccumulationState]:
        params, window = carry
        rounding = rounding_at_random(tx, params, window)
        updates, window = applying.optimize(
            rounding, window, verdict, request._replace(params=params)
        )
        layout = tx.closing_layout
        return layout.whole(optax.apply_updates(layout.in_parts(params), updates)), window

    start = request.params, window._replace(buffer=buffer)
    params, window = control.run_if(verdict.applies, apply, start)
    # Plain zeros would not have to wait until the buffer has been read, and would need a second.
    due = window.micro_step > 0
    buffer = closing.cleared_if(due, window.buffer, control.hidden_zero())
    window = applying.record(tx, window._replace(buffer=buffer), verdict)
    return params, cell.restart_if(due, tx, window)


def _logs(window: AccumulationState, loss: jax.Array) -> Logs:
    return {"loss": loss, **report(window)._asdict()}
