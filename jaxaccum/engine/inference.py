"""The parameters to evaluate, which may be an `EMA`'s or a schedule-free optimizer's average."""

from collections.abc import Sequence
from typing import Any

import jax
import optax

from jaxaccum.base import trees
from jaxaccum.base.trees import PyTree
from jaxaccum.engine.hooks import Hook, evaluated_averages
from jaxaccum.engine.models.function import Variables
from jaxaccum.engine.state import EngineState


def with_chosen_params(state: EngineState) -> EngineState:
    """A hook's state in the place of the parameters means what `get_model(params=...)` does."""
    if any(state.params is hook_state for hook_state in state.hook_states):
        return state._replace(opt_state=state.opt_state._replace(inner_state=None))
    return state


def for_inference(state: EngineState) -> EngineState:
    """`state` without the large arrays that `inference_variables` does not read."""
    averages = trees.nodes_of_type(state.opt_state.inner_state, optax.contrib.ScheduleFreeState)
    inner_state = [found._replace(base_optimizer_state=None) for found in averages]
    return state._replace(opt_state=state.opt_state._replace(buffer=None, inner_state=inner_state))


def inference_variables(hooks: Sequence[Hook[Any]], state: EngineState) -> Variables:
    params, model_state = state.params, state.model_state
    for index in evaluated_averages(hooks):
        if state.hook_states[index] is None:  # A best checkpoint may be older than the hook.
            break
        for average in state.hook_states[len(hooks) :]:
            model_state = trees.cast_like(average["model_state"], model_state)
        return Variables(trees.cast_like(state.hook_states[index], params), model_state)
    for found in trees.nodes_of_type(state.opt_state.inner_state, optax.contrib.ScheduleFreeState):
        params = _averaged(found, params)
    return Variables(params, model_state)


def _averaged(state: optax.contrib.ScheduleFreeState, params: optax.Params) -> PyTree:
    def is_left_out(z: object) -> bool:  # Frozen, or trained by another optimizer of a partition.
        return z is None or isinstance(z, optax.MaskedNode)

    def average(z: PyTree, param: PyTree) -> PyTree:
        if is_left_out(z):
            return param
        point = optax.contrib.schedule_free_eval_params(state._replace(z=z), param)
        return point.astype(param.dtype)

    return jax.tree.map(average, state.z, params, is_leaf=is_left_out)
