"""What an Engine was given, as its functions take it."""

import dataclasses
from typing import Any

import numpy as np

from jaxaccum.core.update import Update
from jaxaccum.engine.figures import Finish
from jaxaccum.engine.frozen import Freezing
from jaxaccum.engine.hooks import Hook
from jaxaccum.engine.models.function import FunctionModel
from jaxaccum.engine.scoring import ByCriterion


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Setup:
    tx: Update
    model: FunctionModel[Any]
    freezing: Freezing
    scoring: ByCriterion
    hooks: tuple[Hook[Any], ...]
    half_dtype: np.dtype | None
    rows_at_a_time: int | None  # On one replica.
    coupled: bool
    train_metrics: bool
    finish_metrics: Finish | None
