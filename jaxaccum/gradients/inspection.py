"""Looks at an objective's traced forward pass, for what would not give the large batch's update.

All of it happens while tracing. A compiled step gets only the count that its loss computes anyway.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from jaxaccum.base import compat, randomness, totals, trees
from jaxaccum.base.origins import Frame, Value
from jaxaccum.base.totals import Mean
from jaxaccum.base.trees import Arrays, PyTree
from jaxaccum.gradients.contribution import Inputs, Outputs
from jaxaccum.gradients.divisors import Count, Reader, summed_lengths

Evaluate = Callable[[Inputs], Outputs]


class UnweighableError(ValueError):
    """No weights are known under which the micro-batches give the large batch's gradient."""


@dataclasses.dataclass
class Inspected:
    """`evaluate`, but a loss or a metric that divides by a count comes back as a `Mean`.

    Attributes:
        finds_counts: False if the user has said how to weigh.
        is_split: Whether its gradient is joined with those of other rows. Only then is anything
            refused.
        is_whole: Whether its gradient is a whole update's. A guard such as `max(count, 1)` then
            stays, as it would in the large batch.
        lengths: Gives the numbers that might be that of a batch's rows.
    """

    evaluate: Evaluate
    finds_counts: bool
    is_split: bool
    is_whole: bool = False
    lengths: Callable[[PyTree], Collection[int]] = lambda batch: ()
    _traces: list["_Trace"] = dataclasses.field(default_factory=list)

    def __call__(self, inputs: Inputs) -> Outputs:
        outputs = self.evaluate(inputs)  # First, so that its errors come from the plain call.
        if not (self.finds_counts or self.is_split):
            return outputs
        trace = self._trace_for(inputs)
        if not self.finds_counts:
            return outputs
        arrays = trees.pick(inputs)[0]
        metrics = {
            name: _as_mean(x, count, arrays) if (count := trace.metrics.get(name)) else x
            for name, x in outputs.metrics.items()
        }
        loss = outputs.loss
        if trace.loss is not None and not isinstance(loss, dict):
            count = trace.loss._replace(value=trace.loss.factor) if self.is_whole else trace.loss
            loss = {"": totals.summable(_as_mean(loss, count, arrays))}
        elif trace.rows is not None and not isinstance(loss, dict):
            loss = {"": totals.summable(totals.keeping_weight(loss, trace.rows))}
        return outputs._replace(loss=loss, metrics=metrics)

    def _trace_for(self, inputs: Inputs) -> "_Trace":
        form = [jax.typeof(x) for x in trees.pick(inputs)[0]]
        if not (found := [trace for trace in self._traces if trace.form == form]):
            found = [self._new_trace(inputs, form)]
            self._traces += found
        return found[0]

    def _new_trace(self, inputs: Inputs, form: list[object]) -> "_Trace":
        frame, names, fields = _traced(self.evaluate, inputs)
        if self.is_split:
            randomness.refuse_shared_noise(
                lambda batch: _traced(self.evaluate, inputs._replace(batch=batch))[0],
                inputs.batch,
                frame,
                own=fields["batch"] | fields["state"] | fields["keys"],
            )
        if not self.finds_counts:
            return _Trace(form)
        reader = Reader(
            on_batch=functools.partial(_depends, fields["batch"], _has_all_rows),
            on_keys=functools.partial(_depends, fields["keys"], lambda _: True),
            on_params=functools.partial(_depends, fields["params"], _has_slope),
        )
        scalars = dict(zip(names, frame.results()))
        loss, rows = scalars.pop(None, None), None
        metrics = {name: reader.count_of(x) for name, x in scalars.items()}
        if loss is None or (count := reader.count_of(loss)):
            return _Trace(form, loss and count, metrics)
        if self.is_split and (divisor := reader.divisor_of(loss)):
            raise UnweighableError(_unweighable(divisor))
        if len(lengths := self.lengths(inputs.batch)) > 1:
            summed = summed_lengths(loss).intersection(lengths)
            rows = summed.pop() if len(summed) == 1 else None
        return _Trace(form, None, metrics, rows)


@dataclasses.dataclass
class _Trace:
    form: list[object]
    loss: Count | None = None
    metrics: dict[str | None, Count | None] = dataclasses.field(default_factory=dict)
    rows: int | None = None  # What a plain mean is over, where the batch's arrays disagree.


def _traced(
    evaluate: Evaluate, inputs: Inputs
) -> tuple[Frame, list[str | None], dict[str, set[int]]]:
    """The jaxpr of the plain means, their names, and the positions of each field's inputs."""
    arrays, rebuild = trees.pick(inputs)
    parts = [(field, x) for field, tree in inputs._asdict().items() for x in trees.pick(tree)[0]]
    fields = {
        name: {i for i, (field, _) in enumerate(parts) if field == name} for name in Inputs._fields
    }
    fields["keys"] = {
        i for i, (field, x) in enumerate(parts) if field != "batch" and randomness.may_be_key(x)
    }

    def means(traced: Arrays) -> dict[str, jax.Array]:
        # The function may compute with NumPy on a further argument that is not traced.
        kept = (
            field == "extra" and not trees.is_traced(x) and i not in fields["keys"]
            for i, (field, x) in enumerate(parts)
        )
        outputs = evaluate(
            rebuild([x if keep else new for keep, x, new in zip(kept, arrays, traced)])
        )
        named: dict[str, Any] = {f":{name}": x for name, x in outputs.metrics.items()} | {
            "": outputs.loss
        }
        return {name: x for name, x in named.items() if trees.is_traced(x) and not x.ndim}

    jaxpr, shapes = jax.make_jaxpr(means, return_shape=True)(arrays)
    return Frame(jaxpr), [name[1:] if name else None for name in sorted(shapes)], fields


def _depends(inputs: set[int], through: Callable[[Value], bool], value: Value) -> bool:
    return not inputs.isdisjoint(value.inputs(through))


def _has_all_rows(value: Value) -> bool:
    """`x[i]` is one row, and its own count says nothing of the batch."""
    return value.primitive != "squeeze" or tuple(value.params["dimensions"]) != (0,)


def _has_slope(value: Value) -> bool:
    return trees.is_inexact(value.atom.aval) and value.primitive != "stop_gradient"


def _as_mean(mean: Any, count: Count, arrays: Arrays) -> Mean:
    def computed(value: Value) -> jax.Array:
        x, sharding = value.computed(arrays), jax.typeof(mean).sharding
        if sharding.mesh.explicit_axes:  # It may come from a part of the loss that has Auto ones.
            with jax.sharding.use_abstract_mesh(sharding.mesh):
                x = compat.reshard(x, sharding)
        return jax.lax.stop_gradient(jnp.asarray(x, trees.widened(mean)))

    value = computed(count.value)
    factor = value if count.factor.key == count.value.key else computed(count.factor)
    return Mean(totals.weighted(mean, factor), value)


def _unweighable(divisor: Value) -> str:
    divisor = divisor.direct()
    line = divisor.maker and divisor.frame.users_line(divisor.maker)
    return (
        f"The loss divides by a number that depends on the batch{f' ({line})' if line else ''}, "
        "but is not just a sum over one count. So no weight is known by which micro-batches give "
        "the large batch's gradient. Pass a weight_fn, or return each term as a "
        "jaxaccum.Mean(total, count) in a dict. If the loss compares rows, see "
        "jaxaccum.microbatched and Engine(coupled=True)."
    )
