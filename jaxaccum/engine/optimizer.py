"""The Engine's optimizer: the accumulation whose settings it reads."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import optax

from jaxaccum.base import trees
from jaxaccum.base.trees import PyTree
from jaxaccum.core.first_state import refuse_unsupported
from jaxaccum.core.state import AccumulationState
from jaxaccum.core.transform import GradientAccumulation, settings_of
from jaxaccum.core.update import Update


def as_accumulation(optimizer: optax.GradientTransformation) -> Update:
    if not isinstance(getattr(optimizer, "update", None), Update):
        optimizer = GradientAccumulation(optimizer, 1)
    tx = settings_of(optimizer)
    if tx.axis_name is not None:
        raise ValueError("The Engine compiles the step itself, so give mesh=, not axis_name=.")
    inner_state = None
    with contextlib.suppress(Exception):  # Some need the real parameters. Then init checks.
        inner_state = jax.eval_shape(tx.optimizer.init, jnp.zeros((2, 2)))
    refuse_unsupported(inner_state)
    refuse_accumulation_in(inner_state)
    # It counts what it skips, and `fit` stops if that is everything. So one bad batch costs no run.
    return dataclasses.replace(tx, nonfinite=tx.nonfinite or "skip_window")


def refuse_accumulation_in(inner_state: PyTree) -> None:
    kinds = AccumulationState, optax.MultiStepsState
    if any(trees.nodes_of_type(inner_state, kind) for kind in kinds):
        raise ValueError(
            "optimizer hides an accumulation inside a chain or wrapper, where the Engine cannot "
            "read its settings. Put it outermost: GradientAccumulation(optax.chain(...), steps)."
        )
