"""What training has changed of a model, as one dict of arrays that safetensors can save."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxaccum.base import paths, trees
from jaxaccum.base.trees import Tree
from jaxaccum.checkpoints.states import on_host
from jaxaccum.engine.frozen import with_trained
from jaxaccum.engine.models.function import Variables
from jaxaccum.engine.setup import Setup
from jaxaccum.parallel import mesh


def exported(setup: Setup, variables: Variables) -> dict[str, np.ndarray]:
    trained = paths.with_names(setup.freezing.trained(variables.params))
    statistics = paths.with_names({"model_state": setup.model.statistics(variables.state)})
    return {name: on_host(leaf) for name, leaf in (*trained, *statistics)}


def loaded(setup: Setup, variables: Variables, values: Mapping[str, ArrayLike]) -> Variables:
    """`values` must have every trained parameter, and may have any of the model's state."""
    trained, state = setup.freezing.trained(variables.params), {"model_state": variables.state}

    def key_of(name: str) -> str:
        former = paths.former_name(name)
        return former if name not in values and former in values else name

    needed = set(map(key_of, paths.names_in(trained)))
    problems = [f"{name} is missing" for name in sorted(needed - values.keys())[:3]]
    unknown = values.keys() - needed - paths.names_in(state)
    problems += [f"{name} is not trained" for name in sorted(unknown)[:3]]
    if problems:
        raise ValueError(f"trained_params does not fit the model: {'; '.join(problems)}.")

    def load(name: str, old: jax.Array) -> jax.Array:
        if name not in values:
            return old
        if np.shape(values[name]) != np.shape(old):
            raise ValueError(
                f"trained_params has shape {np.shape(values[name])} for {name}, but the model has "
                f"{np.shape(old)}."
            )
        return mesh.placed_like(np.asarray(values[name], jnp.result_type(old)), old)

    def with_values(tree: Tree) -> Tree:
        return trees.with_leaves(
            tree, [load(key_of(name), x) for name, x in paths.with_names(tree)]
        )

    params = with_trained(with_values(trained), variables.params)
    return Variables(params, with_values(state)["model_state"])
