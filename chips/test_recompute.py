"""The memory of an unedited model under `recompute`, with the T4's compiler."""

import pytest
from hlo import kernels_in

from benchmarks.decoders import Decoder, eight_billion
from benchmarks.training import ours
from chips import steps
from chips.limits import USABLE

pytestmark = [pytest.mark.only("T4"), pytest.mark.filterwarnings("error:fuse")]


def written(hlo):
    """Stands for the time, since these steps are bound by the memory's bandwidth."""
    kernels = (op for op in kernels_in(hlo) if not op.in_branch)
    return sum(op.elements * op.passes for op in kernels if "dynamic" not in op.text)


def test_unedited_it_needs_about_as_much_as_tuned_by_hand(chip):
    model = Decoder(chip.half)
    lean = steps.recomputed(chip, model)
    tuned = steps.whole_step(chip, ours(), model, tiled=True, fused=True)
    assert lean.total <= 1.05 * tuned.total
    assert written(lean.hlo) <= 1.3 * written(tuned.hlo)


def test_32768_tokens_fit(chip):
    assert steps.recomputed(chip, Decoder(chip.half, tokens=32768)).total <= USABLE * chip.memory


@pytest.mark.parametrize("layers", ["stacked", "unrolled"])
def test_lora_on_eight_billion_weights_of_four_bits_fits(chip, layers):
    model = eight_billion(chip.half, scanned=layers == "stacked")
    assert steps.on_four_bits(chip, model) <= USABLE * chip.memory
