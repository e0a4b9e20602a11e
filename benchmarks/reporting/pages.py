"""Puts one machine's results into benchmarks/results and the README.

Each kind of CPU, that is each instruction set, has a page, a chart and a row of the README's table.
Other kinds were measured on other machines, so their text is all that there is of them here, and it
is never touched.
"""

from collections.abc import Collection
from pathlib import Path

from . import chart, tables
from .results import Results, kind

# The measurements that make up a kind's page.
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


def with_line(text: str, name: str, key: str, new: str) -> str:
    """Replaces the line of a block that holds `key`, or else adds one."""
    lines = split(text, name)[1].splitlines()
    if not any(key in line for line in lines):
        lines.append(new)
    return filled(text, name, "\n".join(new if key in line else line for line in lines))


def write(root: Path, results: Results, measured: Collection[str]) -> list[Path]:
    """Writes the kind's figures, if they are complete, and gives the files that it wrote.

    A table that all kinds share is written only if its measurement is in `measured`, since older
    results must not replace what another machine has put there since.
    """
    folder, readme = root / tables.FOLDER, root / "README.md"
    index = folder / "README.md"
    texts = {index: index.read_text("utf-8")}
    for name, (measurement, render) in tables.SHARED.items():
        if measurement in measured:
            block = f"{render(results)}\n\nMeasured on {tables.hardware(results)}."
            texts[index] = filled(texts[index], name, block)
    if all(measurement in results for measurement in PER_KIND):
        entry = f"- [{kind(results).upper()}]({kind(results)}.md)"
        texts[index] = with_line(texts[index], "kinds", entry, entry)
        link, row = tables.page_link(results), tables.headline_row(results)
        texts[readme] = with_line(readme.read_text("utf-8"), "headline", link, row)
        image = f"![{chart.title(results)}]({chart.file_name(results)})"
        texts[folder / f"{kind(results)}.md"] = tables.page(results, image)
        texts[folder / chart.file_name(results)] = chart.speedups(results)
    for path, text in texts.items():
        path.write_text(text, "utf-8")
    return list(texts)
