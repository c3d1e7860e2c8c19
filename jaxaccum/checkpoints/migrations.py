"""Leaves that a state has now, and that one from an earlier version or an earlier Engine lacks."""

import re

import numpy as np

from jaxaccum.base import trees
from jaxaccum.base.trees import PyTree
from jaxaccum.checkpoints.format import Deferred, Leaf
from jaxaccum.core.loss_scale import DEFAULT_SCALE


def completed(saved: list[Leaf], wanted: dict[str, PyTree]) -> list[Leaf]:
    by_path = {leaf.path: leaf for leaf in saved}
    added = []
    for path in wanted.keys() - by_path.keys():
        # The average of a statistic starts at that statistic.
        source = by_path.get(re.sub(r"^hook_states/\d+/(?=model_state)", "", path))
        if source is not None:
            added.append(Leaf(path, _values(source).astype(wanted[path].dtype), False))
    if "opt_state/loss_scale" in wanted.keys() - by_path.keys():
        scale = np.float32(DEFAULT_SCALE.init_scale)
        added.append(Leaf("opt_state/loss_scale", np.asarray(scale), False))
        saved = [_times(x, scale) if _is_scaled(x.path) else x for x in saved]
    return saved + added


def _is_scaled(path: str) -> bool:
    return f"{path}/".startswith(("opt_state/buffer/", "pending/grads/"))


def _values(leaf: Leaf) -> np.ndarray:
    return leaf.array.fetch() if isinstance(leaf.array, Deferred) else np.asarray(leaf.array)


def _times(leaf: Leaf, scale: np.float32) -> Leaf:
    def scaled() -> np.ndarray:
        values = _values(leaf)
        return np.asarray(values * scale, values.dtype) if trees.is_inexact(values) else values

    is_deferred = isinstance(leaf.array, Deferred)
    return leaf._replace(array=Deferred(leaf.array.digest, scaled) if is_deferred else scaled())  # type: ignore[union-attr]
