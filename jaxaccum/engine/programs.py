"""The Engine's passes and steps, compiled."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxaccum.data.batch import Batch
from jaxaccum.engine import passes, steps
from jaxaccum.engine.setup import Setup
from jaxaccum.engine.sharing import Donating, Step
from jaxaccum.engine.state import EngineState


class Programs:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.forward = jax.jit(functools.partial(passes.forward, setup), static_argnames="training")
        self.evaluate = jax.jit(
            functools.partial(passes.evaluate, setup), static_argnames="keep_outputs"
        )
        self.weigh = jax.jit(functools.partial(passes.weigh, setup))
        self.backward = _keeping_the_state(passes.backward, setup)
        self.backward_by_grad = _keeping_the_state(passes.backward_by_grad, setup)
        self.train = Donating(steps.train, setup, static_argnames="keep_outputs")
        self.step = Donating(steps.step, setup)
        # This one has no condition in it, and leaves the parameters unwritten.
        self.accumulate = Donating(passes.accumulate, setup)
        self.close = Donating(steps.close, setup)
        self.after_microstep = Donating(steps.after_microstep, setup)

    def lowered_for_fit(self, state: EngineState, batch: Batch) -> dict[str, jax.stages.Lowered]:
        """The programs that `fit` runs, by what they do."""
        if not self.setup.tx.keeps_buffer:
            return {"stepping": self.train.lower(state, batch, False)}
        accumulating = self.accumulate.lower(state, batch)
        loss: Any = jax.ShapeDtypeStruct((), accumulating.out_info[1].loss.dtype)
        return {"accumulating": accumulating, "closing": self.close.lower(state, loss, False)}


def _keeping_the_state(backward: Step[..., Any], setup: Setup) -> Callable[..., Any]:
    """`jax.jit` for a backward pass. Returning the fields that it leaves alone would copy them."""

    @jax.jit
    def changes(state: EngineState, *args: object) -> tuple[dict[str, Any], object]:
        new, result = backward(setup, state, *args)
        return {"model_state": new.model_state, "key": new.key, "pending": new.pending}, result

    def run(state: EngineState, *args: object) -> tuple[EngineState, object]:
        fields, result = changes(state, *args)
        return state._replace(**fields), result

    return run
