"""The memory and the estimated time of an unedited model under `recompute`, on the T4."""

import pytest

from benchmarks.decoders import Decoder, eight_billion
from benchmarks.training import ours
from chips import steps
from chips.limits import USABLE
from chips.roofline import seconds_on_a_t4

pytestmark = [pytest.mark.only("T4"), pytest.mark.filterwarnings("error:fuse")]


def test_unedited_it_needs_about_as_much_as_tuned_by_hand(chip):
    model = Decoder(chip.half)
    lean = steps.recomputed(chip, model)
    tuned = steps.whole_step(chip, ours(), model, tiled=True, fused=True)
    assert lean.total <= 1.05 * tuned.total
    assert 0 < seconds_on_a_t4(lean.hlo) <= 1.3 * seconds_on_a_t4(tuned.hlo)


def test_32768_tokens_fit(chip):
    assert steps.recomputed(chip, Decoder(chip.half, tokens=32768)).total <= USABLE * chip.memory


@pytest.mark.parametrize("layers", ["stacked", "unrolled"])
def test_lora_on_eight_billion_weights_of_four_bits_fits(chip, layers):
    model = eight_billion(chip.half, scanned=layers == "stacked")
    assert steps.on_four_bits(chip, model) <= USABLE * chip.memory
