"""The docs' examples run, their links lead somewhere, and the notebooks run at their CPU size."""

import re

import nbclient
import nbformat
import pytest

from docs import make_api

from .support import recipes
from .support.platforms import ROOT, run_python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {p.name: re.findall(r"```python\n(.*?)```", p.read_text(), re.DOTALL) for p in PAGES}


def test_the_recipes_are_those_that_the_tests_of_each_library_run():
    assert list(recipes.RECIPES) == ["Keras", "linen", "nnx", "Haiku", "Equinox"]
    assert list(recipes.RECIPES.values()) == EXAMPLES[recipes.PAGE.name]


@pytest.mark.parametrize(
    "page", [name for name, blocks in EXAMPLES.items() if blocks and name != recipes.PAGE.name]
)
def test_examples(page):
    assert run_python("".join(EXAMPLES[page]) + "print('reached the end')")[0].endswith("end\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_api_reference_is_that_of_the_docstrings():
    assert make_api.PAGE.read_text() == make_api.text(), "run python -m docs.make_api"


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, monkeypatch):
    # Unlike the other tests, these spend longer running their programs than compiling them.
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS", raising=False)
    notebook = nbformat.read(path, 4)
    nbclient.execute(notebook, cwd=path.parent, timeout=900)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
