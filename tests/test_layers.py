"""Each package imports only from those before it."""

import ast
import importlib.util
import pathlib

import pytest

import jaxaccum

LAYERS = [
    *("base", "jaxpr", "parallel", "core", "kernels", "passes", "gradients", "diagnostics"),
    *("checkpoints", "data", "engine", "adapters", "hub"),
]
ROOT = pathlib.Path(jaxaccum.__file__).parent


def imported_by(code, package):
    """What follows `jaxaccum` in each import. It is "" for the top level, which has all layers."""
    names = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return {f"{name}.".split(".")[1] for name in names if name.split(".")[0] == "jaxaccum"}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    imported = set()
    for path in (ROOT / layer).rglob("*.py"):
        imported |= imported_by(
            path.read_text(), ".".join(path.relative_to(ROOT.parent).parts[:-1])
        )
    assert imported and imported <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_every_package_is_a_layer():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == {*LAYERS, "demo"}


@pytest.mark.parametrize(
    "code",
    [
        "import jaxaccum.engine.hooks",
        "from jaxaccum import engine",
        "from ..engine import hooks",
        "def later():\n    from .. import engine",
    ],
)
def test_every_form_of_import_is_seen(code):
    assert imported_by(code, "jaxaccum.core") == {"engine"}
