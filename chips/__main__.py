"""Prints the compiled memory of training steps on a chip, beside that with optax."""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxaccum
from benchmarks import decoders
from benchmarks.decoders import Decoder
from benchmarks.harness import table
from benchmarks.training import eight_bytes, multisteps, optax_split, our_split, ours
from chips import chat, limits, steps
from chips.compilers import CHIPS, GIB, T4, Chip
from chips.roofline import seconds_on_a_t4


def row(work: str, own: steps.Need, peer: steps.Need) -> list[str]:
    cells = (f"{need.total / GIB:.2f} ({need.overhead:.2f})" for need in (own, peer))
    return [work, *cells]


def steps_of(chip: Chip, model: Decoder) -> Iterator[list[str]]:
    alone = (steps.update_alone(chip, tx, model) for tx in (ours(), multisteps()))
    yield row("The update alone", *alone)
    plain, tiled = (steps.whole_step(chip, multisteps(), model, tiled=x) for x in (False, True))
    own_step = functools.partial(steps.whole_step, chip, ours(), model)
    yield row("An unfused step, plain loss", own_step(), plain)
    yield row("A fused step, plain loss", own_step(fused=True), plain)
    yield row("A fused step, tiled loss", own_step(fused=True, tiled=True), tiled)
    for name, loss_fn in ("plain", model.plain_loss), ("tiled", model.tiled_loss):
        yield row(
            f"value_and_grad, {name} loss",
            steps.whole_batch(chip, our_split, model, loss_fn),
            steps.whole_batch(chip, optax_split, model, loss_fn),
        )
    unedited = steps.whole_step(chip, multisteps(), decoders.unedited(model))
    yield row("Unedited, a fused step with recompute", steps.recomputed(chip, model), unedited)
    yield row("fit, tiled loss", steps.fit(chip, model), tiled)


def reference(chip: Chip) -> None:
    header = ["The reference decoder: GiB (overhead)", "jaxaccum", "optax"]
    table(header, steps_of(chip, Decoder(chip.half)))


def estimate(chip: Chip) -> None:
    if chip != T4:
        return

    def cells(need: steps.Need) -> str:
        return f"{1000 * seconds_on_a_t4(need.hlo):,.0f} ({need.total / GIB:.2f})"

    def ways(model: Decoder) -> list[str]:
        tuned = steps.whole_step(chip, ours(), model, tiled=True, fused=True)
        return [cells(steps.recomputed(chip, model)), cells(tuned)]

    models = {"The reference decoder": Decoder(chip.half)}
    models |= {f"Qwen, {n:,} tokens": decoders.Qwen(chip.half, tokens=n) for n in (2048, 8192)}
    header = ["An open window's step: estimated ms (GiB)", "With recompute", "Tuned by hand"]
    table(header, ([name, *ways(model)] for name, model in models.items()))
    model = Decoder(chip.half)
    unedited = steps.whole_step(chip, multisteps(), decoders.unedited(model))
    tuned = steps.whole_step(chip, multisteps(), model, tiled=True)
    rows = [["The reference decoder", cells(unedited), cells(tuned)]]
    table(["With MultiSteps", "Unedited", "Tuned by hand"], rows)


def unrolled(chip: Chip) -> None:
    header = ["The unrolled model: GiB (overhead)", "jaxaccum", "optax"]
    table(header, steps_of(chip, decoders.unrolled(chip.half)))


def largest(chip: Chip) -> None:
    def cells(way: limits.Way) -> list[str]:
        model = limits.largest_decoder(chip, way)
        return [
            f"{limits.longest_sequence(chip, way):,}",
            f"{limits.millions(model)} ({model.depth})",
        ]

    header = ["What fits", "Longest sequence", "Largest decoder (blocks)"]
    table(header, ([name, *cells(way)] for name, way in limits.WAYS.items()))


def devices(chip: Chip) -> None:
    def cells(split: bool) -> list[object]:
        model = Decoder(chip.half)
        staying, programs = steps.on_all(chip, model, split=split)
        sizes = staying, *(programs[name].total for name in ("closing", "accumulating", "fused"))

        def in_fit(chip: Chip, model: Decoder) -> int:
            return max(steps.on_all(chip, model, split=split, fused=False).programs.values()).total

        largest = limits.largest_decoder(chip, in_fit)
        return [*(x / decoders.size_of(model.params) for x in sizes), limits.millions(largest)]

    header = [f"{len(chip.devices)} devices, in parameter sizes", "Staying", "Closing"]
    rows = [["mesh=", *cells(False)], ["shard_optimizer=True", *cells(True)]]
    table([*header, "Accumulating", "A fused step", "Largest decoder in fit"], rows)


