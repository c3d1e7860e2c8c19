"""The `run` of a checkpoint's manifest: how far `fit` had come."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxaccum.base.totals import Mean, is_mean
from jaxaccum.checkpoints.format import Json
from jaxaccum.data import loader_state
from jaxaccum.data.position import Anchor, Fingerprint, Position
from jaxaccum.engine.figures import Tally
from jaxaccum.engine.hooks import Hook, watched_by
from jaxaccum.fit.progress import Best, Progress


def as_json(progress: Progress, position: Position, hooks: Sequence[Hook[Any]]) -> Json:
    """A copy, which the run does not change while it is written."""
    anchor = None
    if position.anchor is not None:
        with contextlib.suppress(TypeError):  # Without its state, the loader is read again.
            anchor = position.anchor._replace(state=loader_state.as_json(position.anchor.state))
    return {
        "epoch": position.epoch,
        "batches": position.batches,
        "rows": position.rows,
        "marks": [[row, *mark] for row, mark in position.marks.items()],
        "anchor": anchor and anchor._asdict(),
        "updates": progress.updates,
        "evaluated_at": progress.evaluated_at,
        "last_evaluated_at": progress.last_evaluated_at,
        "best": progress.best and progress.best._asdict(),
        "watched": list(map(watched_by, hooks)),
        "history": {name: copy.copy(column) for name, column in progress.history.items()},
        "open_window": [_tally_as_json(tally) for tally in jax.device_get(progress.open_window)],
    }


def from_json(run: Json) -> tuple[Progress, Position]:
    if run is None:  # From save_checkpoint.
        return Progress(), Position()
    run = run if "rows" in run else _from_version_1(run)
    progress = Progress(
        updates=run["updates"],
        evaluated_at=run["evaluated_at"],
        last_evaluated_at=run["last_evaluated_at"],
        best=run["best"] and Best(**run["best"]),
        history=run["history"],
        open_window=[_tally_from_json(tally) for tally in run.get("open_window", [])],
    )
    anchor = run["anchor"] and Anchor(**run["anchor"])
    if anchor is not None:
        try:
            anchor = anchor._replace(state=loader_state.from_json(anchor.state))
        except KeyError:  # It holds tensors, and this program has not imported PyTorch.
            anchor = None
    marks = {row: Fingerprint(*mark) for row, *mark in run["marks"]}
    return progress, Position(run["epoch"], run["batches"], run["rows"], marks, anchor)


def _tally_as_json(tally: Tally) -> Json:
    def plain(total: Mean | np.ndarray) -> Json:
        if isinstance(total, Mean):
            return {"total": plain(total.total), "count": plain(total.count)}
        return total.tolist()

    return jax.tree.map(plain, tally._asdict(), is_leaf=is_mean)


def _tally_from_json(stored: Json) -> Tally:
    def total(plain: Json) -> Any:
        if isinstance(plain, dict):
            return Mean(total(plain["total"]), total(plain["count"]))
        return np.asarray(plain)

    return Tally(**{kind: {name: total(x) for name, x in stored[kind].items()} for kind in stored})


def _from_version_1(run: Json) -> Json:
    rows = None if run["batches"] else 0
    added: Json = {"rows": rows, "marks": [], "anchor": None, "best": None}
    return {**run, **added, "last_evaluated_at": run["evaluated_at"]}
