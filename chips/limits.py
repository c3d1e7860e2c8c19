"""The longest sequence and the largest decoder that fit a chip."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.decoders import Decoder, unedited
from benchmarks.training import eight_bytes, multisteps, ours
from chips import steps
from chips.compilers import Chip

USABLE = 0.95  # Of a chip's memory. The rest is left to the runtime.
TOKENS_PER_STEP = 512
Way = Callable[[Chip, Decoder], int]
WAYS: dict[str, Way] = {
    "Unedited, fused, with recompute": lambda chip, model: steps.recomputed(chip, model).total,
    "Unedited, MultiSteps": lambda chip, model: (
        steps.whole_step(chip, multisteps(), unedited(model)).total
    ),
    "A fused step, tiled loss": lambda chip, model: (
        steps.whole_step(chip, ours(), model, tiled=True, fused=True).total
    ),
    "fit, tiled loss": steps.accumulating,
    "A fused step in bfloat16, tiled loss": lambda chip, model: (
        steps.under_autocast(chip, eight_bytes(), _in_bfloat16(model), fused=True).total
    ),
    "MultiSteps in bfloat16, tiled loss": lambda chip, model: (
        steps.under_autocast(chip, multisteps(), _in_bfloat16(model), fused=False).total
    ),
    "MultiSteps, tiled loss": lambda chip, model: (
        steps.whole_step(chip, multisteps(), model, tiled=True).total
    ),
    "MultiSteps, plain loss": lambda chip, model: steps.whole_step(chip, multisteps(), model).total,
}


def _in_bfloat16(model: Decoder) -> Decoder:
    return dataclasses.replace(model, dtype=jnp.bfloat16)


def longest_sequence(chip: Chip, way: Way) -> int:
    """The most tokens for the reference decoder, in steps of 512."""

    def need(multiple: int) -> int:
        return way(chip, Decoder(chip.half, tokens=multiple * TOKENS_PER_STEP))

    return TOKENS_PER_STEP * _largest(chip, need, (4, 8), power=2)


def largest_decoder(chip: Chip, way: Way) -> Decoder:
    """The reference decoder with as many blocks as fit."""

    def need(depth: int) -> int:
        return way(chip, Decoder(chip.half, depth=depth))

    return Decoder(chip.half, depth=_largest(chip, need, (24, 32), power=1))


def millions(model: Decoder) -> str:
    return f"{sum(x.size for x in jax.tree.leaves(model.params)) / 1e6:,.0f}M"


def _largest(chip: Chip, need: Callable[[int], int], first: tuple[int, int], power: int) -> int:
    """The size that fits while the next does not. Memory grows about as that power of the size."""
    budget, found = USABLE * chip.memory, {}
    fits, fails, size = 0, math.inf, first[0]
    while fails - fits > 1:
        try:
            found[size] = need(size)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
        fits, fails = (size, fails) if found.get(size, math.inf) <= budget else (fits, size)
        nearest = sorted(found, key=lambda size: abs(found[size] - budget))[:2]
        if size not in found:
            guess = (fits + fails) // 2
        elif len(nearest) < 2:
            guess = first[1]
        else:
            slope, base = np.polyfit(np.power(nearest, power), [found[x] for x in nearest], 1)
            guess = max((budget - base) / slope, 0) ** (1 / power) if slope > 0 else 2 * size
        size = int(min(max(guess, fits + 1), fails - 1, 3 * size))
    return fits
