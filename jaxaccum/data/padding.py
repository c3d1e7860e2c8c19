"""Padding batches to a few shapes, since each new shape is compiled anew."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from jaxaccum.base import arguments, trees
from jaxaccum.base.trees import PyTree
from jaxaccum.data.batch import as_arrays
from jaxaccum.data.position import rows_in

_SHAPES_WITHOUT_WARNING = 3


@dataclasses.dataclass(frozen=True)
class Padding:
    """Pads a batch to one of a few lengths, and to a full number of rows.

    Give it to the Engine as `padding=`, or call it on a batch in a loop of your own. The update
    stays the same if the loss and `weight_fn` both ignore what is filled in.

    Attributes:
        fill: The value to pad with, for each array that has a length or marks what counts. An array
            is named by its path, such as `"labels"`, or `"0/mask"` within a pair. The other arrays
            keep their length, and repeat their first row.
        lengths: The lengths to choose from for the second axis. A batch gets the least that fits.
        rows: The number of rows of a full batch.

    Example:
        >>> pad = jaxaccum.Padding({"labels": -100}, lengths=[4, 8], rows=2)
        >>> pad({"labels": [[5, 6, 7]]})["labels"].tolist()
        [[5, 6, 7, -100], [-100, -100, -100, -100]]
    """

    fill: Mapping[str, float] = dataclasses.field(hash=False)
    _: dataclasses.KW_ONLY
    lengths: Sequence[int] = ()
    rows: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.fill, Mapping) or not self.fill:
            raise TypeError(
                "fill must give the value to pad with for each array, as {'labels': -100} does, "
                f"got {arguments.describe(self.fill)}."
            )
        if not np.iterable(self.lengths):
            raise TypeError(f"lengths must be a list, got {arguments.describe(self.lengths)}.")
        lengths = sorted(arguments.positive_int("Each of lengths", x) for x in self.lengths)
        object.__setattr__(self, "lengths", tuple(lengths))
        if self.rows is not None:
            arguments.positive_int("rows", self.rows)
        elif not self.lengths:
            raise ValueError("Padding needs lengths, rows or both.")

    def __call__(self, batch: PyTree) -> PyTree:
        batch = as_arrays(batch)
        paths = [trees.path_name(path) for path, _ in jax.tree.leaves_with_path(batch)]
        if missing := [name for name in self.fill if name not in paths]:
            raise ValueError(f"fill names {missing[0]!r}, but the batch has only {paths}.")
        rows = rows_in(batch)
        if self.rows is not None and rows > self.rows:
            raise ValueError(f"The batch has {rows} rows, which is more than rows={self.rows}.")
        return jax.tree.map_with_path(
            lambda path, x: self._padded(trees.path_name(path), x, rows), batch
        )

    def _padded(self, name: str, x: PyTree, rows: int) -> PyTree:
        shape = list(np.shape(x))
        if self.rows is not None and shape[:1] == [rows]:
            shape[0] = self.rows
        if self.lengths and name in self.fill and len(shape) > 1:
            if shape[1] > self.lengths[-1]:
                raise ValueError(
                    f"{name} has length {shape[1]}, but the greatest of lengths is "
                    f"{self.lengths[-1]}. Add a greater one, or cut the rows short."
                )
            shape[1] = min(length for length in self.lengths if length >= shape[1])
        if tuple(shape) == np.shape(x):
            return x
        if isinstance(x, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(shape, x.dtype, sharding=x.sharding)
        padded = np.full(shape, self.fill.get(name, 0), x.dtype)
        if name not in self.fill and rows:  # A real row is safer to compute on than zeros.
            padded[:] = x[0]
        padded[tuple(map(slice, x.shape))] = x
        return padded


class Shapes:
    """An Engine's padding with its check, or else its warning about many shapes."""

    def __init__(self, padding: Padding | None, weight_fn: Callable[..., PyTree] | None) -> None:
        if padding is not None and not isinstance(padding, Padding):
            raise TypeError(f"padding must be a Padding, got {arguments.describe(padding)}.")
        if padding is not None and weight_fn is None:
            raise ValueError("padding needs a weight_fn, which must count what is filled in as 0.")
        self.padding, self.weight_fn = padding, weight_fn
        self.checked_axes: set[int] = set()
        self.seen: dict[object, set[str]] = {}
        self.has_warned = False

    def padded(self, batch: PyTree) -> PyTree:
        if self.padding is None or self.weight_fn is None:
            return batch
        padded = self.padding(batch)
        pairs = list(zip(jax.tree.leaves(batch), jax.tree.leaves(padded)))
        grown = {i for x, y in pairs for i in range(np.ndim(x)) if x.shape[i] != y.shape[i]}
        is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x, _ in pairs)
        if grown - self.checked_axes and not is_abstract:
            before, after = (float(self.weight_fn(x)) for x in (batch, padded))
            if not np.isclose(before, after, rtol=1e-6):
                raise ValueError(
                    f"Padding changed a batch's weight from {before:g} to {after:g}, so it would "
                    "change the update. Fill with values that weight_fn and the loss ignore."
                )
            self.checked_axes |= grown
        return padded

    def note(self, batch: PyTree, *, is_backward: bool) -> None:
        """Called while a program is traced, which happens once for each shape."""
        shapes = self.seen.setdefault((is_backward, jax.tree.structure(batch)), set())
        shapes.add(str(jax.tree.map(np.shape, batch)))
        if len(shapes) > _SHAPES_WITHOUT_WARNING and self.padding is None and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"The batches have come in {len(shapes)} shapes, and the step is compiled for "
                "each, which is slow. Pad them to a few lengths and a full last batch, for example "
                "with Engine(..., padding=jaxaccum.Padding(fill, lengths=[128, 256], rows=8)).",
                stacklevel=2,
            )
