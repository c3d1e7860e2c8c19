"""Equinox modules as models. As is the custom there, one takes a single example."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from jaxaccum.base import paths, trees
from jaxaccum.base.trees import PyTree
from jaxaccum.engine.frozen import Layer
from jaxaccum.engine.models.function import Call, FunctionModel, Variables
from jaxaccum.gradients.microbatched import Applied


class Model(FunctionModel[Any]):
    def init(self, given: Variables, inputs: Call | None, key: jax.Array) -> Variables:
        model = self.model if given.params is None else given.params
        return given._replace(params=eqx.filter(model, eqx.is_array))

    def apply(self, variables: Variables, inputs: Call, key: jax.Array, training: bool) -> Applied:
        model: Any = self._in_mode(variables.params, training)

        def for_one_row(inputs: Call, key: jax.Array) -> Applied:
            # Equinox lets a state be used only once, so it gets a new one.
            state = jax.tree.map(jnp.asarray, variables.state)
            return self._call(model.__call__, inputs, state, key, training)

        keys = jax.random.split(key, len(jax.tree.leaves(inputs)[0]))
        return jax.vmap(for_one_row, out_axes=Applied(0, None), axis_name="batch")(inputs, keys)

    def export(self, variables: Variables) -> eqx.Module | tuple[eqx.Module, PyTree]:
        model = self._in_mode(variables.params, training=False)
        return model if variables.state is None else (model, variables.state)

    def _in_mode(self, params: optax.Params, training: bool) -> eqx.Module:
        given = eqx.combine(params, self.model)
        if not self.modes.switches:
            return given
        switched = eqx.nn.inference_mode(given, not training)
        if not training:
            return switched
        staying = self.modes.staying_in_inference(_layers_in_inference(given), params)
        return jax.tree.map_with_path(
            lambda path, x: True if _layer_of_flag(path) in staying else x, switched
        )


def _layer_of_flag(path: trees.Path) -> str | None:
    is_flag = path and getattr(path[-1], "name", None) == "inference"
    return paths.name_of(path[:-1]) if is_flag else None


def _layers_in_inference(model: eqx.Module) -> list[Layer]:
    def normalises(node: object) -> bool:
        return isinstance(node, eqx.nn.BatchNorm | eqx.nn.SpectralNorm)

    nodes = jax.tree.leaves_with_path(model, is_leaf=normalises)
    normalisations = {paths.name_of(path) for path, node in nodes if normalises(node)}
    flagged = [_layer_of_flag(path) for path, x in jax.tree.leaves_with_path(model) if x is True]
    return [Layer(path, path in normalisations) for path in flagged if path is not None]
