"""The memory of a fused step under the chips' compilers."""

import pytest

from chips import steps
from chips.models import Decoder

pytestmark = pytest.mark.filterwarnings("error:fuse")


def test_with_the_tiled_loss_it_holds_no_gradient(chip):
    need = steps.whole_step(chip, steps.ours(), Decoder(chip.half), tiled=True, fused=True)
    assert need.overhead <= (1.1 if chip.name == "v5e" else 0.45)


@pytest.mark.only("T4", "A100")
def test_with_the_plain_loss_it_needs_no_more_than_multisteps(chip):
    model = Decoder(chip.half)
    fused = steps.whole_step(chip, steps.ours(), model, fused=True)
    assert fused.total <= steps.whole_step(chip, steps.MULTISTEPS, model).total
