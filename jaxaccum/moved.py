"""Where classes used to be. A pickle names the module of its class, and looks for it there."""

import importlib
import sys
import types

# For each module that is gone, the present modules of the classes that it had.
_MOVED = {
    "gradients.equivalence": {"Equivalence": "diagnostics.equivalence"},
    "training": {},
    "training.cell": {"AccumulationCell": "adapters.cell"},
    "training.checkpoints": {"CheckpointError": "checkpoints.errors"},
    "training.data": {"Windows": "data.windows"},
    "training.engine": {"Engine": "fit.engine"},
    "training.hooks": dict.fromkeys(("Hook", "EMA", "EarlyStopping"), "engine.hooks"),
    "training.memory": {"Memory": "engine.memory"},
    "training.padding": {"Padding": "data.padding"},
    "training.programs": {"Pending": "engine.state"},
    "training.state": dict.fromkeys(("EngineState", "Pending"), "engine.state"),
    "training.train_state": {"TrainState": "adapters.train_state"},
}


class _OldModule(types.ModuleType):
    """Imports a class only when it is asked for, since some need Flax."""

    def __getattr__(self, name: str) -> type:
        homes = _MOVED[self.__name__.removeprefix("jaxaccum.")]
        if name not in homes:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"jaxaccum.{homes[name]}"), name)


sys.modules.update({f"jaxaccum.{old}": _OldModule(f"jaxaccum.{old}") for old in _MOVED})
