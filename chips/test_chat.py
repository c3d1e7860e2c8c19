"""The memory of `hub.engine` on the T4, for Qwen3 with four bits and 2,048 tokens."""

import pytest
from helpers import optional

from chips import chat
from chips.compilers import GIB

pytestmark = pytest.mark.only("T4")


@pytest.mark.parametrize(("size", "gib"), [("8B", 8.5), ("14B", 13.83)])
def test_lora_fits(chip, size, gib):
    optional("torchax")
    assert chat.need(chip, size, "lora-4bit").total <= gib * GIB
