"""The transform's `update`: what it checks and prepares before the cell runs."""

import dataclasses
import difflib
import re
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import optax

from jaxaccum.base import arguments, jaxprs, totals, trees
from jaxaccum.base.trees import PyTree
from jaxaccum.core import cell
from jaxaccum.core.applying import Request, working_dtypes
from jaxaccum.core.buffer import check_gradients, new_buffer
from jaxaccum.core.first_state import first_state
from jaxaccum.core.microstep import MicroBatch
from jaxaccum.core.settings import Settings
from jaxaccum.core.state import AccumulationState


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Update(Settings):
    """The transform's `update`. As a field of the transform, it carries the settings everywhere."""

    def __repr__(self) -> str:
        return f"<update of GradientAccumulation(steps={self.steps})>"

    def init(self, params: optax.Params) -> AccumulationState:
        """The transform's `init`. A pickle of the transform looks for it here."""
        return first_state(self, params)

    def __call__(
        self,
        grads: optax.Updates,
        state: AccumulationState,
        params: optax.Params | None = None,
        *,
        weight: chex.Numeric | None = None,
        value: chex.Numeric | None = None,
        flush: chex.Numeric = False,
        **extra: object,
    ) -> tuple[optax.Updates, AccumulationState]:
        arguments.real_scalar("flush", flush)
        batch = MicroBatch(grads, value, 1 if weight is None else weight)
        state = ready_for(batch, self, state, params)
        dtypes = working_dtypes(state.buffer, grads, grads if params is None else params)
        request = Request(params, dtypes, extra, passes_value=value is not None)

        def run(keywords: dict[str, object]) -> tuple[optax.Updates, AccumulationState]:
            return cell.update(self, state, batch, flush, request._replace(keywords=keywords))

        _refuse_misspelt(extra, run)
        return run(extra)


def _refuse_misspelt(
    keywords: dict[str, object], run: Callable[[dict[str, object]], object]
) -> None:
    """optax ignores unknown keywords. One that is like ours must matter to the optimizer."""

    def program(keywords: dict[str, object]) -> str:
        text = str(jaxprs.trace(lambda: run(keywords))[0])
        return re.sub("0x[0-9a-f]+", "", text)  # The addresses of functions.

    for name in keywords:
        close = difflib.get_close_matches(name.lower(), ["weight", "value", "flush"], 1, 0.8)
        if not (meant := close or re.findall("_(weight)s?$", name)):
            continue
        try:
            is_ignored = program(keywords) == program(
                {k: x for k, x in keywords.items() if k != name}
            )
        except TypeError:  # The optimizer needs it.
            is_ignored = False
        if is_ignored:
            raise TypeError(
                f"update got the keyword {name!r}, which neither it nor the optimizer uses. Did "
                f"you mean {meant[0]}=?"
            )


def ready_for(
    batch: MicroBatch, settings: Settings, state: AccumulationState, params: optax.Params | None
) -> AccumulationState:
    """Checks the arguments. With `steps=1`, adds a buffer that lives until the window closes."""
    totals.refuse_visibly_bad(batch.weight)
    settings.layout.check_stacked(batch._asdict())
    check_state(settings, state, params)
    if settings.keeps_buffer and arguments.has_fp8_statistics(state.buffer):
        raise ValueError(arguments.FP8_PROBLEM)
    if not settings.keeps_buffer:
        state = state._replace(buffer=_passing_buffer(settings, batch.grads, params))
    check_gradients(batch.grads, state.buffer, replicas=len(settings.layout.shape))
    return state


def check_state(settings: Settings, state: object, params: optax.Params | None) -> None:
    """Raises unless `state` was made with settings like these."""
    if not isinstance(state, AccumulationState):
        raise TypeError(
            f"state must be the AccumulationState from init, got {arguments.describe(state)}. "
            "The order is update(grads, state, params). Restore a checkpoint into that type."
        )
    has_buffer = state.buffer is not None
    if has_buffer != settings.keeps_buffer and jax.tree.leaves((params, state.buffer)):
        raise ValueError(
            f"steps is {settings.steps}, but the state was made with steps"
            f"{' above 1' if has_buffer else '=1'}, and steps=1 keeps no buffer. Start from "
            "tx.init(params)._replace(inner_state=state.inner_state)."
        )
    if (state.loss_scale is None) != (settings.loss_scale is None):
        raise ValueError(
            f"loss_scale is {settings.loss_scale}, but the state was made "
            f"{'with' if settings.loss_scale is None else 'without'} one. Start from "
            "tx.init(params)._replace(inner_state=state.inner_state)."
        )
    if len(state.handler_states) != len(settings.handlers):
        raise ValueError(
            f"There are {len(settings.handlers)} handlers, but the state was made with "
            f"{len(state.handler_states)}."
        )
    if (found := jnp.shape(state.sums.weight_sum)) != settings.layout.shape:
        raise ValueError(
            f"The state has a replica axis of shape {found}, but this transform needs "
            f"{settings.layout.shape}. Convert it with "
            "jaxaccum.fold_replicas(state, tx.init(params))."
        )


def _passing_buffer(
    settings: Settings, grads: optax.Updates, params: optax.Params | None
) -> PyTree:
    def zeros(grad: jax.Array) -> jax.Array:  # The gradient of an integer has the type float0.
        return jnp.zeros_like(grad) if trees.is_numeric(grad) else jnp.zeros(grad.shape, int)

    if params is None:
        return new_buffer(jax.tree.map(zeros, grads))
    # An unfiltered Equinox model has leaves where its gradient has None.
    untrained = {p for p, g in trees.named_leaves(grads, "", keep_none=True).items() if g is None}
    trained = jax.tree.map_with_path(
        lambda path, x: None if jax.tree_util.keystr(path) in untrained else x, params
    )
    return settings.layout.zeros_for_each(new_buffer(trained))
