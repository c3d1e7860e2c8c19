"""A user's `loss_fn`, in any of its forms, as the `evaluate` of an objective."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from jaxaccum.base import arguments
from jaxaccum.base.trees import PyTree
from jaxaccum.gradients.contribution import Inputs, Outputs
from jaxaccum.gradients.reductions import with_summable_means
from jaxaccum.gradients.terms import checked_loss

# Takes the parameters, a batch and more. `has_aux` and `has_state` give the form of its result.
LossFn = Callable[..., Any]


class Arguments(NamedTuple):
    """What `loss_fn` takes after the batch and the model's state."""

    args: tuple[object, ...]
    kwargs: dict[str, object]


@dataclasses.dataclass(frozen=True)
class LossFunction:
    fn: LossFn
    has_aux: bool
    has_state: bool

    def inputs(
        self,
        params: optax.Params,
        batch: PyTree,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> Inputs:
        """Sorts the arguments of a call of `fn`."""
        if not self.has_state:
            return Inputs(params, batch, None, Arguments(args, kwargs))
        if not args:
            raise TypeError("With has_state=True, pass the model's state after the batch.")
        return Inputs(params, batch, args[0], Arguments(args[1:], kwargs))

    def __call__(self, inputs: Inputs) -> Outputs:
        # NNX changes only Variables that were made in the current trace, as this map does.
        state, extra = jax.tree.map(lambda x: x, (inputs.state, inputs.extra))
        args = (state, *extra.args) if self.has_state else extra.args
        loss, aux = self.fn(inputs.params, inputs.batch, *args, **extra.kwargs), None
        if self.has_aux or self.has_state:
            loss, aux = self._pair(loss)
        if self.has_state:
            aux, state = self._pair(aux) if self.has_aux else (None, aux)
        if isinstance(loss, tuple):
            raise TypeError("loss_fn returned a tuple. For (loss, aux), pass has_aux=True.")
        loss = checked_loss(loss, "The loss", " loss_fn must return the mean over its rows.")
        return Outputs(loss, {}, with_summable_means(aux), state)

    def pack(self, loss: object, aux: PyTree, state: PyTree) -> PyTree:
        """The outputs in the form in which `fn` returns them."""
        if self.has_state:
            return loss, (aux, state) if self.has_aux else state
        return (loss, aux) if self.has_aux else loss

    def _pair(self, value: object) -> tuple[PyTree, PyTree]:
        if not isinstance(value, tuple | list) or len(value) != 2:
            form = str(self.pack("loss", "aux", "state")).replace("'", "")
            raise TypeError(
                f"With has_aux={self.has_aux} and has_state={self.has_state}, loss_fn must return "
                f"{form}. In place of a pair it has {arguments.describe(value)}."
            )
        return value[0], value[1]
