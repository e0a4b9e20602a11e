"""Whatever is public stays as tests/surface records it, and is documented."""

import difflib
import inspect
import re

import pytest
from public_surface import ROOT, command_line, python_items, python_package, rust_library

ADVICE = """\
The public surface has changed. A line that has been released must go on working.
To record an addition, run: scripts/test --dev --python tests/test_surface.py --update-surface
"""


@pytest.fixture
def compare(pytestconfig):
    def compare(name, lines):
        path, lines = ROOT / "tests/surface" / name, list(lines)
        if pytestconfig.getoption("--update-surface"):
            path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        recorded = path.read_text(encoding="utf-8").splitlines()
        changes = "\n".join(difflib.unified_diff(recorded, lines, name, "now", lineterm=""))
        if changes:
            pytest.fail(ADVICE + changes, pytrace=False)

    return compare


def test_the_rust_library(compare):
    compare("rust.txt", rust_library())


def test_the_python_package(compare):
    compare("python.txt", python_package())


def test_the_command(compare, cli):
    compare("command.txt", command_line(cli))


def test_every_python_name_has_a_docstring():
    assert not [name for name, item in python_items() if not inspect.getdoc(item)]


def test_the_manual_has_every_flag(cli):
    page = (ROOT / "docs/command-line.md").read_text(encoding="utf-8")
    flags = set(re.findall(r"--[\w-]+", " ".join(command_line(cli))))
    assert not flags - set(re.findall(r"--[\w-]+", page))
