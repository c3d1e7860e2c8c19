"""The memory of `hub.engine` on the T4, for Qwen3 with four bits and 2,048 tokens."""

import pytest
from helpers import optional

from chips import chat
from chips.compilers import GIB

pytestmark = pytest.mark.only("T4")


@pytest.mark.parametrize(
    ("size", "dtype", "gib"),
    [("8B", "float16", 8.5), ("8B", "bfloat16", 9.1), ("14B", "bfloat16", 13.83)],
)
def test_lora_fits(chip, size, dtype, gib):
    optional("torchax")
    assert chat.need(chip, size, "lora-4bit", dtype=dtype).total <= gib * GIB
