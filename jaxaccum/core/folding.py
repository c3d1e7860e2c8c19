"""Moving a state to another number of replicas."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccum.base import trees
from jaxaccum.base.trees import PyTree, Tree
from jaxaccum.core.state import AccumulationState, find_state, is_state, unboxed
from jaxaccum.parallel import mesh


def fold_replicas(state: Tree, like: PyTree) -> Tree:
    """Moves a state to another number of replicas, mid-window too.

    The replicas' sums and weights are added into the first new replica, so nothing is lost.
    `restore_checkpoint` does this by itself. The arrays of `state` must all be on this host.

    Args:
        state: A state that holds exactly one `AccumulationState`, made with or without `mesh=`.
        like: A fresh state of the same structure for the new devices, such as `tx.init(params)`.

    Returns:
        `state`, with the shapes and shardings of `like`.

    Example:
        >>> mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
        >>> params = jnp.zeros(3)
        >>> old = jaxaccum.GradientAccumulation(optax.sgd(1.0), 4, mesh=mesh).init(params)
        >>> new = jaxaccum.GradientAccumulation(optax.sgd(1.0), 4).init(params)
        >>> old.buffer.shape, jaxaccum.fold_replicas(old, new).buffer.shape
        ((1, 3), (3,))
    """
    find_state(state)
    folded = folded_like(jax.device_get(state), like)
    return jax.tree.map(
        lambda x, target: mesh.placed_like(x, target) if trees.is_array(x) else x, folded, like
    )


def folded_like(state: Tree, like: PyTree) -> Tree:
    """Folds any replica sums in a state on the host. Raises unless it then has `like`'s shapes."""

    def fold(node: PyTree, target: PyTree) -> PyTree:
        return _folded(node, target) if is_state(node) else node

    def check(path: trees.Path, x: PyTree, target: PyTree) -> None:
        if trees.is_array(x) and x.shape != jnp.shape(target):
            raise ValueError(
                f"state{jax.tree_util.keystr(path)} was saved with shape {x.shape}, but "
                f"{jnp.shape(target)} is needed."
            )

    folded = jax.tree.map(fold, state, like, is_leaf=is_state)
    jax.tree.map_with_path(check, folded, like)
    return folded


def _folded(state: AccumulationState, like: AccumulationState) -> AccumulationState:
    old_replicas, new_replicas = (unboxed(s.sums.weight_sum).shape for s in (state, like))
    if old_replicas == new_replicas:
        return state

    def fold(x: np.ndarray) -> np.ndarray:
        total = x.astype(trees.widened(x)).sum(0) if old_replicas else x
        folded = np.zeros(new_replicas + total.shape, x.dtype)
        folded[0 if new_replicas else ...] = total
        return folded

    buffer, sums = jax.tree.map(fold, (state.buffer, state.sums))
    return state._replace(buffer=buffer, sums=sums)
