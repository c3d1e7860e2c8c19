"""Where pickles find our classes. A pickle names the module of its class, and looks for it there.

Every stored class now names `jaxaccum` itself, so that a file can move without adding to this list.
"""

import sys
import types

# The modules that earlier pickles name, and that are gone.
_GONE = (
    *("checkpoints.errors", "core.report", "core.update", "diagnostics.temporaries"),
    *("gradients.equivalence", "precision", "precision.bfloat16", "training", "training.cell"),
    *("training.checkpoints", "training.data", "training.engine", "training.hooks"),
    *("training.memory", "training.padding", "training.programs", "training.state"),
    *("training.train_state", "fit", "fit.engine"),
)


class _GoneModule(types.ModuleType):
    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(sys.modules["jaxaccum"], name)


sys.modules.update({f"jaxaccum.{name}": _GoneModule(f"jaxaccum.{name}") for name in _GONE})
