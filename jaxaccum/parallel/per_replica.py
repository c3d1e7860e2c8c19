"""Gradients that stay on their replica, for `GradientAccumulation(mesh=...)`."""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import jax
from jax.tree_util import Partial

from jaxaccum.base import arguments, randomness, trees
from jaxaccum.base.origins import Frame
from jaxaccum.base.trees import Arrays, PyTree
from jaxaccum.parallel.layouts import Mapped, layout_of

P = ParamSpec("P")
Result = TypeVar("Result")


def per_replica(
    fn: Callable[P, Result],
    mesh: jax.sharding.Mesh,
    mesh_axis: str = "data",
    *,
    batch_argnums: Sequence[int] = (1,),
) -> Callable[P, Result]:
    """Runs `fn(params, batch, ...)` on each replica's rows, and reduces nothing.

    Call the result under `jit`. Every replica gets the other arguments whole, except that each
    random key among them is replaced by a key of that replica's own. Inside `fn`, statistics are
    those of the replica's rows unless it applies `jax.lax.pmean` over `mesh_axis`.

    Args:
        fn: Usually computes the loss, the gradients and the weight.
        mesh: The devices. Its other axes may shard the parameters.
        mesh_axis: The data-parallel axis.
        batch_argnums: The positions of the arguments whose rows are split.

    Returns:
        A function whose every output has a leading axis with one slice per replica.

    Example:
        >>> mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
        >>> grad_fn = jaxaccum.per_replica(jax.grad(lambda w, x: jnp.mean(x @ w)), mesh)
        >>> jax.jit(grad_fn)(jnp.ones(3), jnp.ones((8, 3))).shape
        (1, 3)
    """
    arguments.function("fn", fn)
    if mesh is None:
        raise TypeError("mesh must be a jax.sharding.Mesh, got None.")
    layout = layout_of(mesh, mesh_axis)
    if not isinstance(batch_argnums, Sequence) or min(batch_argnums, default=-1) < 0:
        raise ValueError(f"batch_argnums must list positions such as (1, 2), got {batch_argnums}.")

    def on_one_replica(shared: PyTree, split: list[PyTree]) -> Mapped:
        rows, with_rows = trees.pick(split)

        def call(shared: PyTree, rows: Arrays = rows) -> PyTree:
            (args, kwargs), own_rows = shared, dict(zip(batch_argnums, with_rows(rows)))
            return fn(*(own_rows.get(position, x) for position, x in enumerate(args)), **kwargs)

        keys = randomness.find_keys(shared, call)
        own_keys = keys.folded(layout.index())

        @jax.jit  # So that it is traced only once, to be looked at and to run.
        def on_rows(rows: Arrays, own_keys: Arrays) -> tuple[Arrays, Partial]:
            results, rebuild = trees.pick(call(keys.rebuild(own_keys), rows), trees.is_traced)
            return results, Partial(rebuild)

        def trace(rows: Arrays) -> Frame:
            return Frame(jax.make_jaxpr(on_rows)(rows, own_keys))

        if layout.shape != (1,):
            own = set(range(len(rows) + len(own_keys)))
            randomness.refuse_shared_noise(trace, rows, trace(rows), own=own)
        results, rebuild = on_rows(rows, own_keys)
        return Mapped(None, layout.stacked(rebuild(results)))

    @functools.wraps(fn, updated=())
    def mapped(*args: P.args, **kwargs: P.kwargs) -> Result:
        if len(args) <= max(batch_argnums):
            raise TypeError(
                f"The batch must be positional argument {max(batch_argnums)}, counting from 0, but "
                f"there are {len(args)}. Call fn(params, batch, ...), or set batch_argnums."
            )
        split = [args[position] for position in batch_argnums]
        whole = [None if position in batch_argnums else x for position, x in enumerate(args)]
        layout.check_params(whole[0])
        layout.check_batch(split if len(split) > 1 else split[0])
        return layout.map(on_one_replica, (whole, kwargs), split).split

    return mapped
