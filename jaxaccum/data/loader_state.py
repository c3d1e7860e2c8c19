"""Loaders that can save their own position: grain's, torchdata's and those of `datasets`."""

import base64
import copy
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxaccum.base.arguments import is_from
from jaxaccum.checkpoints.format import Json


class Reading:
    """One pass over a loader, from its start or from a state that `state` gave."""

    def __init__(self, loader: Iterable[object], state: object = None) -> None:
        self.loader: Any = loader  # Each library has its own methods for a state.
        if state is not None and hasattr(loader, "load_state_dict"):
            loader.load_state_dict(state)
        self.iterator: Any = iter(loader)
        if state is not None and not hasattr(loader, "load_state_dict"):
            self.iterator.set_state(state)  # type: ignore[attr-defined]
        self.was_restored = state is not None

    def __iter__(self) -> Iterator[object]:
        return self

    def __next__(self) -> object:
        try:
            return next(self.iterator)
        finally:
            if self.was_restored:
                self._forget_the_restored_start()

    def state(self) -> object:
        """The loader's own state, or None if it has none."""
        if hasattr(self.loader, "state_dict") and hasattr(self.loader, "load_state_dict"):
            return copy.deepcopy(self.loader.state_dict())
        if hasattr(self.iterator, "get_state") and hasattr(self.iterator, "set_state"):
            return copy.deepcopy(self.iterator.get_state())
        return None

    def _forget_the_restored_start(self) -> None:
        """A Hugging Face dataset would begin every later epoch at the restored place too."""
        self.was_restored = False
        for dataset in _hugging_face_datasets(self.loader):
            dataset.load_state_dict({})


def start_of(loader: Iterable[object]) -> object:
    """The state that takes a loader back to where it now begins, if it needs one and has one."""
    # Such a dataset starts again by itself, and its state is that of its last pass.
    return None if _hugging_face_datasets(loader) else Reading(loader).state()


def _hugging_face_datasets(loader: object) -> list[Any]:
    sources = loader, getattr(loader, "dataset", None)
    return [x for x in sources if is_from(x, "datasets", "IterableDataset")]


def as_json(state: Any) -> Json:
    """Raises TypeError for anything but plain data. A pickle could run code when it is read."""
    if state is None or type(state) in (bool, int, float, str):
        return state
    if type(state) is list:
        return [as_json(x) for x in state]
    if type(state) is tuple:
        return {"tuple": [as_json(x) for x in state]}
    if isinstance(state, dict):
        return {"dict": [[as_json(key), as_json(x)] for key, x in state.items()]}
    if isinstance(state, bytes):
        return {"bytes": base64.b64encode(state).decode()}
    if isinstance(state, np.generic):
        return as_json(state.item())
    if isinstance(state, np.ndarray) and state.dtype.kind in "biuf":
        return {"array": [state.dtype.name, list(state.shape), as_json(state.tobytes())]}
    if is_from(state, "torch", "Tensor"):
        return {"tensor": as_json(state.numpy())}
    raise TypeError(f"A loader's state holds a {type(state).__name__}.")


def from_json(stored: Json) -> Any:
    match stored:
        case list():
            return [from_json(x) for x in stored]
        case {"tuple": items}:
            return tuple(from_json(items))
        case {"dict": pairs}:
            return dict(from_json(pairs))
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"array": [dtype, shape, data]}:
            return np.frombuffer(from_json(data), dtype).reshape(shape).copy()
        case {"tensor": array}:
            return sys.modules["torch"].from_numpy(from_json(array))
    return stored
