"""A batch's contribution, from its micro-batches and its replicas."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

from jaxaccum.base import control, trees
from jaxaccum.base.control import varying_as
from jaxaccum.base.totals import Mean, share_of, weighted
from jaxaccum.base.trees import Arrays, PyTree, Tree
from jaxaccum.gradients import contribution, reductions
from jaxaccum.gradients.contribution import (
    Contribution,
    Inputs,
    Objective,
    Outputs,
    Target,
    Totals,
    of_whole,
)
from jaxaccum.gradients.terms import Counts, Denominators
from jaxaccum.jaxpr import randomness
from jaxaccum.jaxpr.randomness import Keys
from jaxaccum.parallel import batches
from jaxaccum.parallel.layouts import SINGLE, Replication
from jaxaccum.parallel.mesh import is_on_one_device


class _Totals(NamedTuple):
    loss: jax.Array
    terms: dict[str, Mean]
    metrics: Totals


class _Carry(NamedTuple):
    """What the micro-batches so far have contributed."""

    sums: PyTree
    totals: _Totals
    aux: PyTree
    state: PyTree
    state_weight: jax.Array


def contribute(
    objective: Objective,
    inputs: Inputs,
    target: Target | None,
    layout: Replication,
    *,
    pooled: bool = False,
) -> Contribution:
    """The contribution of this replica's batch. Without a target, nothing is differentiated.

    The replicas always agree on the model's new state. If `pooled`, which needs micro-batches, the
    rest is that of all replicas' rows together too. Otherwise it stays this replica's own.
    """
    if not layout.is_single:
        keys = keys_among(objective, inputs, "state")
        inputs = inputs._replace(state=contribution.split_streams(keys, layout))
    if objective.microbatch_size is None:
        denominators_for = functools.partial(_denominators, layout, SINGLE)
        result = of_whole(objective, inputs, target, denominators_for)
    else:
        result = _of_microbatches(objective, inputs, target, layout, layout if pooled else SINGLE)
    if layout.is_single:
        return result
    return result._replace(state=contribution.merged(result.state, result.state_weight, layout))


def keys_among(objective: Objective, inputs: Inputs, field: str) -> randomness.Keys:
    """The random keys in one field of the inputs."""

    def use(tree: PyTree) -> Outputs:
        return objective.evaluate(_first_part(objective, inputs._replace(**{field: tree})))

    return randomness.find_keys(getattr(inputs, field), use)


def _first_part(objective: Objective, inputs: Inputs) -> Inputs:
    """The inputs of the first micro-batch, for tracing."""
    if objective.microbatch_size is None:
        return inputs
    size = min(objective.microbatch_size, batches.count_rows(inputs.batch))
    batch = jax.tree.map(jnp.asarray, inputs.batch)
    return inputs._replace(batch=batches.take_rows(batch, 0, size))


def _denominators(layout: Replication, pool: Replication, own: Counts) -> Denominators:
    batch = pool.total(own)
    needs_others = own.has_several_terms and pool.is_single
    return Denominators(batch, layout.total(own) if needs_others else batch)


def _of_microbatches(
    objective: Objective,
    inputs: Inputs,
    target: Target | None,
    layout: Replication,
    pool: Replication,
) -> Contribution:
    assert objective.microbatch_size is not None
    size = min(objective.microbatch_size, batches.count_rows(inputs.batch))
    inputs, like = _with_settled_state(objective, inputs)
    inputs = inputs._replace(batch=jax.tree.map(jnp.asarray, inputs.batch))
    keys, varying = keys_among(objective, inputs, "extra"), varying_as(inputs)
    aux_joins = reductions.Joins.plan(objective.aux_reduction, like.aux)

    # The counts come first, so that each micro-batch knows its share before its backward pass.
    whole = _denominators(layout, pool, _count(objective, inputs, keys, size, like))

    def step(so_far: _Carry, index: jax.Array, rows: PyTree) -> tuple[_Carry, PyTree]:
        part = of_whole(
            objective,
            Inputs(without_copies(inputs.params, index), rows, so_far.state, keys.tree_for(index)),
            target and target.for_part(so_far.sums, index),
            lambda _: whole,
        )
        weighted_loss = weighted(part.loss, whole.share(part.counts))
        own = _Totals(weighted_loss, part.terms, part.metrics)
        plain_share = share_of(part.counts.weight, whole.batch.weight)
        joined = _Carry(
            sums=part.sums,
            totals=_added(so_far.totals, own),
            aux=aux_joins.add(so_far.aux, part.aux, plain_share, batches.count_rows(rows)),
            state=varying(part.state),
            state_weight=so_far.state_weight + part.state_weight,
        )
        return joined, aux_joins.pieces(part.aux)

    def totals_of(outputs: Outputs) -> Contribution:
        first = inputs._replace(batch=batches.take_rows(inputs.batch, 0, size))
        known = dataclasses.replace(objective, evaluate=lambda _: outputs)
        return of_whole(known, first, None, lambda _: whole)

    shapes = jax.eval_shape(totals_of, like)
    loss = jnp.zeros((), trees.widened(shapes.loss))
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), (shapes.terms, shapes.metrics))
    nothing = _Carry(None, _Totals(loss, *zeros), aux_joins.start(), inputs.state, jnp.float32(0))
    start = varying(nothing)._replace(sums=target and target.sums)
    result, pieces = scan_rows(inputs.batch, size, step, start)
    totals = pool.total(result.totals)
    dtype = shapes.loss.dtype if trees.is_inexact(shapes.loss) else loss.dtype
    return Contribution(
        sums=pool.total(result.sums),
        loss=jnp.where(whole.weight == 0, 0, totals.loss).astype(dtype),
        weight=whole.weight,
        counts=whole.batch,
        terms=totals.terms,
        metrics=totals.metrics,
        aux=aux_joins.finish(result.aux, pieces, pool),
        state=result.state,
        state_weight=result.state_weight,
    )


def _added(so_far: _Totals, own: _Totals) -> _Totals:
    for name, metric in own.metrics.items():
        if jax.tree.map(jnp.shape, metric) != jax.tree.map(jnp.shape, so_far.metrics[name]):
            raise ValueError(f"The shape of the metric {name!r} depends on the number of rows.")
    return jax.tree.map(jnp.add, so_far, own)


def _with_settled_state(objective: Objective, inputs: Inputs) -> tuple[Inputs, Outputs]:
    """Gives the state the dtypes that a loop can carry. Also returns a micro-batch's shapes.

    A sum that starts at the integer 0 has to be a float from the start, if floats are added to it.
    """
    inputs = inputs._replace(state=trees.cast_like(inputs.state, inputs.state))
    while True:
        like = objective.shapes(_first_part(objective, inputs))
        promoted = trees.promoted_for(inputs.state, like.state)
        if promoted is inputs.state:
            return inputs, like
        inputs = inputs._replace(state=promoted)


def _count(objective: Objective, inputs: Inputs, keys: Keys, size: int, like: Outputs) -> Counts:
    """The sum of the micro-batches' counts. Those that are Python numbers stay so."""
    varying = varying_as(inputs)

    def count(state: PyTree, index: jax.Array, rows: PyTree) -> tuple[PyTree, Counts]:
        if not isinstance(like.loss, dict):
            return state, Counts(objective.weigh(rows), {}, {})
        # JAX drops all of this forward pass that the counts do not depend on.
        given = Inputs(inputs.params, rows, state, keys.tree_for(index))
        part = of_whole(objective, given, None, lambda own: Denominators(own, own))
        return varying(part.state), part.counts

    _, stacks = scan_rows(inputs.batch, size, count, varying(inputs.state))
    whole = jax.tree.map(lambda *each: sum(stack.sum() for stack in each), *stacks)
    if len(whole.terms) == 1:  # A single Mean has its own weight.
        return whole
    weight = sum(
        stretch.length * objective.weigh(batches.take_rows(inputs.batch, 0, stretch.rows))
        for stretch in stretches(inputs.batch, size)
    )
    return whole._replace(weight=weight) if isinstance(weight, int) else whole


