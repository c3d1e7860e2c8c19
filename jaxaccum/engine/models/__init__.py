"""One pure interface to plain functions and to NNX, Linen and Equinox models."""

import importlib

from jaxaccum.base import arguments
from jaxaccum.engine.models.function import FunctionModel
from jaxaccum.engine.models.modes import Modes

# For each library, the module here that adapts its models. It is imported only when it is needed.
_ADAPTERS = {"flax.nnx": "nnx", "flax.linen": "linen", "equinox": "equinox"}


def adapt(model: object, modes: Modes) -> FunctionModel:
    for library, adapter in _ADAPTERS.items():
        if arguments.is_from(model, library, "Module"):
            return importlib.import_module(f"{__name__}.{adapter}").Model(model, modes)
    if isinstance(model, type) or not callable(model):
        raise TypeError(
            "model must be a function model(params, *inputs), or an instance of an NNX, Linen or "
            f"Equinox module, got {arguments.describe(model)}."
        )
    return FunctionModel(model, modes)
