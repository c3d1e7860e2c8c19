"""`shard_optimizer=True`: the optimizer's state, split over the replicas.

The window then closes outside `shard_map`. Each replica gets a part of the sum, XLA divides the
optimizer's work as the state is divided, and the updates are gathered. An optimizer that needs
whole leaves stays right, as any program does under any sharding.
"""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import optax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxaccum.base import paths, trees
from jaxaccum.base.trees import Arrays, Tree
from jaxaccum.core.settings import Settings
from jaxaccum.core.state import AccumulationState
from jaxaccum.parallel import mesh

Result = TypeVar("Result")
Optimizer = tuple[optax.OptState, tuple[optax.OptState, ...]]  # Its state, and the handlers'.


def optimizer_of(state: AccumulationState) -> Optimizer:
    return state.inner_state, state.handler_states


def with_optimizer(state: AccumulationState, optimizer: Optimizer) -> AccumulationState:
    return state._replace(inner_state=optimizer[0], handler_states=optimizer[1])


def made_split(
    init: Callable[[optax.Params], Tree], params: optax.Params, devices: Mesh, axis: str
) -> Tree:
    """`init(params)`, with each leaf split from the start."""
    arrays, with_arrays = trees.pick(params)

    def first(arrays: Arrays) -> Tree:
        return init(with_arrays(arrays))

    shapes = jax.eval_shape(first, arrays)
    pairs = zip(jax.tree.leaves(shapes), paths.owners(shapes, params))
    specs = (split_spec(x, spec_following(x, param), devices, axis) for x, (_, param) in pairs)
    shardings = trees.with_leaves(shapes, (NamedSharding(devices, spec) for spec in specs))
    return jax.jit(first, out_shardings=shardings)(arrays)


def spec_following(leaf: jax.Array, param: jax.Array | None) -> PartitionSpec:
    """The parameter's sharding along the leaf's last dimensions, with an entry for each."""
    own = [*mesh.spec_of(param), *[None] * leaf.ndim][: getattr(param, "ndim", 0)]
    return PartitionSpec(*[None] * (leaf.ndim - len(own)), *own)


def split_spec(leaf: jax.Array, spec: PartitionSpec, devices: Mesh, axis: str) -> PartitionSpec:
    """`spec`, with `axis` along the first free dimension that it divides, if there is one."""
    free = [i for i, size in enumerate(leaf.shape) if not (spec[i] or size % devices.shape[axis])]
    if not free or not trees.is_inexact(leaf) or not leaf.size:
        return spec
    return PartitionSpec(*spec[: free[0]], axis, *spec[free[0] + 1 :])


def closed(
    close: Callable[..., tuple[Result, AccumulationState]],
    settings: Settings,
    state: AccumulationState,
    *args: object,
    **kwargs: object,
) -> tuple[Result, AccumulationState]:
    """`close(settings, state, ...)`, whose first result has a leaf for each of the buffer's."""
    assert settings.mesh is not None
    names = settings.mesh.axis_names
    auto = Mesh(settings.mesh.devices, names, (AxisType.Auto,) * len(names))
    arrays, rebuild = trees.pick((state, args, kwargs))

    def run(arrays: Arrays) -> Any:
        old, args, kwargs = rebuild(arrays)
        result, new = close(dataclasses.replace(settings, mesh=auto), old, *args, **kwargs)
        return jax.tree.leaves((result, _sharded_like(new, old)))

    after = state if settings.keeps_buffer else state._replace(buffer=None)
    specs = [PartitionSpec(*jax.typeof(x).sharding.spec[1:]) for x in jax.tree.leaves(state.buffer)]
    specs += [jax.typeof(x).sharding.spec for x in jax.tree.leaves(after)]
    leaves = mesh.call_with_auto_axes(jax.jit(run), arrays, out_specs=specs)
    return trees.with_leaves((state.buffer, after), leaves)


def kept_as_given(
    settings: Settings, new: AccumulationState, old: AccumulationState
) -> AccumulationState:
    """Without the option, closing gathers a state that the user has split. This splits it again."""
    specs = map(mesh.spec_of, jax.tree.leaves(optimizer_of(old)))
    if any(settings.mesh_axis in jax.tree.leaves(spec) for spec in specs):
        warnings.warn(
            f"The optimizer's state is split over {settings.mesh_axis!r}, but every step gathers "
            "it. Pass shard_optimizer=True to GradientAccumulation.",
            stacklevel=2,
        )
    return _sharded_like(new, old)


def _sharded_like(new: AccumulationState, old: AccumulationState) -> AccumulationState:
    def like(x: jax.Array, before: jax.Array) -> jax.Array:
        return mesh.sharded_like(x, before) if trees.is_traced(before) and before.ndim else x

    return with_optimizer(new, trees.map_inexact(like, optimizer_of(new), optimizer_of(old)))