def lora(chip: Chip) -> None:
    model = decoders.with_lora(chip.half)
    sizes = steps.lora(chip, model), decoders.size_of(model.params)
    table(["LoRA", "fit: GiB", "Its parameters: GiB"], [["3B", *(x / GIB for x in sizes)]])
    layouts = (decoders.eight_billion(chip.half, scanned=x) for x in (True, False))
    needs = (steps.on_four_bits(chip, model) / GIB for model in layouts)
    table(["On four bits", "Stacked: GiB", "Unrolled: GiB"], [["8B", *needs]])


def remedies(chip: Chip) -> None:
    """Each row adds one remedy to those above it."""
    model, tx = Decoder(jnp.float32, rematerialised=False), ours()

    def gib(tx: Any, loss_fn: Any, model: Decoder, fused: bool = True) -> float:
        return steps.micro_step(chip, tx, model, loss_fn, fused=fused).total / GIB

    def rows() -> Iterator[list[object]]:
        yield ["One row at a time", gib(tx, model.plain_loss, model, fused=False)]
        yield ["recompute", gib(tx, model.recomputed_loss, model, fused=False)]
        yield ["fuse", gib(tx, model.recomputed_loss, model)]
        half = jaxaccum.recompute(jaxaccum.autocast(model.plain_loss, chip.half))
        yield ["autocast", gib(tx, half, model)]
        yield ["A bfloat16 buffer", gib(ours(buffer_dtype=jnp.bfloat16), half, model)]
        narrow = dataclasses.replace(model, dtype=jnp.bfloat16)
        yield ["in_bfloat16", gib(eight_bytes(), half, narrow)]
        adapted = Decoder(chip.half, chip.half, lora_rank=16)
        yield ["LoRA, in fit", steps.lora(chip, adapted) / GIB]

    table(["Remedy", "GiB"], ([name, f"{size:.2f}"] for name, size in rows()))


def bfloat16(chip: Chip) -> None:
    model, tx = decoders.smollm2_1_7b(chip.half), eight_bytes()
    in_float32 = dataclasses.replace(model, dtype=jnp.float32)
    ways = {
        "A fused step": lambda: steps.under_autocast(chip, tx, model, fused=True),
        "fit": lambda: steps.fit(chip, model, tx=tx),
        "MultiSteps, bfloat16": lambda: steps.under_autocast(
            chip, multisteps(), model, fused=False
        ),
        "MultiSteps, float32": lambda: steps.under_autocast(
            chip, multisteps(), in_float32, fused=False
        ),
    }

    def gib(way: Callable[[], steps.Need]) -> float | str:
        try:
            return way().total / GIB
        except jax.errors.JaxRuntimeError as error:  # A TPU's compiler refuses what does not fit.
            return str(error)[:18]

    table(["1.7 billion parameters", "GiB"], ([name, gib(way)] for name, way in ways.items()))


def autocast(chip: Chip) -> None:
    model = decoders.keeping_activations()
    losses = jaxaccum.autocast(model.tiled_loss, chip.half), model.tiled_loss
    sizes = (steps.gradient(chip, loss_fn, model) / GIB for loss_fn in losses)
    table(["Activations", "autocast: GiB", "float32: GiB"], [["GPT-2's size", *sizes]])


def chat_model(chip: Chip) -> None:
    def cell(size: str, way: str) -> str:
        need = chat.need(chip, size, way)
        return f"{need.total / GIB:.2f}" if need else "Too large"

    ways = ["full", "lora", "lora-4bit"]
    rows = [[size, *(cell(size, way) for way in ways)] for size in chat.QWEN3]
    table(["Qwen3: GiB", *ways], rows)


def chat_limits(chip: Chip) -> None:
    """Of the 16 tiles of attention, one text has 10 live ones, and texts of up to 512 tokens 7."""
    if chip != T4:
        return

    def plan(tokens: int) -> Any:
        return chat.need(chip, "8B", "lora-4bit", tokens)

    hlo = plan(2048).hlo
    times = (f"{1000 * seconds_on_a_t4(hlo, tiles):,.0f}" for tiles in (10, 7))
    longest = limits.longest_sequence(chip, lambda _, like: plan(like.tokens).total)
    header = ["Four bits", "One text: estimated ms", "Packed chats: at most", "Longest sequence"]
    table(header, [["Qwen3-8B", *times, f"{longest:,}"]])


def main() -> None:
    of_decoders = reference, unrolled, largest, remedies, bfloat16, devices, lora, autocast
    tables = {fn.__name__: fn for fn in (*of_decoders, estimate, chat_model, chat_limits)}
    parser = argparse.ArgumentParser(prog="python -m chips", description=__doc__)
    parser.add_argument("chips", nargs="+", choices=CHIPS)
    parser.add_argument(
        "--tables", nargs="+", choices=tables, default=tables, help="all by default"
    )
    args = parser.parse_args()
    for chip in (CHIPS[name] for name in args.chips):
        print(f"\n## {chip.name}, JAX {jax.__version__}: compiled and not run")
        for name in args.tables:
            tables[name](chip)


main()
