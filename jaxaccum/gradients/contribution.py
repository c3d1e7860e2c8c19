"""The contract between a batch and whoever learns from it.

An `Objective` and its `Inputs` give a `Contribution`. `of_whole` computes one in a single pass, and
`loop.contribute` from micro-batches. `value_and_grad` and the Engine differ only in the objective
that they bring and in the `Target` that the gradient is added to.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from jaxaccum.base import arguments, compat, totals, trees
from jaxaccum.base.totals import Mean, Weight, weighted
from jaxaccum.base.trees import PyTree, Tree
from jaxaccum.core import rounding
from jaxaccum.gradients.reductions import Kinds
from jaxaccum.gradients.terms import Counts, Denominators, Loss, counts_of, may_be_padding, value_of
from jaxaccum.jaxpr.graph import Program
from jaxaccum.jaxpr.interpreter import Scope
from jaxaccum.jaxpr.randomness import Keys
from jaxaccum.parallel.layouts import Replication
from jaxaccum.passes.fuse.in_place import add_results
from jaxaccum.passes.fuse.slots import Sum

WeightFn = Callable[[PyTree], chex.Numeric]
Totals = dict[str, Mean | jax.Array]  # Those of a batch are the sums of its parts'.


class Inputs(NamedTuple):
    params: optax.Params  # Its floating-point leaves are differentiated.
    batch: PyTree
    state: PyTree  # The model's statistics and random streams.
    extra: PyTree  # Reaches every micro-batch whole, but with random keys of its own.


class Outputs(NamedTuple):
    """What an objective gives for some rows."""

    loss: Loss
    metrics: Totals  # A scalar among these is a plain mean, and any other array is a sum.
    aux: PyTree
    state: PyTree


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective:
    evaluate: Callable[[Inputs], Outputs]
    shapes: Callable[[Inputs], Outputs]  # Those of what `evaluate` gives.
    weigh: Callable[[PyTree], Weight]  # Counts what the means of some rows cover.
    microbatch_size: int | None  # The rows that one replica computes at a time, or None for all.
    aux_reduction: Kinds
    to_differentiate: Callable[[jax.Array], jax.Array] = jnp.asarray  # Such as a loss scale.


class Target(NamedTuple):
    """Where a gradient goes: `sums` becomes `sums + factor(weight) * gradient`.

    The factor is applied after the backward pass, so it cannot make half precision overflow.
    """

    sums: PyTree  # With the floating-point leaves of the parameters.
    factor: Callable[[Weight], chex.Numeric] = lambda weight: jnp.float32(weight != 0)
    seed: jax.Array | None = None  # For rounding bfloat16 sums.

    def for_part(self, sums: PyTree, index: jax.Array) -> "Target":
        """The target of the micro-batch with that index, given the sums so far."""
        seed = None if self.seed is None else rounding.mixed(self.seed, index)
        return Target(sums, self.factor, seed)


class Contribution(NamedTuple):
    sums: PyTree  # The target's, with the gradient added. None if there was no target.
    loss: jax.Array  # The mean of which that is the gradient, apart from `to_differentiate`.
    weight: Weight  # What that mean covers.
    counts: Counts
    terms: dict[str, Mean]  # Of the loss. If it is not a dict, its one term has the name "".
    metrics: Totals
    aux: PyTree
    state: PyTree
    state_weight: jax.Array  # The weight of the rows that were allowed to move the statistics.


def weigh_with(weight_fn: WeightFn, dtype: jax.typing.DTypeLike) -> Callable[[PyTree], Weight]:
    """A user's `weight_fn`, as an objective's `weigh`."""

    def weigh(batch: PyTree) -> Weight:
        with arguments.must_be_traceable("weight_fn", "lambda batch: batch['mask'].sum()"):
            weight = weight_fn(batch)
        return totals.as_weight(weight, dtype, "The result of weight_fn")

    return weigh


class _Pass(NamedTuple):
    outputs: Outputs
    counts: Counts
    loss: jax.Array
    weight: Weight  # Of the whole batch.
    share: Weight


def of_whole(
    objective: Objective,
    inputs: Inputs,
    target: Target | None,
    denominators_for: Callable[[Counts], Denominators],
) -> Contribution:
    """The contribution of rows that are computed at once. They may be a part of a batch."""

    def forward(params: optax.Params) -> _Pass:
        outputs = objective.evaluate(inputs._replace(params=params))
        counts = counts_of(outputs.loss, lambda: objective.weigh(inputs.batch))
        whole = denominators_for(counts)
        loss = whole.mean(outputs.loss, counts)
        return _Pass(outputs, counts, loss, whole.weight, whole.share(counts))

    if target is None:
        sums, done = None, forward(inputs.params)
    else:
        sums, done = _add_gradient(objective, forward, inputs.params, target)
    outputs, weight = done.outputs, done.counts.weight
    new_state = trees.cast_like(outputs.state, inputs.state, "the model's state")
    moving = sum(done.counts.terms.values()) if done.counts.terms else weight
    usable = is_usable(new_state, inputs.state, moving, value_of(outputs.loss))
    loss = outputs.loss
    return Contribution(
        sums=sums,
        loss=done.loss,
        weight=done.weight,
        counts=done.counts,
        terms=loss if isinstance(loss, dict) else {"": totals.keeping_weight(loss, weight)},
        metrics={name: _total_of(x, weight) for name, x in outputs.metrics.items()},
        aux=outputs.aux,
        state=with_statistics_if(usable, new_state, inputs.state),
        state_weight=jnp.where(usable, moving, 0).astype(jnp.float32),
    )


def _total_of(metric: Mean | jax.Array, weight: Weight) -> Mean | jax.Array:
    if isinstance(metric, Mean):
        return totals.summable(metric)
    if not jnp.ndim(metric):
        return totals.keeping_weight(metric, weight)
    total = jnp.asarray(metric, trees.widened(metric) if trees.is_inexact(metric) else int)
    return jnp.where((weight == 0) & jnp.isnan(total), 0, total)  # 0/0 from pure padding.


def _add_gradient(
    objective: Objective, forward: Callable[[PyTree], _Pass], params: optax.Params, target: Target
) -> tuple[PyTree, _Pass]:
    trained, with_trained = trees.pick(params, trees.is_inexact)
    sums, with_sums = trees.pick(target.sums, trees.is_inexact)

    def loss_of(trained: list[jax.Array]) -> tuple[jax.Array, _Pass]:
        done = forward(with_trained(trained))
        return objective.to_differentiate(done.loss), done

    loss, pullback, done = jax.vjp(loss_of, trained, has_aux=True)
    # The share is the cotangent that these rows have within their batch, so float16 gradients are
    # no larger here than in one pass over that batch.
    cotangent = compat.vary(jnp.asarray(done.share, loss.dtype), compat.varying_axes(loss))
    # A cotangent of 0 is not enough to keep the NaN of pure padding out of the sums.
    factor = jnp.where(done.share == 0, 0, target.factor(done.weight))
    is_blank = may_be_padding(done.outputs.loss)
    backward = jax.make_jaxpr(lambda: pullback(cotangent)[0])()
    targets = [
        Sum(x, factor, rounding.seed_for(x, target.seed, i), is_blank) for i, x in enumerate(sums)
    ]
    return with_sums(add_results(targets, Program.of(backward), Scope.of(backward, []))), done


def is_usable(new: PyTree, old: PyTree, weight: Weight, loss: chex.Numeric) -> jax.Array:
    """Whether rows may move the statistics: they have weight, and nothing became non-finite."""
    usable = jnp.isfinite(loss) & (weight > 0)
    for after, before in zip(jax.tree.leaves(new), jax.tree.leaves(old)):
        if trees.is_inexact(after):  # A constant such as an attention mask may be infinite.
            usable &= jnp.all(jnp.isfinite(after) | ~jnp.isfinite(before))
    return usable


def with_statistics_if(usable: jax.Array, new: Tree, old: PyTree) -> Tree:
    """Takes the new statistics only if `usable`. Counters and keys always move on."""
    return trees.map_inexact(lambda new, old: jnp.where(usable, new, old), new, old)


def split_streams(keys: Keys, layout: Replication) -> PyTree:
    """A state in which every replica but the first has its own keys. `merged` keeps the first's."""
    index = layout.index()
    pairs = zip(keys.arrays, keys.folded(index))
    return keys.rebuild([jnp.where(index == 0, key, own) for key, own in pairs])


def merged(state: Tree, weight: jax.Array, layout: Replication) -> Tree:
    """One state for all replicas: statistics by `weight`, the rest as the first replica has it."""
    leaves, rebuild = trees.pick(state)
    if not leaves:
        return state
    is_first = layout.index() == 0
    whole = layout.total(weight)
    share = jnp.where(whole > 0, weight / whole, is_first)

    def from_first(x: jax.Array) -> jax.Array:
        return layout.total(jnp.where(is_first, x, 0)).astype(x.dtype)

    def merge(x: jax.Array) -> jax.Array:
        if trees.is_key(x):
            data = from_first(jax.random.key_data(x))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        if not trees.is_inexact(x):
            return from_first(x)
        # Averaging differences leaves a value that the replicas agree on exactly as it is.
        base = from_first(x.astype(trees.widened(x)))
        change = jnp.where(x == base, 0, weighted(x - base, share))
        return (base + layout.total(change)).astype(x.dtype)

    return rebuild([merge(x) for x in leaves])
