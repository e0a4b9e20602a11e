"""Fixtures for all of the tests."""

import os
from pathlib import Path

import pytest
from command import Command
from hypothesis import settings
from old_numpy import add_strict_assertions

import demitasse as dt

ROOT = Path(__file__).resolve().parent.parent

add_strict_assertions()

# The same examples on every run, however busy the machine is.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def cli():
    """The path of the `demitasse` command."""
    path = Path(os.environ.get("DEMITASSE_BIN", ROOT / "target/release/demitasse")).resolve()
    if not path.is_file():
        pytest.fail(f"{path} is missing: run scripts/test, or set DEMITASSE_BIN", pytrace=False)
    return path


@pytest.fixture
def command(cli, tmp_path, monkeypatch):
    """The command, in an empty folder that is also the test's working directory."""
    monkeypatch.chdir(tmp_path)
    return Command(cli, tmp_path)


@pytest.fixture(autouse=True)
def _restore_thread_count():
    threads = dt.get_num_threads()
    yield
    dt.set_num_threads(threads)
