"""The Python examples in the README and in the guide, and the links of all the pages."""

import doctest
import re
from pathlib import Path

import pytest
from gguf_files import END, reciter

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(autouse=True)
def _start_at_the_root(monkeypatch):
    monkeypatch.chdir(ROOT)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", Path(page).read_text(), re.M | re.S)


def test_the_example_in_the_readme_runs():
    names = {}
    exec("\n".join(blocks("README.md", "python")), names)
    assert names["scores"].shape == (100, 10)


@pytest.mark.parametrize("page", ["docs/python.md", "docs/tables.md"])
def test_the_examples_in_the_guide_hold(page):
    session = doctest.DocTestParser().get_doctest(
        "\n".join(blocks(page, "pycon")), {}, page, page, 0
    )
    results = doctest.DocTestRunner().run(session)
    assert results.attempted > 0
    assert results.failed == 0


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_between_pages_leads_somewhere():
    pages = [Path("README.md"), *Path("docs").glob("*.md"), *Path("examples").glob("*/*.md")]
    pages += Path("benchmarks").rglob("*.md")
    for page in pages:
        text = page.read_text(encoding="utf-8")
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / file if file else page
            assert target.exists(), f"{page}: {file}"
            assert not anchor or anchor in anchors(target), f"{page}: {file}#{anchor}"


def test_the_examples_for_language_models_run(tmp_path, monkeypatch):
    code, names = "\n".join(blocks("docs/language.md", "python")), {}
    monkeypatch.chdir(tmp_path)
    reciter(tmp_path / "model.gguf", [*b"Paris", END])
    exec(code, names)
    assert names["answer"] == "Paris"
