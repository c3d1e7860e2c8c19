"""`engine`: the ordinary Engine, set up for a model from the Hub."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxaccum.base import arguments
from jaxaccum.base.totals import Mean
from jaxaccum.engine import Engine
from jaxaccum.engine.frozen import Freezing
from jaxaccum.engine.models.function import Call, FunctionModel, Modes, Variables
from jaxaccum.gradients.microbatched import Applied
from jaxaccum.hub.model import Model
from jaxaccum.hub.packing import IGNORED


def engine(model: Model, optimizer: optax.GradientTransformation, **options: Any) -> Engine:
    """An `Engine` that trains a model from `hub.load` on batches from `hub.pack`.

    It has the next-token loss, `recompute`, and `autocast` to the half precision that the chip
    multiplies fast. Its checkpoints leave out the frozen base, and `get_model` gives a `Model`.

    Args:
        model: The model. Call `engine.init()` without arguments.
        optimizer: As for `Engine`, usually a `GradientAccumulation`.
        **options: Those of `Engine`, such as `hooks`, `metrics_fn`, or another `autocast`.

    Returns:
        The `Engine`.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must come from hub.load, got {arguments.describe(model)}.")
    if any(x.dtype == jnp.float16 for x in model.trained.values()):
        raise ValueError("Weights in float16 cannot train. Load the model with dtype=jnp.bfloat16.")
    defaults = {"criterion": _next_token_loss, "recompute": True, "autocast": _fast_half()}
    frozen = {"trained": False, "frozen": True}
    adapted = _Adapted(model, Modes(True, Freezing(frozen)))
    return Engine(adapted, optimizer, keyword_inputs=True, frozen=frozen, **defaults | options)


def _next_token_loss(logits: jax.Array, labels: jax.Array) -> Mean:
    logits, labels = logits[:, :-1].astype(jnp.float32), labels[:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0))
    return Mean(losses.sum(where=labels != IGNORED), jnp.sum(labels != IGNORED))


def _fast_half() -> Any:
    """GPUs before the A100, such as the T4, multiply only float16 fast. A CPU gains by neither."""
    device = jax.devices()[0]
    if device.platform == "gpu" and float(getattr(device, "compute_capability", 8)) < 8:
        return jnp.float16
    return None if device.platform == "cpu" else jnp.bfloat16


class _Adapted(FunctionModel[Model]):
    saves_frozen = False

    def init(self, given: Variables, inputs: Call | None, key: jax.Array) -> Variables:
        own = {"trained": self.model.trained, "frozen": self.model.frozen}
        return Variables(own if given.params is None else given.params, None)

    def apply(self, variables: Variables, inputs: Call, key: jax.Array, training: bool) -> Applied:
        drawing = key if training and self.modes.switches else None
        return Applied(self.export(variables)(*inputs.args, **inputs.kwargs, key=drawing), None)

    def export(self, variables: Variables) -> Model:
        return dataclasses.replace(self.model, **variables.params)
