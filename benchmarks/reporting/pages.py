"""Puts one machine's results into benchmarks/results, docs/performance.md and the README.

Each kind of CPU, that is each instruction set, has a page, a chart, and its lines in the manual's
tables. Other kinds were measured on other machines, so their text is all that there is of them
here, and it is never touched. The README shows the kind that was measured last.
"""

from pathlib import Path

from . import chart, cpu_page, summaries
from .markdown import line
from .results import Results, hardware, kind

FOLDER = "benchmarks/results"


def split(text: str, name: str) -> tuple[str, str, str]:
    """The text up to the end of a block's first marker, the block, and the text from its second."""
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    before, _, rest = text.partition(begin)
    block, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"a page lacks the markers {begin} and {end}")
    return before + begin, block.strip(), end + after


def filled(text: str, name: str, block: str) -> str:
    before, _, after = split(text, name)
    return f"{before}\n\n{block}\n\n{after}"


def with_lines(text: str, name: str, key: str, new: list[str]) -> str:
    """Puts `new` in place of a block's lines that hold `key`, or else at its end."""
    lines = split(text, name)[1].splitlines()
    at = next((at for at, line in enumerate(lines) if key in line), len(lines))
    lines[at:] = new + [line for line in lines[at:] if key not in line]
    return filled(text, name, "\n".join(lines))


def write(root: Path, results: Results) -> list[Path]:
    """Gives the files that it wrote."""
    folder, name, page = root / FOLDER, kind(results).upper(), f"{kind(results)}.md"
    index, manual, readme = folder / "README.md", root / "docs/performance.md", root / "README.md"
    texts = {path: path.read_text("utf-8") for path in (index, manual, readme)}

    link, version = f"[{name}]({page})", results["machine"]["version"]
    entry = f"- {link}: {version}, on {hardware(results)}"
    texts[index] = with_lines(texts[index], "kinds", link, [entry])
    link = f"[{name}](../{FOLDER}/{page})"
    for block in summaries.SUMMARIES:
        lines = [line([link, *cells]) for cells in summaries.summary(results, block)]
        texts[manual] = with_lines(texts[manual], block, link, lines)
    parts = [
        f"![{chart.title(results)}]({FOLDER}/{chart.file_name(results)})",
        summaries.headlines(results),
        f"[Measured]({FOLDER}/{page}) on {hardware(results)}. The table is for one thread.",
    ]
    texts[readme] = filled(texts[readme], "speed", "\n\n".join(parts))
    texts[folder / page] = cpu_page.page(results)
    texts[folder / chart.file_name(results)] = chart.speedups(results)
    for path, text in texts.items():
        path.write_text(text, "utf-8")
    return list(texts)
