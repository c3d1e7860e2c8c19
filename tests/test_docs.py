"""Every example in the README, the manual and the docstrings runs."""

import doctest
import json
import pathlib
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import examples_in, optional

import jaxaccum
from docs import reference

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
by_name = lambda path: path.name


def examples(text):
    """Those that use the Hub need PyTorch, so tests/hub runs them."""
    return [x for x in examples_in(text) if "import hub" not in x]


def as_case(page):
    is_long = page.stem in ("engine", "losses", "recipes")
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] if is_long else [])


# The tests of the chips and of the Hub run those two pages.
@pytest.mark.parametrize(
    "page",
    [as_case(p) for p in PAGES if examples(p.read_text()) and p.stem not in ("chips", "hub")],
)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name == "keras.md":
        optional("keras")
    namespace = {"__name__": "__main__"}
    for index, example in enumerate(examples(page.read_text())):
        exec(compile(example, f"{page.name}, example {index + 1}", "exec"), namespace)
    if page.name == "README.md":
        report = jaxaccum.report(namespace["state"])
        assert report.updates == 100 and report.value < 0.01


def test_the_api_page_is_current():
    assert reference.PAGE.read_text() == reference.page(), "Run make docs."
    assert sorted(" ".join(reference.SUBJECTS.values()).split()) == sorted(jaxaccum.__all__)


def test_no_result_has_lost_its_beginning():
    """The parser takes what comes before a colon for a type."""
    assert not re.findall(r"\*\*Returns\.\*\* [a-z].*", reference.PAGE.read_text())


@pytest.mark.parametrize("name", jaxaccum.__all__)
def test_every_argument_and_result_is_documented(name):
    """What all methods of a class share may stand once, with the class."""
    public = getattr(jaxaccum, name)
    callables = [(x, x.__doc__) for x in reference.methods(name).values() if callable(x)]
    if made_by := reference.constructor(name):
        callables.append((made_by, ""))
    for fn, own in callables:
        for argument in reference.parameters(fn):
            explained = rf"^ +\**{argument.name}:|`\**{argument.name}`"
            assert re.search(explained, own + public.__doc__, re.M), (fn.__name__, argument.name)
    assert isinstance(public, type) or "Returns:" in public.__doc__


@pytest.mark.parametrize("name", jaxaccum.__all__)
def test_docstring(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jax": jax, "jnp": jnp, "optax": optax, "jaxaccum": jaxaccum}
    test = doctest.DocTestParser().get_doctest(
        getattr(jaxaccum, name).__doc__, names, name, None, 0
    )
    assert (
        test.examples and not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed
    )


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
