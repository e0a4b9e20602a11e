"""Checks on what the compiler made of the kernels, which hold whatever CPU runs the tests."""

import platform
import re
import shutil
import subprocess
from collections import Counter

import pytest

# Parts of the names of functions that gather or scatter on purpose. A loop in `Isa::vectorize` has
# no name of its own, so one that belongs here has to become a function first.
ALLOWED: list[str] = []

FUNCTION = re.compile(r"([0-9a-f]+) <(.+)>:")
GATHER_OR_SCATTER = re.compile(r"\tvp?(gather|scatter)[dq]")


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("objdump"),
    reason="needs objdump, on x86-64 Linux",
)
def test_no_loop_became_gathers_or_scatters(cli):
    """They can make a loop ten times as slow with AVX-512 as with AVX2."""
    if cli.parent.name == "debug":
        pytest.skip("a debug build's loops are not vectorized")
    command = ["objdump", "--disassemble", "--demangle", "--no-show-raw-insn", cli]
    found, address, name, has_avx512 = Counter(), "", "", False
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as objdump:
        for line in objdump.stdout:
            if function := FUNCTION.match(line):
                address, name = function.groups()
            elif GATHER_OR_SCATTER.search(line) and not any(part in name for part in ALLOWED):
                found[f"{name} at 0x{address.lstrip('0')}"] += 1
            has_avx512 = has_avx512 or "zmm" in line
    assert objdump.returncode == 0
    assert has_avx512, "the disassembly has no AVX-512 code to check"
    places = "".join(f"\n{count} in {place}" for place, count in found.items())
    assert not found, f"see keep_loop_scalar in crates/kernels/src/vectorizer.rs:{places}"
