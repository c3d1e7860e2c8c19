"""Finds out whether what is chained around an accumulation spoils the large batch's update."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxaccum.base import trees
from jaxaccum.core.state import AccumulationState, find_state, is_state
from jaxaccum.core.transform import Update

_FAULTS = {
    "bends": "changes each micro-batch's gradient in a way that is not linear, as clipping does",
    "moves": "changes the parameters while a window is open, as weight decay does",
    "counts": "counts micro-batches for updates, as a schedule does",
}


def check_chain(tx: optax.GradientTransformation, params: optax.Params) -> None:
    """A factor, a mask or a check for NaN does no harm there, so this tries the chain out."""
    if isinstance(tx.update, Update):
        return
    leaves, structure = jax.tree.flatten(params)
    if fault := _fault_of(tx.init, tx.update, structure, tuple(map(jnp.ndim, leaves))):
        raise ValueError(
            f"A transformation outside GradientAccumulation {_FAULTS[fault]}, so the update is not "
            "the large batch's. Put it inside: GradientAccumulation(optax.chain(...), steps). For "
            "clipping, pass clip_norm= there."
        )


@functools.lru_cache(maxsize=16)
def _fault_of(
    init: optax.TransformInitFn,
    update: optax.TransformUpdateFn,
    structure: jax.tree_util.PyTreeDef,
    ranks: tuple[int, ...],
) -> str | None:
    def full(value: jax.Array | float, leading: tuple[int, ...] = ()) -> optax.Params:
        """A small stand-in for the parameters."""
        return jax.tree.unflatten(structure, [jnp.full(leading + (2,) * n, value) for n in ranks])

    def one_call(grad: jax.Array, closes: jax.Array, later: jax.Array) -> jax.Array:
        def prepared(node: Any) -> object:
            if isinstance(node, AccumulationState):
                return node._replace(micro_step=jnp.int32(1), window_steps=jnp.where(closes, 2, 3))
            return node + later if getattr(node, "dtype", None) == jnp.int32 else node

        state = jax.tree.map(prepared, init(full(1.0)), is_leaf=is_state)
        replicas = find_state(state).sums.weight_sum.shape
        updates, state = update(full(grad, replicas), state, full(1.0))
        sums = find_state(state).buffer
        return jnp.stack(
            [sum(map(jnp.sum, trees.pick(x, trees.is_inexact)[0])) for x in (sums, updates)]
        )

    try:
        if find_state(jax.eval_shape(lambda: init(full(1.0)))).buffer is None:
            return None
        # Compiled ahead of time, it gives numbers even while a step is being traced.
        run = jax.jit(one_call).lower(np.float32(0), np.False_, np.int32(0)).compile()
    except (TypeError, ValueError):  # It needs the real shapes, a named axis, or a keyword.
        return None
    (none, _), (small, moved), (large, _) = (
        np.asarray(run(np.float32(grad), np.False_, np.int32(0))) for grad in (0, 1, 2**20)
    )
    first, late = (np.asarray(run(np.float32(1), np.True_, np.int32(n)))[1] for n in (0, 10**5))
    faults = {
        "bends": not np.isclose((large - none) / 2**20, small - none, rtol=0.05, atol=0),
        "moves": moved != 0,
        "counts": first != late,
    }
    return next((name for name, is_found in faults.items() if is_found), None)
