"""Every example in the README, the manual and the docstrings runs."""

import doctest
import inspect
import json
import pathlib
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jaxaccum

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
by_name = lambda path: path.name


def examples(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p.read_text())], ids=by_name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for index, example in enumerate(examples(page.read_text())):
        exec(compile(example, f"{page.name}, example {index + 1}", "exec"), namespace)
    if page.name == "README.md":
        report = jaxaccum.report(namespace["state"])
        assert report.updates == 100 and report.value < 0.01


API = dict(
    re.findall(r"^### (\w+)\n(.*?)(?=^##|\Z)", (ROOT / "docs/api.md").read_text(), re.M | re.S)
)


def test_the_api_page_has_an_example_for_each_public_name():
    assert sorted(API) == sorted(jaxaccum.__all__)
    assert all(f"jaxaccum.{name}" in "".join(examples(text)) for name, text in API.items())


def parameters(fn):
    """Whether an argument may also come by name is left to `help`."""
    found = inspect.signature(fn).parameters.values()
    plain = lambda kind: max(kind, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [(x.name, plain(x.kind), x.default) for x in found if x.name != "self"]


def documented(signature):
    return parameters(eval(f"lambda {' '.join(signature.split())}: None", {"nnx": nnx}))


# Users get, catch or subclass these, and do not call them.
WITHOUT_SIGNATURE = {
    *("AccumulationState", "CheckpointError", "CheckpointNotFoundError", "EngineState"),
    *("Equivalence", "Hook", "Report", "TrainState", "Windows"),
}


@pytest.mark.parametrize("name", jaxaccum.__all__)
def test_the_api_page_has_the_true_signature(name):
    public, given = getattr(jaxaccum, name), re.match(r"\n`\((.*?)\)`", API[name], re.S)
    assert (given is None) == (name in WITHOUT_SIGNATURE)
    if given is not None:
        assert documented(given[1]) == parameters(public.__init__ if "Cell" in name else public)


def test_the_api_page_has_the_true_signature_of_each_method_of_the_engine():
    listed = re.findall(r"`(\w+)\((.*?)\)`", API["Engine"])
    methods = {name: fn for name, fn in inspect.getmembers(jaxaccum.Engine) if name[0] != "_"}
    true = {name: parameters(fn) for name, fn in methods.items()}
    assert {name: documented(signature) for name, signature in listed} == true


@pytest.mark.parametrize(
    "name", [n for n in jaxaccum.__all__ if ">>>" in getattr(jaxaccum, n).__doc__]
)
def test_docstring(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jax": jax, "jnp": jnp, "optax": optax, "jaxaccum": jaxaccum}
    test = doctest.DocTestParser().get_doctest(
        getattr(jaxaccum, name).__doc__, names, name, None, 0
    )
    assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed


@pytest.mark.parametrize("page", PAGES, ids=by_name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        if file.startswith("https://"):
            continue
        target = (page.parent / file if file else page).read_text()
        headings = re.findall(r"^#+ (.*)", target, re.M)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
        ]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=by_name)
def test_a_notebook_is_stored_with_clean_outputs(path):
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert all(o["output_type"] != "error" and o.get("name") != "stderr" for o in outputs)
    text = "".join(line for output in outputs for line in output.get("text", ()))
    assert not re.search(r"Warning|(^|\s)/\w+/", text)
