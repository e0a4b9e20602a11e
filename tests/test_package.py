"""The package as a whole."""

import doctest
import re
import subprocess
import sys

import pytest

import demitasse as dt


def test_the_version_is_a_release_number():
    assert re.fullmatch(r"\d+\.\d+\.\d+", dt.__version__)


def test_the_stub_matches_the_module(tmp_path):
    command = [sys.executable, "-m", "mypy.stubtest", "demitasse"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_examples_in_docstrings_hold():
    results = doctest.testmod(dt)
    assert results.attempted > 0
    assert results.failed == 0


def test_the_thread_count_is_kept():
    dt.set_num_threads(3)
    assert dt.get_num_threads() == 3


@pytest.mark.parametrize("threads", [0, -1, 1 << 40])
def test_a_bad_thread_count_is_refused(threads):
    before = dt.get_num_threads()
    with pytest.raises(ValueError, match=f"threads is {threads}, but"):
        dt.set_num_threads(threads)
    assert dt.get_num_threads() == before
