"""Lets a function that changes NNX objects in place be traced as a pure one."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class _Argument:
    """Stands in a result for an NNX object that the function was given, and returns."""

    index: int


def call_through(
    run: Callable[[Callable[[], Any]], Any],
    fn: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Returns `run(lambda: fn(*args, **kwargs))`, where `run` traces what it is given.

    NNX forbids changing an object inside a trace that did not create it. So `fn` works on copies,
    and the variables that it changed (batch statistics, random streams) are written back.
    """
    nnx: Any = sys.modules.get("flax.nnx")  # If it was never imported, there are no such objects.
    if nnx is None:
        return run(lambda: fn(*args, **kwargs))

    def is_object(x: object) -> bool:
        return isinstance(x, nnx.Pytree | nnx.Variable)

    def contents(variable: object) -> list[int]:
        return list(map(id, jax.tree.leaves(variable)))

    while isinstance(fn, functools.partial):
        args, kwargs, fn = (*fn.args, *args), {**fn.keywords, **kwargs}, fn.func
    if inspect.ismethod(fn) and is_object(fn.__self__):
        args, fn = (fn.__self__, *args), fn.__func__
    leaves, treedef = jax.tree.flatten((fn, args, kwargs), is_leaf=is_object)
    objects = {index: leaf for index, leaf in enumerate(leaves) if is_object(leaf)}
    if not objects:
        return run(lambda: fn(*args, **kwargs))
    graphdef, state = nnx.split(objects)
    before = {path: contents(variable) for path, variable in nnx.to_flat_state(state)}

    def on_copies() -> tuple[Any, Any]:
        copies = nnx.merge(graphdef, jax.tree.map(lambda x: x, state))
        fn, args, kwargs = jax.tree.unflatten(treedef, [copies.get(*x) for x in enumerate(leaves)])
        result = fn(*args, **kwargs)
        after = nnx.to_flat_state(nnx.state(copies))
        changed = {path: new for path, new in after if contents(new) != before.get(path)}
        originals = {id(copy): _Argument(index) for index, copy in copies.items()}
        result = jax.tree.map(lambda x: originals.get(id(x), x), result, is_leaf=is_object)
        return result, nnx.from_flat_state(changed)

    result, changed = run(on_copies)
    nnx.update(objects, changed)

    def restored(leaf: object) -> object:
        return objects[leaf.index] if isinstance(leaf, _Argument) else leaf

    return jax.tree.map(restored, result, is_leaf=is_object)
