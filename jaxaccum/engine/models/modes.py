"""Training and inference modes: how a model is told, and which layers are left as they are."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence

import optax

from jaxaccum.engine.frozen import Freezing, Layer


def mode_flags(training: bool) -> dict[str, bool]:
    """The names under which models ask whether they are training."""
    evaluating = dict.fromkeys(("deterministic", "use_running_average", "inference"), not training)
    return {"train": training, "training": training, "is_training": training, **evaluating}


@dataclasses.dataclass(frozen=True)
class Modes:
    switches: bool
    freezing: Freezing

    def keywords(
        self, fn: Callable[..., object], positional: int, training: bool, **keys: object
    ) -> dict[str, object]:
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

    def staying_in_inference(self, layers: Sequence[Layer], params: optax.Params) -> set[str]:
        """Of the layers that training mode would take out of inference, those that are frozen."""
        staying = self.freezing.covered(layers, params) if layers else set()
        if moving := [x.path for x in layers if x.is_normalisation and x.path not in staying]:
            raise ValueError(
                f"The layer {moving[0]!r} was given in inference mode, and training would switch "
                "it and move its statistics. To keep it as it is, put it under frozen=, or pass "
                "switch_modes=False. To train it, give the model in training mode, as after "
                "model.train()."
            )
        return staying
