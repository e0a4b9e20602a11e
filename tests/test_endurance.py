"""Very many runs: a check that docs/limits.md describes."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import demitasse as dt

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests/data"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's account of memory")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("runs", [4000, pytest.param(100_000, marks=pytest.mark.huge)])
def test_runs_from_four_threads_agree_and_take_no_more_memory(runs):
    dt.set_num_threads(2)
    model = dt.load(DATA / "digits/qcdq.onnx")
    images = np.load(DATA / "digits/inputs.npz")["x"][:25, None]

    def result(at):
        (scores,) = model.run({"x": images[at % len(images)]}).values()
        return scores.tobytes()

    expected = [result(at) for at in range(len(images))]

    def differing(thread, count):
        return sum(result(at) != expected[at % len(images)] for at in range(thread, count, 4))

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(differing, range(4), [1000] * 4)) == 0
        # A leak shows in every round. A thread that meets a busier moment than any before needs
        # buffers of its own, but only once.
        for _ in range(4):
            before = resident_bytes()
            assert sum(threads.map(differing, range(4), [runs] * 4)) == 0
            growth = resident_bytes() - before
            print(f"{runs} runs: the resident set grew by {growth} bytes")
            if growth < 256 << 10:
                break
    assert growth < 256 << 10
