"""`recompute` on an unedited decoder, beside that decoder as it is and as tuned by hand."""

import dataclasses
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp

import jaxaccum
from benchmarks.decoders import Decoder, unedited
from benchmarks.harness import in_new_process, looping, peak_gib, race, table
from benchmarks.training import ours, step_of

MODEL = Decoder(jnp.float32, vocabulary=32000, width=256, inner=1024, depth=6, tokens=4096)
WAYS = {
    "Unedited": lambda model: unedited(model).plain_loss,
    "Unedited, with recompute": lambda model: model.recomputed_loss,
    "Tuned by hand": lambda model: model.tiled_loss,
}


def runner(way: str) -> Any:
    tx = ours()
    params, batch = jax.tree.map(
        lambda x: jnp.full(x.shape, 0.01, x.dtype), (MODEL.params, MODEL.batch(1))
    )
    return looping(jaxaccum.fuse(step_of(tx, WAYS[way](MODEL))), params, tx.init(params), [batch])


def seconds_to_compile(model: Decoder, way: str) -> float:
    """Of the gradient alone, since the optimizer's share is the same for all ways."""
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(jax.grad(WAYS[way](model))).lower(model.params, model.batch(1)).compile()
    return time.perf_counter() - start


def compiling(depth: int, scanned: bool) -> list[Any]:
    model = dataclasses.replace(MODEL, depth=depth, scanned=scanned)
    lean, tuned = (seconds_to_compile(model, way) for way in list(WAYS)[1:])
    return [f"{depth}, {'scanned' if scanned else 'unrolled'}", lean, lean / tuned]


def main() -> None:
    peaks = {way: in_new_process("recomputing", way)[0] for way in WAYS}
    ms = race({way: runner(way) for way in WAYS}, rounds=3)
    rows = ([way, ms[way] / ms["Tuned by hand"], peaks[way]] for way in WAYS)
    table(["A fused step", "Time / tuned by hand", "The process's peak GiB"], rows)
    cases = [(12, True), (120, True), (12, False), (48, False)]
    header = ["Layers", "Seconds to trace and compile", "Times as long as tuned by hand"]
    table(header, (compiling(*case) for case in cases))


if __name__ == "__main__":
    jax.block_until_ready(runner(sys.argv[1])())
    print(peak_gib())
