"""The transform's first state, and the optimizers that cannot have one."""

import jax
import jax.numpy as jnp
import optax

from jaxaccum.base import paths, trees
from jaxaccum.base.trees import PyTree, Tree
from jaxaccum.core import split_state
from jaxaccum.core.buffer import new_buffer, scalar_dtype
from jaxaccum.core.loss_scale import DynamicLossScale
from jaxaccum.core.settings import Settings
from jaxaccum.core.state import AccumulationState, WindowSums
from jaxaccum.parallel import mesh

_UNSUPPORTED = {
    optax.LookaheadState: (
        "optax.lookahead is unsupported: its parameters have another structure than its gradients. "
        "Give it the gradient from jaxaccum.value_and_grad, without the wrapper."
    ),
    optax.contrib.DifferentiallyPrivateAggregateState: (
        "optax.contrib.dpsgd and differentially_private_aggregate are unsupported: they need a "
        "gradient for each example, and a window keeps only the sum. Clip each example's gradient "
        "in the micro-batch, and add the noise inside the wrapper."
    ),
}


def refuse_unsupported(optimizer_state: PyTree) -> None:
    for kind, message in _UNSUPPORTED.items():
        if trees.nodes_of_type(optimizer_state, kind):
            raise ValueError(message)


def first_state(settings: Settings, params: optax.Params) -> AccumulationState:
    dtype = jnp.result_type(scalar_dtype(params), settings.buffer_dtype or jnp.float32)

    # Each field gets an array of its own, because one array cannot be donated twice.
    def count() -> jax.Array:
        return jnp.zeros((), jnp.int32)

    def real(value: float) -> jax.Array:
        return jnp.full((), value, dtype)

    settings.layout.check_params(params)
    buffer = new_buffer(params, settings.buffer_dtype) if settings.keeps_buffer else None
    sums = WindowSums(real(0), real(0), real(0), count())
    buffer, sums = settings.layout.zeros_for_each((buffer, sums))

    rule = settings.loss_scale
    scale = rule.init_scale if isinstance(rule, DynamicLossScale) else rule
    states = _optimizer_states(settings, params)
    refuse_unsupported(states)
    inner_state, handler_states = _owned(states, params)
    state = AccumulationState(
        micro_step=count(),
        buffer=buffer,
        inner_state=inner_state,
        handler_states=handler_states,
        window_steps=settings.window_length(0),
        sums=sums,
        loss_scale=None if scale is None else jnp.asarray(float(scale), jnp.float32),
        good_windows=count(),
        updated=jnp.zeros((), bool),
        skipped=jnp.zeros((), bool),
        updates=count(),
        skipped_windows=count(),
        consecutive_skips=count(),
        skipped_microbatches=count(),
        last_value=real(jnp.nan),
        last_weight=real(0),
        last_grad_norm=real(0),
    )
    return mesh.replicate_loose(state, settings.mesh or mesh.mesh_of(params))


def _optimizer_states(settings: Settings, params: optax.Params) -> split_state.Optimizer:
    def init(params: optax.Params) -> split_state.Optimizer:
        return settings.optimizer.init(params), tuple(h.init(params) for h in settings.handlers)

    if settings.shard_optimizer and settings.mesh is not None:
        return split_state.made_split(init, params, settings.mesh, settings.mesh_axis)
    states = init(params)
    # Under jit, the zeros that an optimizer starts from have lost their parameters' shardings.
    leaves = (
        mesh.sharded_like(x, param) if trees.is_traced(param) and trees.is_inexact(x) else x
        for x, (_, param) in zip(jax.tree.leaves(states), paths.owners(states, params))
    )
    return trees.with_leaves(states, leaves)


def _owned(states: Tree, params: optax.Params) -> Tree:
    """An optimizer's first state, strongly typed and safe to donate beside `params`."""
    seen = set(map(id, jax.tree.leaves(params)))

    def own(leaf: object) -> object:
        if not trees.is_numeric(leaf):
            return leaf
        repeated = id(leaf) in seen  # Schedule-free and Prodigy keep the parameters themselves.
        seen.add(id(leaf))
        return jnp.asarray(leaf, jnp.result_type(leaf), copy=repeated or None)

    return jax.tree.map(own, states)
