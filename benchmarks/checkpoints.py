"""How long saving a state holds up `fit`, and the host memory that it takes."""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxaccum
from benchmarks import training
from benchmarks.harness import in_new_process, peak_gib, table


def engine_and_state(gib: int) -> tuple[jaxaccum.Engine, Any]:
    """The parameters, AdamW's two moments and the buffer take a quarter of the state each."""
    engine = jaxaccum.Engine(
        lambda params, x: sum(w[0, 0] for w in params) * x, training.ours(steps=2), jnp.mean
    )
    return engine, jax.block_until_ready(engine.init([jnp.ones((2048, 2048 * gib))] * 16))


def seconds_blocked(folder: str, gib: int) -> list[float]:
    """The pause between two batches with a save between them, and a save that is waited for."""
    engine, state = engine_and_state(gib)
    marks: list[float] = []

    def batches() -> Iterator[Any]:
        for _ in range(4):
            marks.append(time.perf_counter())
            yield jnp.ones(1), None

    def note(_: Any) -> None:  # This is called once the update is done, just before the save.
        marks.append(time.perf_counter())

    options = {"checkpoint_every": 1, "callback": note, "progress": False}
    state, _ = engine.fit(state, batches(), updates=2, checkpoint_dir=folder, **options)
    start = time.perf_counter()
    jaxaccum.save_checkpoint(folder, state)
    return [marks[3] - marks[2], time.perf_counter() - start]


def extra_memory(folder: str, gib: int) -> None:
    """Prints by how much a save, or the restore of a run, raises this process's peak."""
    engine, state = engine_and_state(gib)
    jaxaccum.save_checkpoint(f"{folder}/../warm", [0.0])
    state, _ = engine.fit(state, [(jnp.ones(1), None)] * 2, progress=False)
    before = peak_gib()
    engine.fit(state, [(jnp.ones(1), None)] * 2, checkpoint_dir=folder, progress=False)
    print(peak_gib() - before)


def measure(gib: int, repeats: int) -> list[Any]:
    runs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            runs.append(seconds_blocked(folder, gib))
    with tempfile.TemporaryDirectory() as folder:
        extra = [in_new_process("checkpoints", f"{folder}/run", str(gib))[0] for _ in range(2)]
    return [gib, *map(statistics.median, zip(*runs)), *extra]


def main() -> None:
    seconds = ["Seconds that fit waits", "Seconds for a whole save"]
    header = ["GiB", *seconds, "Extra host GiB to save", "Extra host GiB to resume"]
    table(header, (measure(*case) for case in [(1, 5), (4, 1)]))


if __name__ == "__main__":
    extra_memory(sys.argv[1], int(sys.argv[2]))
