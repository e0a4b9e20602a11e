"""docs/operators.md lists exactly the operators in the importers' tables."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
NAMES = r'((?:"\w+"(?:\s*\|\s*)?)+)'
ROWS = {
    "ONNX": ("onnx", rf"\(Standard, {NAMES}\)"),
    "ONNX Runtime": ("onnx", rf"\(Microsoft, {NAMES}\)"),
    "QONNX": ("onnx", rf"\(Qonnx, {NAMES}\)"),
    "QONNX, channels last": ("onnx", rf"\(ChannelsLast, {NAMES}\)"),
    "Caffe2": ("caffe2", rf"{NAMES} =>"),
}


def documented(heading):
    """The names in the first column of the tables under a heading."""
    page = (ROOT / "docs/operators.md").read_text(encoding="utf-8")
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", section, re.MULTILINE)))


@pytest.mark.parametrize("heading", ROWS)
def test_the_reference_lists_each_operator_once(heading):
    importer, row = ROWS[heading]
    table = (ROOT / f"crates/demitasse/src/formats/{importer}/table.rs").read_text(encoding="utf-8")
    imported = re.findall(r"\w+", " ".join(re.findall(row, table)))
    assert imported
    assert sorted(documented(heading)) == sorted(imported)
