"""The forms of a loss, and the share that some rows have of a batch.

A loss is a plain mean, a `Mean`, or a dict of `Mean`s. Each becomes one plain mean with one share,
such that the means' weighted sum is the whole batch's loss. For `Mean`s, the share is the average
of the terms' shares, and the mean is whatever makes that sum come out.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxaccum.base import arguments
from jaxaccum.base.totals import Mean, Weight, share_of, summable

# A single Mean has the name "".
Terms: TypeAlias = dict[str, Mean]
Loss: TypeAlias = jax.Array | Terms
# Rows can add to a total and not to its count, as when a detector's loss over all boxes is divided
# by the number of objects. Their gradient needs a share to travel on, however small.
_LEAST_CLAIM = 2.0**-24


def checked_loss(loss: object, name: str, mend: str) -> Loss:
    """What a user's function returned, as a `Loss`."""
    if not isinstance(loss, Mean | Mapping):
        arguments.real_scalar(name, loss, mend)
        return jnp.asarray(loss)
    terms = {"": loss} if isinstance(loss, Mean) else dict(loss)
    if not terms:
        raise ValueError(f"{name} is a dict without terms.")
    for key, term in terms.items():
        label = f"The loss term {key!r}" if key != "" else name
        if not isinstance(term, Mean):
            raise ValueError(
                f"{label} must be a jaxaccum.Mean(total, count), got {arguments.describe(term)}. "
                "Each term of a dict needs its own denominator."
            )
        arguments.real_scalar(f"{label}'s total", term.total, " Sum over the tokens or rows.")
        arguments.real_scalar(f"{label}'s count", term.count, " For a mask, use mask.sum().")
    return {str(key): summable(term) for key, term in terms.items()}


def value_of(loss: Loss) -> jax.Array:
    if not isinstance(loss, dict):
        return loss
    return jnp.stack([term.value for term in loss.values()]).sum()


def may_be_padding(loss: Loss) -> jax.Array | None:
    """Whether every total and every count is 0, for a loss that has them.

    The gradient of padding is 0 or NaN. But a total that only happens to be 0 has a real one.
    """
    if not isinstance(loss, dict):
        return None
    return ~jnp.array(jax.tree.leaves(loss)).any()


class Counts(NamedTuple):
    """What the means of some rows cover. The counts of a batch are the sums of its parts'."""

    weight: Weight  # For every plain mean, and for a loss of one term.
    terms: dict[str, Weight]  # Empty if the loss is a plain mean.
    claims: dict[str, Weight]  # The same counts, but never 0. The shares follow these.

    @property
    def has_several_terms(self) -> bool:
        return len(self.terms) > 1


def counts_of(loss: Loss, weigh: Callable[[], Weight]) -> Counts:
    """`weigh` asks the `weight_fn`. A single `Mean` has its own weight."""
    counts = {name: term.count for name, term in loss.items()} if isinstance(loss, dict) else {}
    claims: dict[str, Weight] = {k: jnp.where(x == 0, _LEAST_CLAIM, x) for k, x in counts.items()}
    return Counts(next(iter(counts.values())) if len(counts) == 1 else weigh(), counts, claims)


class Denominators(NamedTuple):
    batch: Counts  # Of the rows whose mean gradient is asked for.
    update: Counts  # Of those and the other replicas' rows. Only several terms need the others'.

    @property
    def weight(self) -> Weight:
        """The weight with which the batch's mean gradient enters a window."""
        if not self.update.has_several_terms:
            return self.batch.weight
        # Rows that weight_fn does not count may still count for a term.
        whole = jnp.where(self.update.weight == 0, 1, self.update.weight)
        return self._claim(self.batch) * whole * self._is_counted().any()

    def share(self, part: Counts) -> Weight:
        """The share that a part has of the batch's loss."""
        if not part.terms:
            return share_of(part.weight, self.batch.weight)
        return self._claim(part) / self._claim(self.batch)

    def mean(self, loss: Loss, part: Counts) -> jax.Array:
        """A part's loss, as the plain mean that goes with its share.

        If a single term counts nothing in the whole batch, its total stands in for its mean,
        because the rest of a window may still give it a denominator.
        """
        if not isinstance(loss, dict):
            return loss
        counts = self.update.terms
        if not self.update.has_several_terms:
            counts = {name: jnp.where(count == 0, 1, count) for name, count in counts.items()}
        terms = {name: Mean(term.total, counts[name]) for name, term in loss.items()}
        return value_of(terms) / self._claim(part)

    def _is_counted(self) -> jax.Array:
        return jnp.array([self.update.terms[name] != 0 for name in sorted(self.update.terms)])

    def _claim(self, part: Counts) -> jax.Array:
        """A part's share of the whole update, averaged over the terms that count anything."""
        whole, is_counted = self.update.claims, self._is_counted()
        shares = jnp.array([part.claims[name] / whole[name] for name in sorted(whole)])
        return shares.mean(where=is_counted | ~is_counted.any())
