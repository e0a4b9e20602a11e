"""The digit classifier, whole, at every level of instruction set that the CPU has.

scripts/test-isas also runs this file on a command that is built for Arm, through the emulator in
DEMITASSE_RUNNER. So it uses neither the package nor the shared fixtures.
"""

import json
import os
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parent.parent
MODEL, DATA = ROOT / "examples/digits/model.onnx", ROOT / "tests/data/digits"
COMMAND = [
    *shlex.split(os.environ.get("DEMITASSE_RUNNER", "")),
    os.environ.get("DEMITASSE_BIN", ROOT / "target/release/demitasse"),
]
SKYLAKE = ["sse2", "sse4.2", "avx2", "avx512bw"]
# What `bench` lists as the features of each level.
LEVELS = {
    "sse2": SKYLAKE[:1],
    "sse4.2": SKYLAKE[:2],
    "avx2": SKYLAKE[:3],
    "avx-vnni": [*SKYLAKE[:3], "avx-vnni"],
    "avx512bw": SKYLAKE,
    "avx512-vnni": [*SKYLAKE, "avx512-vnni"],
    "avx512": [*SKYLAKE, "avx512-vnni", "avx512-vbmi", "avx512-vpopcntdq"],
    "neon": ["neon"],
    "dotprod": ["neon", "dotprod"],
    "i8mm": ["neon", "dotprod", "i8mm"],
}


def demitasse(level, *arguments):
    environment = os.environ | {"DEMITASSE_ISA": level}
    return subprocess.check_output([*COMMAND, *arguments], env=environment, timeout=300)


def plan(level):
    return json.loads(demitasse(level, "inspect", MODEL, "--json"))


def scores(level, folder):
    output = folder / "scores.npz"
    demitasse(level, "run", MODEL, "--input", DATA / "inputs.npz", "--output", output)
    return np.load(output)["y"]


@pytest.fixture(scope="module")
def best(tmp_path_factory):
    return plan(""), scores("", tmp_path_factory.mktemp("best"))


def test_the_best_level_agrees_with_the_reference(best):
    (shown, actual), expected = best, np.load(DATA / "expected.npz")["y"]
    assert shown["instruction_set"] == os.environ.get("EXPECT_ISA", shown["instruction_set"])
    # The reference sums in float32, so a rare activation near a boundary rounds the other way.
    assert np.isclose(actual, expected, rtol=1e-4, atol=1e-4).all(axis=1).mean() >= 0.99


@pytest.mark.parametrize(("level", "features"), LEVELS.items(), ids=LEVELS)
def test_every_level_gives_the_same_bits(best, tmp_path, level, features):
    if not set(features) <= set(best[0]["cpu_features"]):
        pytest.skip(f"the CPU lacks {level}")
    shown = plan(level)
    assert shown["instruction_set"] == level
    assert set(features) <= set(shown["cpu_features"])
    targets = {step["microkernel"].split()[-1] for step in shown["steps"] if step["kernel"]}
    assert targets
    assert targets <= set(shown["cpu_features"])
    assert scores(level, tmp_path).tobytes() == best[1].tobytes()
