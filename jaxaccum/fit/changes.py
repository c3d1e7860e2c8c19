"""Going on from a checkpoint with other hooks, or with other constants for the optimizer."""

import collections
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccum.base import paths
from jaxaccum.checkpoints.format import Json, Leaf
from jaxaccum.core.state import AccumulationState
from jaxaccum.engine.figures import hyperparameters
from jaxaccum.engine.hooks import EMA, Hook, watched_by
from jaxaccum.engine.setup import Setup
from jaxaccum.engine.state import EngineState
from jaxaccum.parallel import mesh

logger = logging.getLogger("jaxaccum")
Constants = dict[str, float]


def hooks_as_json(hooks: Sequence[Hook[Any]]) -> Json:
    """What tells each hook from the others."""
    return [
        {
            "type": type(hook).__name__,
            "watched": watched_by(hook),
            "decay": float(hook.decay) if isinstance(hook, EMA) else None,
        }
        for hook in hooks
    ]


def with_hooks_matched(
    saved: list[Leaf], run: Json, hooks: Sequence[Hook[Any]], like: EngineState
) -> tuple[list[Leaf], set[int]]:
    """The leaves with each hook's state under its present position, and the hooks that have none.

    A state goes to a hook that keeps the same leaves, and is of the same type if that is known. A
    best value and a patience mean nothing for another metric.
    """
    others, of_hooks = [], collections.defaultdict(list)
    for leaf in saved:
        field, _, rest = leaf.path.partition("/")
        if field == "hook_states":
            position, _, name = rest.partition("/")
            of_hooks[int(position)].append(leaf._replace(path=name))
        else:
            others.append(leaf)
    known = (run or {}).get("hooks") or [{"watched": x} for x in (run or {}).get("watched", [])]
    # The average of the statistics follows the hooks' states, and is known by its leaves alone.
    present: list[Json] = [*hooks_as_json(hooks), {}]
    fresh = set(range(len(like.hook_states)))

    def fits(old: int, new: int, traits: tuple[str, ...]) -> bool:
        before = known[old] if old < len(known) else {}
        names = [x.path for x in of_hooks[old]], paths.names_in(like.hook_states[new])
        stored, wanted = (set(map(paths.former_name, x)) for x in names)
        is_alike = all(before[x] == present[new].get(x) for x in traits if x in before)
        return is_alike and stored == wanted

    for traits in ("type", "watched", "decay"), ("type", "watched"):
        for new in sorted(fresh):
            if (old := next((i for i in of_hooks if fits(i, new, traits)), None)) is not None:
                fresh.remove(new)
                renamed = (f"hook_states/{new}/{x.path}".rstrip("/") for x in of_hooks[old])
                others += [x._replace(path=path) for x, path in zip(of_hooks.pop(old), renamed)]
    fresh = {index for index in fresh - {len(hooks)} if jax.tree.leaves(like.hook_states[index])}
    for index in sorted(fresh):
        logger.warning("The checkpoint has no state for %s, which starts afresh.", hooks[index])
    return others, fresh


class Asked(NamedTuple):
    """The constants under `optax.inject_hyperparams` that a call of `fit` began with.

    The run may have changed them since. So only one that differs from the last call's is new.
    """

    of_optimizer: Constants
    of_state: Constants


def asked_for(
    setup: Setup, given: EngineState, *, is_own_start: bool, before: Asked | None
) -> Asked:
    """`given` is no start of the caller's if it is used up, or is the run's own latest state."""
    if not _constants(given.opt_state):
        return Asked({}, {})
    trained, tx = setup.freezing.trained(given.params), setup.tx

    @jax.jit  # Only the constants come out, so the optimizer's arrays are never made.
    def first_constants() -> dict[str, jax.Array]:
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), trained)
        states = tx.optimizer.init(zeros), tuple(x.init(zeros) for x in tx.handlers)
        return hyperparameters(states, constant=True)

    try:
        of_optimizer = _numbers(first_constants())
    except jax.errors.JAXTypeError:  # Its init reads the parameters' values.
        of_optimizer = {}
    if is_own_start:
        return Asked(of_optimizer, _numbers(_constants(given.opt_state)))
    if before is None:
        return Asked(of_optimizer, of_optimizer)
    return Asked(of_optimizer, before.of_state | _changed(of_optimizer, before.of_optimizer))


def with_new_constants(state: EngineState, asked: Asked, before: Asked | None) -> EngineState:
    """Without a record of what was asked for before, it is taken to be what the state has."""
    leaves = _constants(state.opt_state)
    present = _numbers(leaves)
    before = before or Asked(asked.of_optimizer, present)
    new = _changed(asked.of_optimizer, before.of_optimizer) | _changed(
        asked.of_state, before.of_state
    )
    replacements = {}
    for name, value in _changed(new, present).items():
        logger.warning("The run goes on with %s=%g, and not %g.", name, value, present[name])
        old = leaves[name]
        replacements[id(old)] = mesh.placed_like(np.asarray(value, old.dtype), old)
    window = jax.tree.map(lambda x: replacements.get(id(x), x), state.opt_state)
    return state._replace(opt_state=window)


def _constants(window: AccumulationState) -> dict[str, jax.Array]:
    return hyperparameters((window.inner_state, window.handler_states), constant=True)


def _numbers(constants: dict[str, jax.Array]) -> Constants:
    return {name: float(x) for name, x in constants.items()}


def _changed(new: Constants, old: Constants) -> Constants:
    return {name: x for name, x in new.items() if x != old.get(name, x)}
