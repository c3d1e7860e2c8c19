"""Which parameters, and which layers, `frozen=` leaves out of training."""

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccum.base import arguments, trees
from jaxaccum.base.trees import PyTree
from jaxaccum.parallel import mesh

# A function of a path, an NNX filter, booleans shaped like (a prefix of) the parameters, or None.
Frozen = Callable[[str], bool] | PyTree


def trained_part(params: PyTree, frozen: Frozen) -> PyTree:
    """`params` with `None` for each leaf that is frozen or is not floating-point."""
    return jax.tree.map(
        lambda x, is_frozen: x if trees.is_inexact(x) and not is_frozen else None,
        params,
        _flags(params, frozen),
    )


def untrained_part(params: PyTree, trained: PyTree) -> PyTree:
    """`params` with `None` for each leaf that `trained` has."""
    return trees.map_with_none(lambda new, old: old if new is None else None, trained, params)


def warn_if_none_is_frozen(params: PyTree, model_state: PyTree, frozen: Frozen) -> None:
    if frozen is None or frozen is False or any(jax.tree.leaves(_flags(params, frozen))):
        return
    with contextlib.suppress(LookupError):  # It may be meant for a layer that has only statistics.
        if _is_function(frozen) and any(jax.tree.leaves(_flags(model_state, frozen))):
            return
    paths = [trees.path_name(path) for path, _ in jax.tree.leaves_with_path(params)]
    warnings.warn(
        f"frozen matches no parameter, so all are trained. Their paths begin with {paths[:3]}.",
        stacklevel=3,
    )


def with_trained(trained: PyTree, params: PyTree) -> PyTree:
    return trees.map_with_none(lambda new, old: old if new is None else new, trained, params)


def with_named(trained: PyTree, values: Mapping[str, PyTree]) -> PyTree:
    """`trained`, with the value that `values` has for the path of each leaf."""
    paths = {trees.path_name(path) for path, _ in jax.tree.leaves_with_path(trained)}
    problems = [f"{path} is missing" for path in sorted(paths - values.keys())[:3]]
    problems += [f"{path} is not trained" for path in sorted(values.keys() - paths)[:3]]
    if problems:
        raise ValueError(f"trained_params does not fit the model: {'; '.join(problems)}.")

    def load(path: trees.Path, old: PyTree) -> jax.Array:
        name = trees.path_name(path)
        if np.shape(values[name]) != np.shape(old):
            raise ValueError(
                f"trained_params has shape {np.shape(values[name])} for {name}, but the model has "
                f"{np.shape(old)}."
            )
        return mesh.placed_like(np.asarray(values[name], jnp.result_type(old)), old)

    return jax.tree.map_with_path(load, trained)


def covers_layer(params: PyTree, frozen: Frozen, layer: str, *, has_statistics: bool) -> bool:
    """Whether all parameters of the layer at that path are frozen.

    A layer without any, such as dropout, goes with the nearest module around it that has some.
    """
    pairs = zip(jax.tree.leaves_with_path(params), jax.tree.leaves(_flags(params, frozen)))
    flags = {f"{trees.path_name(path)}/": flag for (path, x), flag in pairs if trees.is_inexact(x)}

    def flags_under(module: str) -> list[bool]:
        return [flag for path, flag in flags.items() if not module or path.startswith(f"{module}/")]

    if has_statistics and not flags_under(layer) and _is_function(frozen):
        with contextlib.suppress(LookupError):  # The function may know only the parameters' paths.
            if frozen(f"{layer}/mean"):
                return True
    while layer and not flags_under(layer):
        layer = layer.rpartition("/")[0]
    return all(flags_under(layer))


def _is_function(frozen: Frozen) -> bool:
    # An Equinox mask is callable, but it is no leaf.
    return callable(frozen) and jax.tree_util.all_leaves([frozen]) and not _is_filter(frozen)


def _is_filter(frozen: Frozen) -> bool:
    """Whether it has the form of an NNX filter, whose functions take a path and a variable."""
    if isinstance(frozen, tuple | list):
        return bool(frozen) and all(map(_is_filter, frozen))
    if isinstance(frozen, type | str) or frozen is ...:
        return True
    if not callable(frozen) or not jax.tree_util.all_leaves([frozen]):
        return False
    try:
        inspect.signature(frozen).bind("path")
    except TypeError:
        return True
    except ValueError:  # A built-in function has no signature.
        pass
    return False


def _filtered(params: PyTree, frozen: Frozen) -> PyTree:
    nnx = sys.modules["flax.nnx"]
    matches = nnx.filterlib.to_predicate(frozen)
    flags = {path: bool(matches(path, x)) for path, x in nnx.to_flat_state(params)}
    return nnx.from_flat_state(flags)


def _flags(params: PyTree, frozen: Frozen) -> PyTree:
    """A boolean for each leaf of `params`."""
    given = False if frozen is None else frozen
    if _is_filter(frozen) and arguments.is_from(params, "flax.nnx", "State"):
        given = _filtered(params, frozen)
    elif _is_function(frozen):
        given = jax.tree.map_with_path(lambda path, _: frozen(trees.path_name(path)), params)
    try:
        flags = jax.tree.broadcast(given, params)
    except ValueError as error:
        raise ValueError(
            f"frozen must be a function of a path, or booleans shaped like params. {error}"
        ) from None
    if not all(isinstance(flag, bool) for flag in jax.tree.leaves(flags)):
        raise TypeError(
            "frozen must give True or False for each path, as lambda p: 'embed' in p does. "
            "An NNX filter needs NNX parameters."
        )
    return flags
