"""Bringing a loader that shuffles by itself to the order that it has in some epoch.

One with `set_epoch` is told the epoch. The random generators that it draws from are set back to
where they stood. For what else it may remember, such as a list that it shuffles in place, it is
taken through the earlier epochs again.
"""

import collections
import contextlib
import dataclasses
import functools
import inspect
import random
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxaccum.base.arguments import is_from

_PARTS = "batch_sampler", "sampler", "dataset"  # Of a PyTorch DataLoader, and of its like.


@dataclasses.dataclass(frozen=True)
class Shuffling:
    """What a checkpoint knows of how the loader orders its epochs."""

    # Of those that the loader draws from, the states at the start of the present epoch.
    generators: dict[str, Any] = dataclasses.field(default_factory=dict)
    opening: int | None = None  # A checksum of the first batches of the epoch before.
    varies: bool | None = None  # Whether two epochs have differed. None before there were two.

    def after_epoch(self, generators: dict[str, Any], opening: int | None) -> "Shuffling":
        is_known = opening is not None and self.opening is not None
        varies = self.varies or (opening != self.opening if is_known else self.varies)
        return Shuffling(generators, self.opening if opening is None else opening, varies)


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def generator_states(loader: object) -> dict[str, Any]:
    return {name: generator.get_state() for name, generator in _generators(loader).items()}


def moved(before: dict[str, Any], after: dict[str, Any]) -> set[str]:
    """The names of the generators that have been drawn from between two `generator_states`."""

    def are_equal(a: Any, b: Any) -> bool:
        if isinstance(a, dict):
            return all(are_equal(a[key], b[key]) for key in a)
        return bool(np.array_equal(a, b)) if hasattr(a, "shape") else a == b

    return {name for name in before.keys() & after if not are_equal(before[name], after[name])}


def wind_to(epoch: int, loader: Any, shuffling: Shuffling) -> None:
    """Makes the loader's next pass the one that it made, or would have made, in that epoch."""
    if shuffling.varies is not False and id(loader) not in _seen:
        for _ in range(epoch):
            collections.deque(_cheapest_pass(loader), maxlen=0)
    if epoch and getattr(loader, "persistent_workers", False):
        iter(loader)  # Starting the workers draws a number, which only the first epoch did.
    for name, generator in _generators(loader).items():
        if name in shuffling.generators:
            generator.set_state(shuffling.generators[name])


def _cheapest_pass(loader: Any) -> Iterable[object]:
    """What to read so that the loader moves on by an epoch. Most loaders need nothing."""
    is_function = callable(loader) and not hasattr(loader, "__iter__")
    is_grains = any(
        is_from(loader, "grain", x) for x in ("MapDataset", "IterDataset", "DataLoader")
    )
    if is_function or is_grains or isinstance(loader, Sequence | Iterator) or _listeners(loader):
        return ()
    if not is_from(loader, "torch.utils.data", "DataLoader"):
        return loader
    if is_from(loader.dataset, "torch.utils.data", "IterableDataset"):
        return loader
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


class _Told(NamedTuple):
    offset: int
    epoch: int


# By their ids, the loaders that this process has trained on, and the parts that were told an epoch.
_seen: dict[int, _Told | None] = {}


def begin(epoch: int, loader: object) -> None:
    """Calls each `set_epoch`. An epoch that the user has set is where the count starts."""
    for part in _listeners(loader):
        present = getattr(part, "epoch", None)
        last = _seen.get(id(part))
        offset = present if isinstance(present, int) else 0
        if last is not None and last.epoch == present:
            offset = last.offset
        part.set_epoch(offset + epoch)
        _remember(part, _Told(offset, offset + epoch))
    if id(loader) not in _seen:
        _remember(loader, None)


def _remember(part: object, told: _Told | None) -> None:
    with contextlib.suppress(TypeError):  # A list has no weak references, and needs no memory.
        if id(part) not in _seen:
            weakref.finalize(part, _seen.pop, id(part))
        _seen[id(part)] = told


def _listeners(loader: object) -> list[Any]:
    """The outermost parts of a loader that have a `set_epoch`."""
    if hasattr(loader, "set_epoch"):
        return [loader]
    parts = (getattr(loader, "__dict__", {}).get(name) for name in _PARTS)
    return list({id(x): x for part in parts if part is not None for x in _listeners(part)}.values())


def _generators(loader: object) -> dict[str, _Generator]:
    """The global generators, and those that the loader or one of its parts holds."""
    found = {
        "random": _Generator(random.getstate, random.setstate),
        "numpy": _Generator(lambda: np.random.get_state(legacy=False), np.random.set_state),
    }
    if torch := sys.modules.get("torch"):
        found["torch"] = _Generator(torch.get_rng_state, torch.set_rng_state)
    for name, x in _held_by(loader, ""):
        if isinstance(x, np.random.Generator):
            set_state = functools.partial(setattr, x.bit_generator, "state")
            found[name] = _Generator(
                functools.partial(getattr, x.bit_generator, "state"), set_state
            )
        elif isinstance(x, np.random.RandomState):
            found[name] = _Generator(functools.partial(x.get_state, legacy=False), x.set_state)
        elif type(x) is random.Random:
            found[name] = _Generator(x.getstate, x.setstate)
        elif is_from(x, "torch", "Generator"):
            found[name] = _Generator(x.get_state, x.set_state)
    return found


def _held_by(holder: object, path: str) -> Iterator[tuple[str, Any]]:
    fields = dict(getattr(holder, "__dict__", {}))
    if inspect.isfunction(holder):
        with contextlib.suppress(ValueError):  # One of its variables may have no value yet.
            variables = inspect.getclosurevars(holder)
            fields = {**variables.globals, **variables.nonlocals}
    for name, x in fields.items():
        yield f"{path}.{name}", x
        if name in (*_PARTS, "collate_fn") and path.count(".") < 3:
            yield from _held_by(x, f"{path}.{name}")
