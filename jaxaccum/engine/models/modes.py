"""Training and inference modes: how a model is told, and which layers are left as they are."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jaxaccum.base.trees import PyTree
from jaxaccum.engine.frozen import Frozen, covers_layer


def mode_flags(training: bool) -> dict[str, bool]:
    """The names under which models ask whether they are training."""
    evaluating = dict.fromkeys(("deterministic", "use_running_average", "inference"), not training)
    return {"train": training, "training": training, "is_training": training, **evaluating}


class Layer(NamedTuple):
    path: str
    is_normalisation: bool


@dataclasses.dataclass
class Modes:
    switches: bool
    frozen: Frozen
    has_warned: bool = False

    def keywords(
        self, fn: Callable[..., PyTree], positional: int, training: bool, **keys: PyTree
    ) -> dict[str, PyTree]:
        """The mode and the `keys`, as far as `fn` names them after so many positional arguments."""
        try:
            parameters = list(inspect.signature(fn).parameters.values())
        except ValueError:  # A built-in function.
            return {}
        flags, keywords = mode_flags(training), {}
        for index, parameter in enumerate(parameters):
            name, kind = parameter.name, parameter.kind
            is_open = kind == parameter.POSITIONAL_OR_KEYWORD and index >= positional
            if not is_open and kind != parameter.KEYWORD_ONLY:
                continue
            if name in keys:
                keywords[name] = keys[name]
            elif name in flags and (self.switches or parameter.default is parameter.empty):
                keywords[name] = flags[name]
        return keywords

    def staying_in_inference(self, layers: Iterable[Layer], params: PyTree) -> set[str]:
        """Of the layers that training mode would take out of inference, those that are frozen."""
        staying = set()
        for path, is_normalisation in layers:
            if covers_layer(params, self.frozen, path, has_statistics=is_normalisation):
                staying.add(path)
            elif is_normalisation and not self.has_warned:
                self.has_warned = True
                warnings.warn(
                    f"The layer {path!r} was given in inference mode, but the Engine switches it "
                    "to training, so its statistics will move. To keep it as it is, put it under "
                    "frozen=, or pass switch_modes=False.",
                    stacklevel=2,
                )
        return staying
