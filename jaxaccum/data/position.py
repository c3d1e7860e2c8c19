"""A place in an epoch's data, and the fingerprints that tell whether it is still the same data."""

import dataclasses
import zlib
from typing import NamedTuple

import jax
import numpy as np

from jaxaccum.base import trees
from jaxaccum.data.batch import Batch
from jaxaccum.data.shuffling import Shuffling
from jaxaccum.parallel.batches import count_rows

_MARKED_ROWS = 8


class Trace(NamedTuple):
    """What a fingerprint has of one array's row. Its edges are what padding would be made of."""

    shape: list[int]
    crc32: int
    first: str
    last: str

    @classmethod
    def of(cls, row: np.ndarray) -> "Trace":
        edges = (x.tobytes().hex() for x in (row.ravel()[:1], row.ravel()[-1:]))
        return cls(list(row.shape), zlib.crc32(row.tobytes()), *edges)

    def matches(self, row: np.ndarray) -> bool:
        """Whether it is this row, which another batch may have padded further or less far."""
        if list(row.shape) == self.shape:
            return zlib.crc32(row.tobytes()) == self.crc32
        if row.ndim != len(self.shape) or len(self.last) != 2 * row.itemsize:
            return False
        common = np.minimum(row.shape, self.shape)
        at_start = tuple(slice(size) for size in common)
        at_end = tuple(slice(-size, None) for size in common)
        for shared, edge in (at_start, self.last), (at_end, self.first):
            refitted = np.full(self.shape, np.frombuffer(bytes.fromhex(edge), row.dtype)[0])
            if row.size:
                refitted[shared] = row[shared]
            if zlib.crc32(refitted.tobytes()) == self.crc32:
                return True
        return False


Fingerprint = list[Trace]  # Of one row.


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
    marks: dict[int, Fingerprint] = dataclasses.field(default_factory=dict)  # By the row's number.
    anchor: Anchor | None = None
    shuffling: Shuffling = dataclasses.field(default_factory=Shuffling)


def first_marks(batch: Batch) -> dict[int, Fingerprint]:
    return {row: fingerprint(batch, row) for row in range(min(count_rows(batch), _MARKED_ROWS))}


def last_marks(batch: Batch, end: int) -> dict[int, Fingerprint]:
    """The marks of a batch that ends before row `end` of its epoch."""
    rows = count_rows(batch)
    marked = range(max(rows - _MARKED_ROWS, 0), rows)
    return {end - rows + row: fingerprint(batch, row) for row in marked}


def contradicts(marks: dict[int, Fingerprint], batch: Batch, start: int) -> bool:
    """Whether a batch that begins at row `start` differs from any mark within it."""

    def matches(mark: Fingerprint, parts: list[np.ndarray]) -> bool:
        return len(mark) == len(parts) and all(map(Trace.matches, mark, parts))

    within = [row for row in marks if 0 <= row - start < count_rows(batch)]
    return not all(matches(marks[row], _parts_of(batch, row - start)) for row in within)


def fingerprint(batch: Batch, row: int) -> Fingerprint:
    return list(map(Trace.of, _parts_of(batch, row)))


def _parts_of(batch: Batch, row: int) -> list[np.ndarray]:
    rows = count_rows(batch)
    # Keys and arrays that span processes cannot be read here.
    readable = filter(trees.is_visible, filter(trees.is_numeric, jax.tree.leaves(batch)))
    return [np.asarray(x)[row, ...] for x in readable if np.shape(x)[:1] == (rows,)]


def of_first_rows(marks: dict[int, Fingerprint]) -> dict[int, Fingerprint]:
    return {row: mark for row, mark in marks.items() if row < _MARKED_ROWS}
