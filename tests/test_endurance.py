"""Damaged models, and very many runs: the checks that docs/limits.md describes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import demitasse as dt

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests/data"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's account of memory")


def test_damaged_models_are_run_or_refused(cli):
    script = [sys.executable, ROOT / "scripts/damage-models", DATA / "caffe2", DATA / "digits"]
    done = subprocess.run([*script, "--count=70", "--program", cli], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "with status 0" in done.stdout
    assert "with status 1" in done.stdout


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
        before = resident_bytes()
        assert sum(threads.map(differing, range(4), [runs] * 4)) == 0
        growth = resident_bytes() - before
    print(f"{runs} runs: the resident set grew by {growth} bytes")
    # A thread may yet meet a busier moment than any before, and then needs buffers of its own.
    assert growth < 256 << 10
