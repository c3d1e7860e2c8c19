"""The manual's examples for the Hub run, with a tiny model in the place of the real one."""

import json
import pathlib

import pytest
import tiny
from helpers import examples_in

ROOT = pathlib.Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["README.md", "docs/hub.md"])
@pytest.mark.slow
@pytest.mark.library
def test_the_examples_end_with_an_adapter_that_has_trained(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = tiny.saved(tmp_path / "base")
    (tmp_path / "chats.jsonl").write_text(3 * (json.dumps(tiny.chat("a", "b", "c", "d")) + "\n"))
    examples = examples_in((ROOT / page).read_text())
    first = next(index for index, x in enumerate(examples) if "import hub" in x)
    program = "\n".join(examples[first:]).replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(base))
    exec(program, {})
    loaded = tiny.peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert all(x.any() for name, x in loaded.named_parameters() if "lora_B" in name)
