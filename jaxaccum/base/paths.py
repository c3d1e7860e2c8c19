"""The paths of a tree's leaves. Users and checkpoints know them as `encoder/0/kernel`."""

from typing import Any

import jax

from jaxaccum.base import arguments
from jaxaccum.base.trees import Path, PyTree

_CONTENTS = "value", "raw_value"  # What a Flax box calls its array, depending on the version.


def name_of(path: Path) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def with_names(tree: PyTree) -> list[tuple[str, Any]]:
    """The leaves in their order, with their names. An array in a Flax box has the box's name."""
    named = []
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_box):
        for inner, leaf in jax.tree.leaves_with_path(node):
            is_contents = inner and getattr(inner[-1], "name", None) in _CONTENTS
            named.append((name_of(path + (inner[:-1] if is_contents else inner)), leaf))
    return named


def names_in(tree: PyTree) -> set[str]:
    return {name for name, _ in with_names(tree)}


def ends_among(ends: set[str], names: set[str]) -> set[str]:
    """Those of `ends` in which one of the `names` ends, after a slash."""
    return ends & {name[i + 1 :] for name in names for i, x in enumerate(name) if x == "/"}


def refreezing(changed: set[str]) -> str:
    """What to tell a user who has frozen or unfrozen these parameters of an existing state."""
    return (
        f"It differs for {', '.join(sorted(changed)[:5])}. To go on from those weights with a new "
        "optimizer state, call engine.init(old.params, model_state=old.model_state)."
    )


def owners(state: PyTree, params: PyTree) -> list[tuple[Path, Any]]:
    """For each leaf of an optimizer's state, the field that holds it and its parameter, or `None`.

    A leaf goes with a parameter if it ends in that parameter's path and shape.
    """
    by_path, found = dict(jax.tree.leaves_with_path(params)), []
    for path, leaf in jax.tree.leaves_with_path(state):
        start = next((i for i in range(len(path) + 1) if path[i:] in by_path), 0)
        param = by_path.get(path[start:])
        shape = getattr(param, "shape", ())
        fits = shape and getattr(leaf, "shape", ())[-len(shape) :] == shape
        found.append((path[:start], param if fits else None))
    return found


def _is_box(node: object) -> bool:
    return arguments.is_from(node, "flax.nnx", "Variable") or arguments.is_from(
        node, "flax.core.meta", "AxisMetadata"
    )
