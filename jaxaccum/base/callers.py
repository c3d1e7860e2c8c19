"""Which of the calls that led to some work was the user's own."""

import pathlib
from collections.abc import Iterable

_LIBRARIES = {"jax", "jaxaccum", "optax", "flax", "equinox"}


def users_line(calls: Iterable[tuple[str, int]]) -> str | None:
    """The first of these files and lines that is outside the libraries, as `file:line`."""
    return next((f"{file}:{line}" for file, line in calls if not _is_in_library(file)), None)


def _is_in_library(file: str) -> bool:
    """Whether the file is in one of the packages through which a user's step is traced."""
    packages = (x for x in pathlib.Path(file).parents if (x / "__init__.py").exists())
    return any(package.name in _LIBRARIES for package in packages)
