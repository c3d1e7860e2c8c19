"""Where an equation stands: in which named scopes, and at which line of the user's code."""

import functools
import pathlib
from collections.abc import Iterable

from jaxaccum.base.compat import Equation

FULL_PRECISION = "jaxaccum_full_precision"
HEAD = "jaxaccum_head"  # The products of `linear_cross_entropy`.
AUTOCAST = "jaxaccum_autocast"  # Of two nested autocasts, the inner one decides.
BACKWARD = "transpose("  # JAX's own mark on a backward pass.

_LIBRARIES = {"jax", "jaxaccum", "optax", "flax", "equinox", "keras"}


def is_in(scope: str, eqn: Equation) -> bool:
    return scope in str(eqn.source_info.name_stack)


def calls_to(eqn: Equation) -> list[tuple[str, int]]:
    """The files and lines of the calls that made `eqn`, the innermost first."""
    traceback = eqn.source_info.traceback
    return [(frame.file_name, frame.line_num) for frame in traceback.frames] if traceback else []


def line_of(eqn: Equation) -> str | None:
    return users_line(calls_to(eqn))


def users_line(calls: Iterable[tuple[str, int]]) -> str | None:
    """The first of these files and lines that is outside the libraries, as `file:line`."""
    return next((f"{file}:{line}" for file, line in calls if not is_in_library(file)), None)


@functools.cache
def is_in_library(file: str) -> bool:
    """Whether the file is in one of the packages through which a user's step is traced."""
    packages = (x for x in pathlib.Path(file).parents if (x / "__init__.py").exists())
    return any(package.name in _LIBRARIES for package in packages)
