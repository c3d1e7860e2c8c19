"""The `run` of a checkpoint's manifest: how far `fit` had come."""

import contextlib
from typing import Any

import jax
import numpy as np

from jaxaccum.base.totals import Mean, is_mean
from jaxaccum.checkpoints.format import Json
from jaxaccum.data import loader_state
from jaxaccum.data.position import Anchor, Position, Trace
from jaxaccum.data.shuffling import Shuffling
from jaxaccum.engine.figures import Tally
from jaxaccum.fit.packed_history import Packer, unpacked
from jaxaccum.fit.progress import Best, Progress


def as_json(progress: Progress, position: Position, packer: Packer) -> Json:
    """A copy, which the run does not change while it is written."""
    anchor = None
    if position.anchor is not None:
        with contextlib.suppress(TypeError):  # Without its state, the loader is read again.
            anchor = position.anchor._replace(state=loader_state.as_json(position.anchor.state))
    generators = {
        name: loader_state.as_json(x) for name, x in position.shuffling.generators.items()
    }
    return {
        "epoch": position.epoch,
        "batches": position.batches,
        "rows": position.rows,
        "marks": list(position.marks.items()),
        "anchor": anchor and anchor._asdict(),
        "shuffling": {**vars(position.shuffling), "generators": generators},
        "updates": progress.updates,
        "evaluated_at": progress.evaluated_at,
        "last_evaluated_at": progress.last_evaluated_at,
        "best": progress.best and progress.best._asdict(),
        "history": packer.packed(progress.history),
        "open_window": [_tally_as_json(tally) for tally in jax.device_get(progress.open_window)],
    }


def from_json(run: Json) -> tuple[Progress, Position]:
    if run is None:  # From save_checkpoint.
        return Progress(), Position()
    run = run if "rows" in run else _from_version_1(run)
    run = run if "shuffling" in run else _from_version_3(run)
    progress = Progress(
        updates=run["updates"],
        evaluated_at=run["evaluated_at"],
        last_evaluated_at=run["last_evaluated_at"],
        best=best_of(run),
        history=unpacked(history) if isinstance(history := run["history"], bytes) else history,
        open_window=[_tally_from_json(tally) for tally in run.get("open_window", [])],
    )
    anchor, generators = None, {}
    # These may hold tensors, and this program may not have imported PyTorch.
    with contextlib.suppress(KeyError):
        if run["anchor"]:
            anchor = Anchor(
                **{**run["anchor"], "state": loader_state.from_json(run["anchor"]["state"])}
            )
    for name, state in run["shuffling"]["generators"].items():
        with contextlib.suppress(KeyError):
            generators[name] = loader_state.from_json(state)
    shuffling = Shuffling(**{**run["shuffling"], "generators": generators})
    marks = {row: [Trace(*x) for x in mark] for row, mark in run["marks"]}
    return progress, Position(run["epoch"], run["batches"], run["rows"], marks, anchor, shuffling)


def best_of(run: Json) -> Best | None:
    return Best(**run["best"]) if run.get("best") else None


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
    return {**run, "rows": rows, "last_evaluated_at": run["evaluated_at"]}


def _from_version_3(run: Json) -> Json:
    """Its marks took rows that begin alike for the same, so they cannot vouch for an anchor."""
    return {**run, "marks": [], "anchor": None, "shuffling": {"generators": {}}}
