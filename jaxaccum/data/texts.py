"""What is not numbers in a batch. The user's functions get `None`, and their errors name it."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from jaxaccum.base import trees
from jaxaccum.base.trees import Tree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Dropped:
    """Stands in a batch for such a leaf, and passes through `jit` as it is."""

    holds: str

    @classmethod
    def of(cls, array: np.ndarray) -> "Dropped":
        """Only the kinds of things, so that other batches of the kind need no new compilation."""
        kinds = {type(x) for x in array.ravel().tolist()} - {int, float, bool}
        if array.dtype.kind in "US" or kinds & {str, bytes}:
            return cls("text")
        if array.dtype == object and {kind.__name__ for kind in kinds} <= {"NoneType", "NAType"}:
            return cls("a missing value, such as None")
        return cls("objects that are not numbers, or rows of unequal lengths")


def _is_dropped(node: object) -> bool:
    return isinstance(node, Dropped)


def as_none(batch: Tree) -> Tree:
    return jax.tree.map(lambda x: None if _is_dropped(x) else x, batch, is_leaf=_is_dropped)


@contextlib.contextmanager
def named_in_errors(batch: trees.PyTree) -> Iterator[None]:
    """Gives the cause to an error that looks as if such a `None` were behind it."""
    try:
        yield
    except (TypeError, ValueError, AttributeError) as error:
        nodes = jax.tree.leaves_with_path(batch, is_leaf=_is_dropped)
        causes = [
            f"batch{jax.tree_util.keystr(p)} holds {x.holds}" for p, x in nodes if _is_dropped(x)
        ]
        if not causes or not any(sign in str(error) for sign in ("None", "positional argument")):
            raise
        raise TypeError(
            f"{'; '.join(causes[:3])}, and only numbers can be computed with. Encode text as "
            f"numbers, and fill in or drop missing values. It was passed on as None: {error}"
        ) from error
