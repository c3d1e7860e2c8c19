"""What `recompute` has decided for the large arrays of a function."""

import dataclasses
import os
from collections.abc import Iterable
from typing import NamedTuple

import jax

from jaxaccum.base.compat import Equation
from jaxaccum.jaxpr import scopes
from jaxaccum.jaxpr.graph import bytes_of


class Decision(NamedTuple):
    size: int  # Of the whole array, in bytes.
    dtype: str  # As XLA names it, such as "f32".
    shape: tuple[int, ...]
    line: str | None  # The user's `file:line`.
    reason: str

    @classmethod
    def about(cls, eqn: Equation, reason: str) -> "Decision":
        array = eqn.outvars[0]
        dtype = array.aval.str_short(short_dtypes=True).partition("[")[0]
        return cls(bytes_of(array), dtype, array.aval.shape, scopes.line_of(eqn), reason)

    def __str__(self) -> str:
        return f"{described(*self[:4])}: {self.reason}"


@jax.tree_util.register_static  # So that a traced body can return it.
@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `recompute` does with a function's large arrays. Print it to see a table.

    Each array has a `size` in bytes, a `dtype`, a `shape`, your `line` and a `reason`. One entry
    stands for all layers that the same line makes.

    Attributes:
        attention: The scores that were taken for attention.
        tiled: The other arrays that exist only a tile at a time.
        whole: Those that could not be cut.
    """

    attention: tuple[Decision, ...] = ()
    tiled: tuple[Decision, ...] = ()
    whole: tuple[Decision, ...] = ()

    @classmethod
    def of(cls, parts: list["Explanation"]) -> "Explanation":
        """With one array for each line and reason, the largest first."""

        def merged(found: Iterable[Decision]) -> tuple[Decision, ...]:
            largest = {(x.line, x.reason): x for x in sorted(found, key=lambda x: x.size)}
            return tuple(sorted(largest.values(), key=lambda x: -x.size))

        names = (field.name for field in dataclasses.fields(cls))
        return cls(*(merged(x for part in parts for x in getattr(part, name)) for name in names))

    def __str__(self) -> str:
        kinds = {"Taken for attention:": self.attention, "Tiled:": self.tiled, "Whole:": self.whole}
        lines = [str(x) for title, found in kinds.items() if found for x in (title, *found)]
        return "\n".join(lines) or "No array is large enough to be cut."


def described(size: int, dtype: str, shape: tuple[int, ...], line: str | None) -> str:
    """An array, as a row of a table."""
    kind = f"{dtype}{list(shape)}"
    return f"  {kind:<24}{readable(size):>14}  {os.path.basename(line or '')}".rstrip()


def readable(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.2f} MiB"
