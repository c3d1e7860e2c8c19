"""Finding a saved position again, in a loader that may have changed since."""

import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxaccum.data import loader_state
from jaxaccum.data.batch import Batch, as_arrays
from jaxaccum.data.loader_state import Reading
from jaxaccum.data.position import Anchor, Position, contradicts
from jaxaccum.parallel.batches import count_rows


class Found(NamedTuple):
    """A reading, and how many batches and rows of the epoch lie before its next batch."""

    reading: Reading
    batches: int
    rows: int
    read_ahead: tuple[Batch, ...] = ()  # Comes before the reading's own batches.


def seek(loader: Iterable[object], position: Position) -> Found:
    """Goes to `position`, and warns if the run will not go on exactly as it would have."""
    anchor, start = position.anchor, None
    # Workers that live on would begin every later epoch at the restored place too.
    if anchor is not None and not getattr(loader, "persistent_workers", False):
        start = loader_state.start_of(loader)
        can_go_back = start is not None or not isinstance(loader, Iterator)
        if can_go_back and (found := _from_anchor(loader, anchor, position)):
            return found
    reading = Reading(loader, start)
    if position.rows is None:
        return _by_batches(reading, position)
    return _by_rows(reading, position, position.rows, is_iterator=isinstance(loader, Iterator))


def _from_anchor(loader: Iterable[object], anchor: Anchor, position: Position) -> Found | None:
    """The loader restores itself to the start of the last window, which is then read again.

    That shows whether its state still means the same: grain's, for one, counts batches of any size.
    """
    rows, expected = anchor.rows, position.batches - anchor.batches
    try:
        reading = Reading(loader, anchor.state)
        for batch in map(as_arrays, itertools.islice(reading, expected)):
            if contradicts(position.marks, batch, rows):
                return None
            rows += count_rows(batch)
    except Exception:  # Each library refuses another loader's state in its own way.
        return None
    return Found(reading, position.batches, rows) if rows == position.rows else None


def _by_batches(reading: Reading, position: Position) -> Found:
    lengths = [count_rows(as_arrays(x)) for x in itertools.islice(reading, position.batches)]
    if len(lengths) < position.batches:
        raise _too_short(position, len(lengths))
    return Found(reading, len(lengths), sum(lengths))


def _by_rows(reading: Reading, position: Position, wanted: int, *, is_iterator: bool) -> Found:
    batches, rows, differs = 0, 0, False
    read_ahead: tuple[Batch, ...] = ()
    while rows < wanted:
        if (batch := as_arrays(next(reading, None))) is None:
            raise _too_short(position, batches)
        differs = differs or contradicts(position.marks, batch, rows)
        if differs and is_iterator and not batches:
            _warn_not_exact(
                "the iterator does not begin with the run's first rows. It has been read from "
                "before, or holds other data, so it goes on from where it stands"
            )
            return Found(reading, position.batches, wanted, (batch,))
        if rows + count_rows(batch) > wanted:
            _warn_not_exact(
                f"no batch begins at row {wanted} of epoch {position.epoch}, where the run "
                f"stopped. So {wanted - rows} rows, {rows} to {wanted - 1}, are repeated, and "
                "none is skipped"
            )
            read_ahead = (batch,)
            break
        batches, rows = batches + 1, rows + count_rows(batch)
    if differs:
        warn_of_other_data()
    return Found(reading, batches, rows, read_ahead)


def warn_of_other_data() -> None:
    _warn_not_exact(
        "the loader gives other rows, or another order, than before the checkpoint. Some rows may "
        "be repeated and others skipped. To shuffle, pass a function of the epoch as the loader, "
        "and seed it with that number"
    )


def _warn_not_exact(reason: str) -> None:
    warnings.warn(f"The resumed run is not exact: {reason}.", stacklevel=2)


def _too_short(position: Position, found: int) -> ValueError:
    return ValueError(
        f"The checkpoint was saved after batch {position.batches} of epoch {position.epoch}, but "
        f"the loader now has only {found}, with fewer rows. Resume with the same data, or use a "
        "new checkpoint_dir."
    )
