"""The package as a whole."""

import doctest
import inspect
import re
import subprocess
import sys

import numpy as np
import pytest

import demitasse as dt


def test_the_version_is_a_release_number():
    assert re.fullmatch(r"\d+\.\d+\.\d+", dt.__version__)


def test_the_stub_matches_the_module(tmp_path):
    command = [sys.executable, "-m", "mypy.stubtest", "demitasse._native"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def examples():
    """Every docstring with an example, each of which may use `np`, `dt` and the package's names."""
    names = {**vars(dt), "dt": dt, "np": np}
    finder = doctest.DocTestFinder()
    for name in dt.__all__:
        member = getattr(dt, name)
        if callable(member) or inspect.ismodule(member):
            globs = {**names, **vars(member)} if inspect.ismodule(member) else names
            yield from (test for test in finder.find(member, name, globs=globs) if test.examples)


@pytest.mark.parametrize("docstring", list(examples()), ids=lambda docstring: docstring.name)
def test_the_examples_in_docstrings_hold(docstring):
    assert doctest.DocTestRunner().run(docstring).failed == 0


def test_examples_are_found_in_the_compiled_module():
    assert "QConv" in [docstring.name for docstring in examples()]


def test_the_thread_count_is_kept():
    dt.set_num_threads(3)
    assert dt.get_num_threads() == 3


@pytest.mark.parametrize("threads", [0, -1, 1 << 40])
def test_a_bad_thread_count_is_refused(threads):
    before = dt.get_num_threads()
    with pytest.raises(ValueError, match=f"threads is {threads}, but"):
        dt.set_num_threads(threads)
    assert dt.get_num_threads() == before
