"""Each package imports only from those before it."""

import pathlib
import re

import pytest

import jaxaccum

LAYERS = [
    "base",
    "parallel",
    "core",
    "precision",
    "gradients",
    "fusing",
    "losses",
    "diagnostics",
    "checkpoints",
    "training",
    "adapters",
]
ROOT = pathlib.Path(jaxaccum.__file__).parent


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    sources = [path.read_text() for path in (ROOT / layer).rglob("*.py")]
    code = "".join(text for text in sources if not text.startswith('"""Only for pickles'))
    imported = set(re.findall(r"^ *from jaxaccum\.([\w]+)[\w.]* import", code, re.M))
    assert imported and imported <= set(LAYERS[: LAYERS.index(layer) + 1])
