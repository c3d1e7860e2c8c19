"""The recipes of the notebook that fine-tunes a chat model, with other settings.

`python chat_job.py MODEL WAY FOLDER` takes up the run that a test has stopped in that folder.
"""

import json
import os
import pathlib
import sys

import numpy as np

NOTEBOOK = pathlib.Path(__file__).parents[1] / "notebooks" / "6_finetune_chat_model.ipynb"
MICRO_STEPS = 7
_rng = np.random.default_rng(0)
PAIRS = [[_rng.integers(99, size=n).tolist() for n in _rng.integers(1, 6, 2)] for _ in range(12)]


def recipes(**settings):
    """The names that the tagged cells define, in a dict that is also their globals."""
    names = {"os": os}
    for cell in json.loads(NOTEBOOK.read_text())["cells"]:
        if tags := cell["metadata"].get("tags"):
            exec("".join(cell["source"]), names)
            names |= settings if "settings" in tags else {}
    return names


def small_job(model, way, folder, half=None):
    settings = {"NAME": str(model), "WAY": way, "FOLDER": pathlib.Path(folder), "HALF": half}
    return recipes(**settings, LENGTH=24, STEPS=3)


def run_to_the_end(job):
    return job["train"](job["frozen_base"](), job["in_rows"](PAIRS), MICRO_STEPS)


if __name__ == "__main__":
    run_to_the_end(small_job(*sys.argv[1:]))
