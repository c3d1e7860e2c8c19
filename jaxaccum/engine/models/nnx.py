"""Flax NNX modules as models."""

from typing import Any

import jax
from flax import nnx

from jaxaccum.engine.frozen import Layer
from jaxaccum.engine.models.function import (
    Call,
    FunctionModel,
    Variables,
    without_sown,
)
from jaxaccum.gradients.microbatched import Applied

# What `Module.train` switches off.
_INFERENCE_FLAGS = "use_running_average", "deterministic"


class Model(FunctionModel[Any]):
    def init(self, given: Variables, inputs: Call | None, key: jax.Array) -> Variables:
        params, state = nnx.state(self.model, nnx.Param, ...)
        return Variables(
            params if given.params is None else given.params,
            state if given.state is None else given.state,
        )

    def apply(self, variables: Variables, inputs: Call, key: jax.Array, training: bool) -> Applied:
        model: Any = self._for_training(variables) if training else self.export(variables)
        keys = {"key": key, "rngs": nnx.Rngs(key)}
        outputs = model(*inputs.args, **self._keywords(model.__call__, inputs, training, **keys))
        old, new = (dict(nnx.to_flat_state(x)) for x in (variables.state, nnx.state(model)))
        return Applied(outputs, nnx.from_flat_state(without_sown(old, new)))

    def export(self, variables: Variables) -> nnx.Module:
        model = self._as_given(variables)
        if self.modes.switches:
            model.eval()
        return model

    def _as_given(self, variables: Variables) -> nnx.Module:
        # The map makes new Variables, which the model may change.
        return nnx.merge(nnx.graphdef(self.model), *jax.tree.map(lambda x: x, variables))

    def _for_training(self, variables: Variables) -> nnx.Module:
        model = self._as_given(variables)
        if not self.modes.switches:
            return model
        in_inference = [
            (Layer("/".join(map(str, path)), flag == "use_running_average"), node, flag)
            for path, node in nnx.iter_graph(model)
            for flag in _INFERENCE_FLAGS
            if isinstance(node, nnx.Module) and getattr(node, flag, None) is True
        ]
        model.eval()  # A model that overrides both methods may rely on their order.
        model.train()
        switched = [layer for layer, node, flag in in_inference if not getattr(node, flag)]
        staying = self.modes.staying_in_inference(switched, variables.params)
        for layer, node, flag in in_inference:
            if layer.path in staying:
                setattr(node, flag, True)
        return model
