"""The library's modules import one way."""

import re
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "crates/demitasse/src"
# Each may import those before it. The other modules, such as `error`, come before them all.
LAYERS = ["ops", "graph", "formats", "runtime", "compress"]


def height(module):
    return LAYERS.index(module) if module in LAYERS else -1


def imports(path):
    """What follows each `crate::` in the code, outside comments and tests."""
    code = path.read_text(encoding="utf-8").split("#[cfg(test)]\nmod tests {")[0]
    return set(re.findall(r"\bcrate::(\w+|\{)", re.sub(r"//.*", "", code)))


def test_no_module_imports_from_a_later_layer():
    modules = {path.stem for path in SOURCE.iterdir()}
    assert modules > set(LAYERS)
    faults = [
        f"{path.relative_to(SOURCE)} uses crate::{used}"
        for path in SOURCE.rglob("*.rs")
        if path.name != "tests.rs"
        for used in imports(path)
        # A name that `lib.rs` exports would hide the layer that it comes from.
        if used not in modules or height(used) > height(path.relative_to(SOURCE).parts[0])
    ]
    assert not faults
