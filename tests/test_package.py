"""The package as a whole."""

import re

import pytest

import demitasse as dt


def test_the_version_is_a_release_number():
    assert re.fullmatch(r"\d+\.\d+\.\d+", dt.__version__)


def test_the_thread_count_is_kept():
    dt.set_num_threads(3)
    assert dt.get_num_threads() == 3


@pytest.mark.parametrize("threads", [0, -1, 1 << 40])
def test_a_bad_thread_count_is_refused(threads):
    before = dt.get_num_threads()
    with pytest.raises(ValueError, match=f"threads is {threads}, but"):
        dt.set_num_threads(threads)
    assert dt.get_num_threads() == before
