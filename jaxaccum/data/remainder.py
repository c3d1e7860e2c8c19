"""The rule for the batches that do not fill an epoch's last window, for `windows` and for `fit`.

`"flush"` closes a short window with them, `"drop"` leaves them out, and `"carry"` lets the next
epoch fill it.
"""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

REMAINDERS = ("flush", "drop", "carry")
Item = TypeVar("Item")


class Epoch(Generic[Item]):
    """One epoch's batches. It reads only as far ahead as the rule needs."""

    def __init__(self, batches: Iterator[Item], remainder: str, ahead: Iterable[Item] = ()) -> None:
        self.unread, self.remainder = batches, remainder
        self.ahead = collections.deque(ahead)

    def has_next(self, opens: int | None) -> bool:
        """Whether to go on with `ahead[0]`. `opens` is the length of the window it would open."""
        return self._has(opens if opens and self.remainder == "drop" else 1)

    def flushes(self) -> bool:
        """Whether an open window has to close now."""
        return self.remainder == "flush" and not self._has(1)

    def _has(self, count: int) -> bool:
        self.ahead.extend(itertools.islice(self.unread, max(count - len(self.ahead), 0)))
        return len(self.ahead) >= count


def count_updates(lengths: Iterable[int], steps: int | Callable[[int], int], remainder: str) -> int:
    """The windows that close in epochs of these lengths. `steps` may depend on the updates."""
    updates, waiting = 0, 0
    for length in lengths:
        waiting += length
        if callable(steps):
            while waiting >= (window := steps(updates)):
                updates, waiting = updates + 1, waiting - window
        else:
            full, waiting = divmod(waiting, steps)
            updates += full
        if remainder == "flush" and waiting:
            updates += 1
        if remainder != "carry":
            waiting = 0
    return updates