Carry = TypeVar("Carry")


class Stretch(NamedTuple):
    """Consecutive micro-batches of one size."""

    first: int
    length: int
    rows: int


def stretches(batch: PyTree, size: int) -> list[Stretch]:
    """The full micro-batches, and a short one. A batch without rows is one, to have outputs."""
    full, remainder = divmod(batches.count_rows(batch), size) if size else (0, 0)
    found = [Stretch(0, full, size)] if full else []
    return [*found, Stretch(full, 1, remainder)] if remainder or not full else found


def scan_rows(
    batch: PyTree,
    size: int,
    step: Callable[[Carry, jax.Array, PyTree], tuple[Carry, PyTree]],
    carry: Carry,
    *,
    recomputes: bool = False,
) -> tuple[Carry, list[PyTree]]:
    """Scans `step(carry, index, rows)` over the full micro-batches, and then over a short one.

    Returns the last carry, and what each of the scans stacked. If it `recomputes`, a backward pass
    keeps nothing of a step but its carry.
    """

    def one_pass(rows: int, counted: tuple[jax.Array, Carry], _: None) -> PyTree:
        index, carry = counted
        carry, stacked = step(carry, index, batches.take_rows(batch, index * size, rows))
        return (index + 1, carry), stacked

    stacks = []
    for stretch in stretches(batch, size):
        body = functools.partial(one_pass, stretch.rows)
        start = jnp.int32(stretch.first), carry
        (_, carry), stack = jax.lax.scan(
            jax.checkpoint(body) if recomputes else body, start, length=stretch.length
        )
        stacks.append(stack)
    return carry, stacks


def without_copies(params: Tree, index: jax.Array) -> Tree:
    """The same parameters, of which an accelerator's compiler keeps no other form for the loop.

    A GPU's would keep a transposed copy of a tied embedding, unless its order in memory is fixed.
    A TPU's would cast parameters to half precision once, unless they seem to depend on `index`.
    """

    def on_gpu(arrays: Arrays) -> Arrays:
        return [
            with_layout_constraint(x, Layout((0, 1))) if x.ndim == 2 and is_on_one_device(x) else x
            for x in arrays
        ]

    def on_tpu(arrays: Arrays) -> Arrays:
        return control.barrier([*arrays, index])[:-1]

    arrays, rebuild = trees.pick(params, lambda x: trees.is_traced(x) and trees.is_inexact(x))
    return rebuild(jax.lax.platform_dependent(arrays, cuda=on_gpu, tpu=on_tpu, default=list))
