"""`microbatched`: a model that runs a few rows at a time, for a loss that needs all of them."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxaccum.base import arguments, trees
from jaxaccum.base.control import varying_as
from jaxaccum.base.totals import share_of
from jaxaccum.base.trees import PyTree
from jaxaccum.gradients.loop import scan_rows
from jaxaccum.gradients.reductions import Joins
from jaxaccum.jaxpr import randomness
from jaxaccum.jaxpr.origins import Frame
from jaxaccum.parallel import batches
from jaxaccum.parallel.layouts import SINGLE

Result = TypeVar("Result")


class Applied(NamedTuple):
    outputs: PyTree
    state: PyTree


def microbatched(fn: Callable[..., Result], *, microbatch_size: int) -> Callable[..., Result]:
    """Runs `fn` on a few rows at a time, forwards and backwards, and joins its outputs.

    Use it where the loss compares rows, as a contrastive loss does. `jax.grad` of any loss over the
    outputs is exact, and holds the activations of one micro-batch: the backward pass computes each
    one again, with the same random keys.

    Args:
        fn: `fn(params, batch, ...)`, whose every output has one entry for each row of `batch`.
            Arguments after the batch reach every micro-batch whole, except that each random key
            among them is replaced by a key of that micro-batch's own.
        microbatch_size: The number of rows at a time. The last micro-batch may be shorter.

    Returns:
        A function with the arguments of `fn`, which gives its outputs for the whole batch.

    Example:
        >>> embed = jaxaccum.microbatched(lambda w, x: x @ w, microbatch_size=4)
        >>> loss_fn = lambda w, x: jnp.var(embed(w, x))
        >>> round(float(jax.grad(loss_fn)(jnp.ones(1), jnp.arange(10.0)[:, None])[0]), 3)
        16.5
    """
    arguments.function("fn", fn)
    size = arguments.positive_int("microbatch_size", microbatch_size)

    @functools.wraps(fn, updated=())
    def in_parts(params: optax.Params, batch: PyTree, /, *args: object, **kwargs: object) -> Result:
        randomness.refuse_keys(params, "pass the rest after the batch")

        def apply(rows: PyTree, _: None, extra: PyTree) -> Applied:
            # NNX changes only Variables that were made in the current trace, as this map does.
            own_params, (args, kwargs) = jax.tree.map(lambda x: x, (params, extra))
            return Applied(fn(own_params, rows, *args, **kwargs), None)

        batches.check_depth(batch)
        return apply_in_parts(
            apply, batches.with_rows_stacked(batch), None, (args, kwargs), size
        ).outputs

    return in_parts


def apply_in_parts(
    apply: Callable[[PyTree, PyTree, PyTree], Applied],
    batch: PyTree,
    state: PyTree,
    extra: PyTree,
    microbatch_size: int,
    *,
    averages_scalars: bool = False,
) -> Applied:
    """Takes `state` through `apply(rows, state, extra)` for each micro-batch.

    Only the forward pass moves the state. The backward pass starts each micro-batch from the state
    that it had then, and drops the new one.
    """
    batches.check_rows(batch)
    whole = batches.count_rows(batch)
    size, batch = min(microbatch_size, whole), jax.tree.map(jnp.asarray, batch)

    def on_first(extra: PyTree) -> Applied:
        return apply(batches.take_rows(batch, 0, size), state, extra)

    keys = randomness.find_keys(extra, on_first)

    def trace(rows: PyTree) -> tuple[Frame, Applied]:
        def call(rows: PyTree, state: PyTree, arrays: list[jax.Array]) -> Applied:
            return apply(rows, state, keys.rebuild(arrays))

        jaxpr, like = jax.make_jaxpr(call, return_shape=True)(rows, state, keys.arrays)
        return Frame(jaxpr), like

    first = batches.take_rows(batch, 0, size)
    frame, like = trace(first)
    if whole > size:
        own = set(range(len(frame.body.invars)))
        randomness.refuse_shared_noise(lambda rows: trace(rows)[0], first, frame, own=own)
    kinds = jax.tree.map(
        lambda x: "concat" if x.ndim or not averages_scalars else "mean", like.outputs
    )
    joins = Joins.plan(kinds, like.outputs, name="outputs")
    start = Applied(joins.start(), state)
    varying = varying_as((batch, state, extra))

    def step(so_far: Applied, index: jax.Array, rows: PyTree) -> tuple[Applied, PyTree]:
        outputs, state = apply(rows, so_far.state, keys.tree_for(index))
        state = trees.map_inexact(jax.lax.stop_gradient, state)
        count = batches.count_rows(rows)
        means = joins.add(so_far.outputs, outputs, share_of(count, whole), count)
        return varying(Applied(means, state)), joins.pieces(outputs)

    last, pieces = scan_rows(batch, size, step, varying(start), recomputes=True)
    return Applied(joins.finish(last.outputs, pieces, SINGLE), last.state)
