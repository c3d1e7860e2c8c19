"""Reading from a traced loss what it is the mean of.

A masked mean is a sum, divided by a scalar that depends on the batch. This follows the loss back
through sums and factors to such divisors. If it is one quotient, and the divisor is itself a sum
over the batch, then that sum is the *count* by which micro-batches must be weighed.

All of it happens while tracing. A compiled step gets only the count that its loss computes anyway.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxaccum.base import compat, primitives, randomness, totals, trees
from jaxaccum.base.origins import Frame, Value, are_equal
from jaxaccum.base.totals import Mean
from jaxaccum.base.trees import Arrays, PyTree
from jaxaccum.gradients.contribution import Inputs, Outputs

_SAME = primitives.HANDING_ON | primitives.RESHAPING
_MOST_DEPTH = 100  # Beyond that lies the model.
_LARGEST_EPSILON = 1e-3


class Count(NamedTuple):
    value: Value
    # Times this, the loss is a total. Where `max(count, 1)` has kept a total without a count, so
    # does this.
    factor: Value


class _Terms(NamedTuple):
    """A value, as a sum of quotients and of other terms."""

    divisors: tuple[Value, ...] = ()
    others: tuple[Value, ...] = ()
    is_bent: bool = False  # Whether a quotient has gone through anything that is not linear.

    def __add__(self, other: "_Terms") -> "_Terms":  # type: ignore[override]
        divisors, others = ({x.key: x for x in a + b}.values() for a, b in zip(self[:2], other[:2]))
        return _Terms(tuple(divisors), tuple(others), self.is_bent or other.is_bent)


@dataclasses.dataclass
class Reader:
    """Each of its functions tells whether a value depends on something."""

    on_batch: Callable[[Value], bool]
    on_keys: Callable[[Value], bool]  # Those that differ between micro-batches.
    on_params: Callable[[Value], bool]  # With a slope.
    known: dict[tuple[int, int], _Terms] = dataclasses.field(default_factory=dict)

    def divisor_of(self, loss: Value) -> Value | None:
        """Any scalar from the batch that the loss divides by."""
        return next(iter(self._terms(loss, 0).divisors), None)

    def count_of(self, loss: Value) -> Count | None:
        """The count, if the loss is one quotient and a term that is the same for all rows."""
        divisors, others, is_bent = self._terms(loss, 0)
        counts = [self._as_count(divisor) for divisor in divisors]
        if not counts or is_bent or any(map(self.on_batch, others)) or (first := counts[0]) is None:
            return None
        if not all(count and are_equal(count.value, first.value) for count in counts):
            return None
        if self.on_params(first.value):
            return None
        return first._replace(factor=first.value) if others else first

    def _terms(self, value: Value, depth: int) -> _Terms:
        value = value.direct()
        if value.key not in self.known:
            terms = self._taken_apart(value, depth + 1) if depth < _MOST_DEPTH else _Terms()
            is_zero = (constant := _constant(value)) is not None and not constant.any()
            self.known[value.key] = (
                terms if terms.divisors else _Terms((), (value,) * (not is_zero))
            )
        return self.known[value.key]

    def _taken_apart(self, value: Value, depth: int) -> _Terms:
        name, operands = value.primitive, value.operands

        def sum_of(values: list[Value]) -> _Terms:
            return sum((self._terms(x, depth) for x in values), _Terms())

        if name == "div" and self._is_divisor(operands[1]):
            return _Terms((operands[1],), is_bent=bool(self._terms(operands[0], depth).divisors))
        if name == "integer_pow" and value.params["y"] == -1 and self._is_divisor(operands[0]):
            return _Terms((operands[0],))
        if name in primitives.LINEAR or name in primitives.SUMS:
            return sum_of(operands if name in primitives.SUMS else operands[:1])
        if name in ("select_n", "cond"):
            return sum_of(value.in_bodies() or operands[1:])
        if name in ("mul", "div", "dot_general"):
            left, right = (self._terms(x, depth) for x in operands)
            if right.divisors and (left.divisors or name == "div"):
                return (left + right)._replace(is_bent=True)
            terms, factor = (right, operands[0]) if right.divisors else (left, operands[1])
            return terms + _Terms((), (factor,)) if terms.others else terms
        is_of_scalars = all(not x.atom.aval.shape for x in operands) and name != "stop_gradient"
        return sum_of(operands)._replace(is_bent=True) if is_of_scalars else _Terms()

    def _is_divisor(self, value: Value) -> bool:
        value = _bare(value)
        if value.atom.aval.shape or value.literal is not None:
            return False
        return self.on_batch(value) or (self.on_keys(value) and bool(self._as_count(value)))

    def _as_count(self, divisor: Value) -> Count | None:
        """Takes off constant factors, and whatever keeps the divisor from being 0."""
        guarded = self._unscaled(divisor)
        inner = _unguarded(guarded)
        count = self._unscaled(inner)
        if not _is_sum(count):
            return None
        return Count(count, guarded if count.key == inner.key else count)

    def _unscaled(self, value: Value) -> Value:
        value = _bare(value)
        if value.primitive not in ("mul", "div"):
            return value
        left, right = (self.on_batch(x) or self.on_keys(x) for x in value.operands)
        if left != right and (left or value.primitive == "mul"):
            return self._unscaled(value.operands[0 if left else 1])
        return value


def summed_lengths(loss: Value, depth: int = 0) -> set[int]:
    """The lengths of the arrays whose sums or means the loss is made of."""
    loss = loss.direct()
    if loss.primitive == "reduce_sum":
        return set(loss.operands[0].atom.aval.shape[:1])
    scalars = [x for x in loss.operands if not x.atom.aval.shape] if depth < 8 else []
    return {length for x in scalars for length in summed_lengths(x, depth + 1)}


def _bare(value: Value) -> Value:
    """A scalar before its casts and broadcasts."""
    value = value.direct()
    while value.primitive in _SAME or value.primitive == "stop_gradient":
        if value.operands[0].atom.aval.shape and not value.atom.aval.shape:
            break
        value = value.operands[0].direct()
    return value


def _constant(value: Value) -> np.ndarray | None:
    return _bare(value).literal


def _unguarded(value: Value) -> Value:
    """`n`, for `max(n, 1)`, `n + 1e-8` or `where(n == 0, 1, n)`."""
    most = {"max": 1, "select_n": 1, "add": _LARGEST_EPSILON}.get(value.primitive or "")
    choices = value.operands[1:] if value.primitive == "select_n" else value.operands
    varying = [x for x in choices if (c := _constant(x)) is None or not most or abs(c) > most]
    return _unguarded(_bare(varying[0])) if most and len(varying) == 1 else value


def _is_sum(value: Value) -> bool:
    if value.primitive == "add":
        return all(_is_sum(_bare(x)) for x in value.operands)
    return value.primitive in ("reduce_sum", "dot_general")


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
        stand_in: Gives the same results as `evaluate`, and is run in its place.
    """

    evaluate: Evaluate
    finds_counts: bool
    is_split: bool
    is_whole: bool = False
    lengths: Callable[[PyTree], Collection[int]] = lambda batch: ()
    stand_in: Evaluate | None = None
    _traces: list["_Trace"] = dataclasses.field(default_factory=list)

    def __call__(self, inputs: Inputs) -> Outputs:
        # First, so that its errors come from the plain call.
        outputs = (self.stand_in or self.evaluate)(inputs)
        return self._with_counts(outputs, inputs) if self._inspects else outputs

    def shapes(self, inputs: Inputs) -> Outputs:
        """Those of a call's outputs. They come from the inspection, which saves one trace.

        A call itself cannot: a custom derivative may close over values that end with their trace.
        """
        if not self._inspects:
            return jax.eval_shape(lambda: self(inputs))
        arrays, rebuild = self._trace_for(inputs).outputs
        return jax.eval_shape(lambda x: self._with_counts(rebuild(x), inputs), arrays)

    @property
    def _inspects(self) -> bool:
        return self.finds_counts or self.is_split

    def _with_counts(self, outputs: Outputs, inputs: Inputs) -> Outputs:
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
        frame, names, fields, outputs = _traced(self.evaluate, inputs)
        if self.is_split:
            randomness.refuse_shared_noise(
                lambda batch: _traced(self.evaluate, inputs._replace(batch=batch)).frame,
                inputs.batch,
                frame,
                own=fields["batch"] | fields["state"] | fields["keys"],
            )
        if not self.finds_counts:
            return _Trace(form, outputs)
        reader = Reader(
            on_batch=functools.partial(_depends, fields["batch"], _has_all_rows),
            on_keys=functools.partial(_depends, fields["keys"], lambda _: True),
            on_params=functools.partial(_depends, fields["params"], _has_slope),
        )
        scalars = dict(zip(names, frame.results()))
        loss, rows = scalars.pop(None, None), None
        metrics = {name: reader.count_of(x) for name, x in scalars.items()}
        if loss is None or (count := reader.count_of(loss)):
            return _Trace(form, outputs, loss and count, metrics)
        if self.is_split and (divisor := reader.divisor_of(loss)):
            raise UnweighableError(_unweighable(divisor))
        if len(lengths := self.lengths(inputs.batch)) > 1:
            summed = summed_lengths(loss).intersection(lengths)
            rows = summed.pop() if len(summed) == 1 else None
        return _Trace(form, outputs, None, metrics, rows)


