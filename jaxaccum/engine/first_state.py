"""The Engine's first state, which shares the frozen parameters and has copies of the rest."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from jaxaccum.base import arguments, trees
from jaxaccum.base.trees import PyTree, Tree
from jaxaccum.data.batch import Batch
from jaxaccum.engine import sharing
from jaxaccum.engine.frozen import untrained_part, with_named, with_trained
from jaxaccum.engine.hooks import Hook
from jaxaccum.engine.models.function import Call, Variables
from jaxaccum.engine.optimizer import refuse_accumulation_in
from jaxaccum.engine.scoring import as_tuple
from jaxaccum.engine.setup import Setup
from jaxaccum.engine.state import EngineState
from jaxaccum.parallel import mesh


def first_state(
    setup: Setup,
    given: Variables,
    example: Batch | None,
    key: jax.Array,
    trained_params: Mapping[str, ArrayLike] | None,
) -> EngineState:
    init_key, key = jax.random.split(key)
    variables = _completed(setup, given, example, init_key)
    if trained_params is not None:
        loaded = with_named(setup.freezing.trained(variables.params), trained_params)
        variables = variables._replace(params=with_trained(loaded, variables.params))
    params, model_state = own_copy(setup, variables)
    params = mesh.replicate_loose(params, setup.tx.mesh)
    trained = setup.freezing.trained(params)
    if not jax.tree.leaves(trained):
        raise ValueError("There is nothing to train: no floating-point parameter is unfrozen.")
    opt_state = setup.tx.init(trained)
    refuse_accumulation_in(opt_state.inner_state)

    def first_state_of(hook: Hook[Any]) -> PyTree:
        if sharing.shares_with(hook):
            return with_trained(_copied(hook.init(sharing.unshared(setup, params))), params)
        return _copied(hook.init(params))

    hook_states = tuple(map(first_state_of, setup.hooks))
    state = EngineState(params, model_state, opt_state, key, hook_states)
    state = mesh.replicate_loose(state, mesh.mesh_of(params))
    return sharing.joined(setup, *sharing.parted(setup, state))


def own_copy(setup: Setup, variables: Variables) -> Variables:
    """Copies what a step would donate, so that the originals stay as they are."""
    trained = sharing.unshared(setup, variables.params)
    base = jax.tree.map(_strongly_typed, untrained_part(variables.params, trained))
    return Variables(with_trained(_copied(trained), base), _copied(variables.state))


def _completed(setup: Setup, given: Variables, example: Batch | None, key: jax.Array) -> Variables:
    """The user's variables, with those that the model has or makes itself."""
    call = None
    if example is not None:
        inputs = as_tuple(setup.scoring.inputs(example))
        call = Call.of(inputs, as_keywords=setup.scoring.keyword_inputs)
    variables = setup.model.init(given, call, key)
    if arguments.has_fp8_statistics(variables):
        raise ValueError(arguments.FP8_PROBLEM)
    setup.freezing.warn_if_it_matches_nothing(*variables)
    return variables


def _copied(tree: Tree) -> Tree:
    """New arrays, strongly typed so that the first step compiles like the later ones."""
    return jax.tree.map(jnp.copy, trees.cast_like(tree, tree))


def _strongly_typed(x: object) -> object:
    return x if isinstance(x, jax.Array) and not x.weak_type else trees.cast_like(x, x)
