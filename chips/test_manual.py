import pytest
from test_docs import ROOT, examples


@pytest.mark.only("T4")
def test_the_manuals_step_compiles(chip):
    (example,) = examples((ROOT / "docs" / "chips.md").read_text())
    exec(example, {})
