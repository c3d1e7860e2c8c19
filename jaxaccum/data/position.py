"""A place in an epoch's data, and the fingerprints that tell whether it is still the same data."""

import dataclasses
import zlib
from typing import NamedTuple

import jax
import numpy as np

from jaxaccum.base import trees
from jaxaccum.data.batch import Batch
from jaxaccum.parallel.batches import count_rows

_MARKED_ROWS = 8


class Fingerprint(NamedTuple):
    """Checksums of one row."""

    shapes: int
    values: int
    first_values: int  # These stay the same when another batch pads the row to another length.

    def matches(self, other: "Fingerprint") -> bool:
        if self.shapes == other.shapes:
            return self.values == other.values
        return self.first_values == other.first_values


class Anchor(NamedTuple):
    """A state that the loader gave of itself, after so many batches and rows of the epoch."""

    batches: int
    rows: int
    state: object


@dataclasses.dataclass
class Position:
    epoch: int = 0
    batches: int = 0
    rows: int | None = 0  # None in a run from format version 1, which counted only batches.
    # By the row's number in its epoch. Until an epoch has begun, those of the one before.
    marks: dict[int, Fingerprint] = dataclasses.field(default_factory=dict)
    anchor: Anchor | None = None


def first_marks(batch: Batch) -> dict[int, Fingerprint]:
    return {row: fingerprint(batch, row) for row in range(min(count_rows(batch), _MARKED_ROWS))}


def last_marks(batch: Batch, end: int) -> dict[int, Fingerprint]:
    """The marks of a batch that ends before row `end` of its epoch."""
    rows = count_rows(batch)
    marked = range(max(rows - _MARKED_ROWS, 0), rows)
    return {end - rows + row: fingerprint(batch, row) for row in marked}


def contradicts(marks: dict[int, Fingerprint], batch: Batch, start: int) -> bool:
    """Whether a batch that begins at row `start` differs from any mark within it."""
    within = range(start, start + count_rows(batch))
    return any(
        not mark.matches(fingerprint(batch, row - start))
        for row, mark in marks.items()
        if row in within
    )


def fingerprint(batch: Batch, row: int) -> Fingerprint:
    rows = count_rows(batch)
    # Keys and arrays that span processes cannot be read here.
    numeric = filter(trees.is_numeric, jax.tree.leaves(batch))
    readable = (x for x in numeric if getattr(x, "is_fully_addressable", True))
    parts = [np.asarray(x)[row] for x in readable if np.shape(x)[:1] == (rows,)]
    return Fingerprint(
        shapes=zlib.crc32(repr([part.shape for part in parts]).encode()),
        values=zlib.crc32(b"".join(part.tobytes() for part in parts)),
        first_values=zlib.crc32(b"".join(part.ravel()[:3].tobytes() for part in parts)),
    )


def of_first_rows(marks: dict[int, Fingerprint]) -> dict[int, Fingerprint]:
    return {row: mark for row, mark in marks.items() if row < _MARKED_ROWS}