_Shapes = tuple[list[jax.ShapeDtypeStruct], Callable[[Arrays], Outputs]]


@dataclasses.dataclass
class _Trace:
    form: list[object]
    outputs: _Shapes
    loss: Count | None = None
    metrics: dict[str | None, Count | None] = dataclasses.field(default_factory=dict)
    rows: int | None = None  # What a plain mean is over, where the batch's arrays disagree.


class _Traced(NamedTuple):
    frame: Frame  # Its first results are the plain means.
    names: list[str | None]  # Theirs. The loss has none.
    fields: dict[str, set[int]]  # The positions of each field's inputs.
    outputs: _Shapes


def _traced(evaluate: Evaluate, inputs: Inputs) -> _Traced:
    arrays, rebuild = trees.pick(inputs)
    parts = [(field, x) for field, tree in inputs._asdict().items() for x in trees.pick(tree)[0]]
    fields = {
        name: {i for i, (field, _) in enumerate(parts) if field == name} for name in Inputs._fields
    }
    fields["keys"] = {
        i for i, (field, x) in enumerate(parts) if field != "batch" and randomness.may_be_key(x)
    }

    def flat(traced: Arrays) -> tuple[dict[str, jax.Array], Arrays, Partial]:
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
        means = {name: x for name, x in named.items() if trees.is_traced(x) and not x.ndim}
        results, with_results = trees.pick(outputs, trees.is_traced)
        return means, results, Partial(with_results)

    jaxpr, (means, results, with_results) = jax.make_jaxpr(flat, return_shape=True)(arrays)
    names = [name[1:] if name else None for name in sorted(means)]
    return _Traced(Frame(jaxpr), names, fields, (results, with_results))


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
