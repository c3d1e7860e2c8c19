"""Reading from a traced loss what it is the mean of.

A masked mean is a sum, divided by a scalar that depends on the batch. This follows the loss back
through sums and factors to such divisors. If it is one quotient, and the divisor is itself a sum
over the batch, then that sum is the *count* by which micro-batches must be weighed.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxaccum.base.origins import Value, are_equal

# The result of these is their first operand, in another type or place.
_SAME = {
    *("convert_element_type", "copy", "name", "pvary", "reshard", "sharding_constraint"),
    *("broadcast_in_dim", "reshape", "squeeze"),
}
_LINEAR = _SAME | {"neg", "reduce_sum", "transpose", "slice"}
_SUMS = {"add", "add_any", "sub", "concatenate", "stack"}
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
        if name in _LINEAR or name in _SUMS:
            return sum_of(operands if name in _SUMS else operands[:1])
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
