"""LoRA on SmolLM2-135M through `jaxaccum.hub`, beside PyTorch with PEFT and checkpointing."""

import importlib
import sys
from typing import Any

import numpy as np
import optax

import jaxaccum
from benchmarks import pytorch
from benchmarks.harness import Runner, in_new_process, peak_gib, race, table

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The tokens in a row, and in each of its texts.
CASES = {"One text of 512 tokens": (512, 512), "16 chats in 2,048 tokens": (2048, 128)}


def lora() -> Any:
    return importlib.import_module("peft").LoraConfig(r=16, target_modules="all-linear")


def ours(batch: dict[str, np.ndarray]) -> Runner:
    hub = importlib.import_module("jaxaccum.hub")
    tx = jaxaccum.GradientAccumulation(optax.adamw(1e-3), 1, clip_norm=1.0)
    engine = hub.engine(hub.load(NAME, lora=lora(), dtype="float32"), tx)
    state = engine.init()

    def run() -> Any:
        nonlocal state
        state, _ = engine.train_step(state, batch)
        return state

    return run


def theirs(batch: dict[str, np.ndarray]) -> Runner:
    sys.modules["torchao"] = None  # PEFT refuses to work beside Colab's.
    peft, transformers = map(importlib.import_module, ("peft", "transformers"))
    base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    return pytorch.runner(peft.get_peft_model(base, lora()), [batch], "cpu")


WAYS = {"jaxaccum": ours, "PyTorch": theirs}


def measured(way: str, case: str) -> tuple[float, float]:
    """The tokens a second, and this process's peak."""
    length, each = CASES[case]
    ids = np.random.default_rng(0).integers(3, 40_000, (1, length), np.int32)
    positions = np.arange(length, dtype=np.int32)[None] % each
    batch = {"input_ids": ids, "position_ids": positions, "labels": np.where(positions, ids, -100)}
    return 1e3 * length / race({way: WAYS[way](batch)}, rounds=1)[way], peak_gib()


def main() -> None:
    def row(case: str) -> list[Any]:
        (speed, peak), (their_speed, their_peak) = (
            in_new_process("hub", way, case) for way in WAYS
        )
        return [case, speed, speed / their_speed, peak, their_peak]

    header = ["A row", "Tokens a second", "Times as fast as PyTorch", "Peak GiB", "PyTorch's"]
    table(header, map(row, CASES))


if __name__ == "__main__":
    print(*measured(*sys.argv[1:]))
