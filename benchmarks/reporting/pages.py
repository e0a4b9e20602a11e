"""Puts one machine's results into docs/performance.md, the README and a chart.

Each kind of CPU, that is each instruction set, has a section, a row of the README's table and a
chart. Other kinds were measured on other machines, so their text is all that there is of them here,
and it is never touched.
"""

from collections.abc import Collection
from pathlib import Path

from . import chart, tables
from .results import Results, kind

# The measurements that make up a kind's section.
PER_KIND = ("networks", "limits", "operators")


def markers(name: str) -> tuple[str, str]:
    return f"<!-- begin {name} -->", f"<!-- end {name} -->"


def split(text: str, name: str) -> tuple[str, str, str]:
    """The text up to the end of a block's first marker, the block, and the text from its second."""
    begin, end = markers(name)
    before, _, rest = text.partition(begin)
    block, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"a page lacks the markers {begin} and {end}")
    return before + begin, block.strip(), end + after


def filled(text: str, name: str, block: str) -> str:
    before, _, after = split(text, name)
    return f"{before}\n\n{block}\n\n{after}"


def with_section(page: str, results: Results) -> str:
    begin, end = markers(kind(results))
    if begin not in page:
        page = filled(page, "kinds", f"{split(page, 'kinds')[1]}\n\n{begin}{end}".strip())
    return filled(page, kind(results), tables.section(results))


def with_line(lines: list[str], key: str, new: str) -> list[str]:
    """Replaces the line that holds `key`, or else adds one."""
    if any(key in line for line in lines):
        return [new if key in line else line for line in lines]
    return [*lines, new]


def with_headline(readme: str, results: Results) -> str:
    lines = split(readme, "headline")[1].splitlines()
    rows = [line for line in lines if line.startswith("| [")]
    images = [line for line in lines if line.startswith("![")]
    rows = with_line(rows, tables.section_link(results), tables.headline_row(results))
    path = f"docs/{chart.file_name(results)}"
    images = with_line(images, path, f"![{chart.title(results)}]({path})")
    table = "\n".join([tables.HEADLINE, *rows])
    return filled(readme, "headline", "\n\n".join([table, *images]))


def write(root: Path, results: Results, measured: Collection[str]) -> list[Path]:
    """Writes the kind's figures, if they are complete, and gives the files that it wrote.

    A table that stands once is written only if its measurement is in `measured`, since older
    results must not replace what another machine has put there since.
    """
    page, readme = root / "docs" / "performance.md", root / "README.md"
    texts = {page: page.read_text("utf-8")}
    for name, (measurement, render) in tables.SHARED.items():
        if measurement in measured:
            block = f"{render(results)}\n\nMeasured on {tables.hardware(results)}."
            texts[page] = filled(texts[page], name, block)
    if all(measurement in results for measurement in PER_KIND):
        texts[page] = with_section(texts[page], results)
        texts[readme] = with_headline(readme.read_text("utf-8"), results)
        texts[root / "docs" / chart.file_name(results)] = chart.speedups(results)
    for path, text in texts.items():
        path.write_text(text, "utf-8")
    return list(texts)
