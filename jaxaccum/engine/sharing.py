"""Frozen parameters exist once. States share them with the caller, and no step donates them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxaccum.base import trees
from jaxaccum.base.trees import PyTree
from jaxaccum.engine.frozen import Frozen, trained_part, untrained_part, with_trained
from jaxaccum.engine.hooks import EMA, Hook
from jaxaccum.engine.state import EngineState


class Parted(NamedTuple):
    own: EngineState  # With None for each shared array, in the parameters and in an EMA.
    base: PyTree  # The parameters, with None for each trained one. None if nothing is frozen.


@dataclasses.dataclass(frozen=True)
class Sharing:
    frozen: Frozen
    hooks: tuple[Hook, ...]
    # Asking `frozen` about every path would slow each micro-step down.
    masks: dict[object, PyTree] = dataclasses.field(default_factory=dict)

    def trained(self, params: PyTree) -> PyTree:
        """`params` without the shared arrays."""
        if self.frozen is None:
            return params
        structure = jax.tree.structure(params)
        if structure not in self.masks:
            self.masks[structure] = jax.tree.map(lambda _: True, trained_part(params, self.frozen))
        return _masked(self.masks[structure], params)

    def parted(self, state: EngineState) -> Parted:
        if self.frozen is None:
            return Parted(state, None)
        trained = self.trained(state.params)
        own = self._mapped(lambda tree: _masked(trained, tree), state)
        return Parted(own, untrained_part(state.params, trained))

    def joined(self, own: EngineState, base: PyTree) -> EngineState:
        return own if base is None else self._mapped(lambda tree: with_trained(tree, base), own)

    def shares_with(self, hook: Hook) -> bool:
        """The average of a frozen parameter is that parameter. A subclass may hold anything."""
        return type(hook) is EMA

    def _mapped(self, fn: Callable[[PyTree], PyTree], state: EngineState) -> EngineState:
        pairs = zip(self.hooks, state.hook_states)
        hook_states = tuple(fn(x) if self.shares_with(hook) else x for hook, x in pairs)
        return state._replace(params=fn(state.params), hook_states=hook_states)


def _masked(mask: PyTree, tree: PyTree) -> PyTree:
    return trees.map_with_none(lambda kept, x: None if kept is None else x, mask, tree)


class Donating:
    """`jax.jit` for a function of a state, which donates all of that but the shared arrays.

    The function returns the next state, or a named tuple that has it as `state`.
    """

    def __init__(self, fn: Callable[..., Any], sharing: Sharing, **options: Any) -> None:
        def on_parts(own: EngineState, base: PyTree, *args: PyTree, **kwargs: PyTree) -> Any:
            if base is None:
                return fn(own, *args, **kwargs)
            result = fn(own._replace(params=with_trained(own.params, base)), *args, **kwargs)
            # Returning the shared arrays would copy them.
            return _with_state(result, lambda x: x._replace(params=_masked(own.params, x.params)))

        on_parts.__name__ = fn.__name__
        self.sharing, self.jitted = sharing, jax.jit(on_parts, donate_argnums=0, **options)

    def __call__(self, state: EngineState, *args: PyTree, **kwargs: PyTree) -> Any:
        own, base = self.sharing.parted(state)
        result = self.jitted(own, base, *args, **kwargs)
        return (
            result if base is None else _with_state(result, lambda x: self.sharing.joined(x, base))
        )

    def lower(self, state: EngineState, *args: PyTree, **kwargs: PyTree) -> jax.stages.Lowered:
        return self.jitted.lower(*self.sharing.parted(state), *args, **kwargs)


def _with_state(result: Any, change: Callable[[EngineState], EngineState]) -> Any:
    if isinstance(result, EngineState):
        return change(result)
    return result._replace(state=change(result.state))
