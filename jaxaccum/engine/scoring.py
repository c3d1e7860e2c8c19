"""How the Engine reads a batch, and scores the model's outputs for it."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxaccum.base import arguments, trees
from jaxaccum.base.totals import Mean, Weight
from jaxaccum.base.trees import PyTree
from jaxaccum.data.batch import Pair, as_pair, as_tuple, default_weight
from jaxaccum.gradients.contribution import Totals, WeightFn, weigh_with
from jaxaccum.gradients.terms import Loss, checked_loss


class Score(NamedTuple):
    loss: Loss
    metrics: Totals


@dataclasses.dataclass(kw_only=True)
class Scoring:
    criterion: Callable[..., PyTree]
    batch_fn: Callable[[PyTree], PyTree] | None
    weight_fn: WeightFn | None
    metrics_fn: Callable[..., dict[str, PyTree]] | None
    keyword_inputs: bool
    has_own_count: bool = False  # Whether the criterion has been seen to return a single Mean.

    def unit(self) -> str:
        """What the weight counts, for the progress bar."""
        return "rows" if self.weight_fn is None and not self.has_own_count else "tokens"

    def pair(self, batch: PyTree) -> Pair:
        batch = batch if self.batch_fn is None else self.batch_fn(batch)
        if self.keyword_inputs and isinstance(batch, dict):  # As a Hugging Face collator gives it.
            return Pair({k: x for k, x in batch.items() if k != "labels"}, batch.get("labels"))
        return as_pair(batch)

    def weigh(self, batch: PyTree) -> Weight:
        if self.weight_fn is None:
            return default_weight(self.pair(batch))
        return weigh_with(self.weight_fn, jnp.float32)(batch)

    def loss(self, params: PyTree, outputs: PyTree, labels: PyTree) -> Loss:
        result = self._call(self.criterion, params, outputs, labels)
        loss = checked_loss(result, "The criterion's result", " Take the mean over the batch.")
        self.has_own_count = isinstance(loss, dict) and len(loss) == 1
        return loss

    def score(self, params: PyTree, outputs: PyTree, batch: PyTree, *, with_metrics: bool) -> Score:
        labels, metrics = self.pair(batch).labels, {}
        loss = self.loss(params, outputs, labels)
        if with_metrics and self.metrics_fn is not None:
            metrics = _checked_metrics(self._call(self.metrics_fn, params, outputs, labels))
        return Score(loss, metrics)

    def _call(
        self, fn: Callable[..., PyTree], params: PyTree, outputs: PyTree, labels: PyTree
    ) -> PyTree:
        keywords = {"params": params} if asks_for_params(fn) else {}
        return fn(*as_tuple(outputs), *as_tuple(labels), **keywords)


def asks_for_params(fn: Callable[..., PyTree]) -> bool:
    """Whether `fn` has a keyword-only argument `params` without a default."""
    with contextlib.suppress(ValueError, KeyError):  # A built-in function has no signature.
        wanted = inspect.signature(fn).parameters["params"]
        return wanted.kind == wanted.KEYWORD_ONLY and wanted.default is wanted.empty
    return False


def _checked_metrics(metrics: object) -> Totals:
    if not isinstance(metrics, dict) or metrics.keys() & {"loss", "weight"}:
        raise TypeError("metrics_fn must return a dict, without the names 'loss' and 'weight'.")
    for name, metric in metrics.items():
        parts = (metric.total, metric.count) if isinstance(metric, Mean) else (metric,)
        if not all(trees.is_numeric(x) and not np.iscomplexobj(x) for x in parts):
            raise ValueError(
                f"The metric {name!r} must be a real scalar, a Mean or an array to be summed, got "
                f"{arguments.describe(metric)}."
            )
    return metrics
