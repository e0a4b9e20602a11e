"""The library's modules import one way, and so do the files of every crate."""

import graphlib
import re
from pathlib import Path

import pytest

CRATES = Path(__file__).resolve().parent.parent / "crates"
SOURCE = CRATES / "demitasse/src"
# Each may import those before it. The other modules, such as `error`, come before them all.
LAYERS = ["ops", "graph", "formats", "runtime", "language", "compress"]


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


def paths_in(tree):
    """The paths of a `use` tree, such as `a::{b, c::d}`."""
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        members = (group[1] + member.strip() for member in group[2].split(",") if member.strip())
        tree = tree[: group.start()] + ",".join(members) + tree[group.end() :]
    return [path.strip() for path in tree.split(",")]


def file_imports(crate):
    """The files whose items each file of a crate names. A re-export is followed."""
    codes, root = {}, CRATES / crate / "src"
    for path in root.rglob("*.rs"):
        module = path.relative_to(root).with_suffix("").parts
        code = path.read_text(encoding="utf-8").split("#[cfg(test)]\nmod tests {")[0]
        if module[-1] not in ("tests", "testing"):
            codes[module[:-1] if module[-1] in ("mod", "lib") else module] = re.sub(
                "//.*", "", code
            )

    def absolute(module, path):
        parts = list(module)
        for part in path.split("::"):
            if part in ("crate", "super"):
                del parts[0 if part == "crate" else -1 :]
            elif part != "self":
                parts.append(part)
        return tuple(parts)

    def uses(module, visibility=""):
        trees = re.findall(rf"{visibility}\buse ([^;]+);", codes[module])
        return [path for tree in trees for path in paths_in(tree)]

    def home(path):
        module = max((known for known in codes if path[: len(known)] == known), key=len)
        for exported in uses(module, r"pub\S* "):
            source = absolute(module, exported)
            if source[-1:] == path[len(module) :][:1] and source[: len(module) + 1] in codes:
                return home(source)
        return module

    def named(module):
        code = re.sub(r"pub\S* use [^;]+;", "", codes[module])
        paths = [path for tree in re.findall(r"\buse ([^;]+);", code) for path in paths_in(tree)]
        paths += re.findall(r"\b(?:crate|super)(?:::\w+)+", re.sub(r"\buse [^;]+;", "", code))
        own = (path for path in paths if path.startswith(("crate::", "super::", "self::")))
        return {home(absolute(module, path)) for path in own} - {module}

    return {module: named(module) for module in codes}


def test_imports_lead_to_the_file_that_defines_a_name():
    graph = file_imports("kernels")
    assert {("gemm", "kernel"), ("gemm", "tile")} <= graph["gemm", "driver"]
    assert ("cpu",) in graph["pool",], "a name that lib.rs exports leads to its file"


@pytest.mark.parametrize("crate", sorted(path.parent.name for path in CRATES.glob("*/src")))
def test_no_files_import_each_other_in_a_circle(crate):
    graph = file_imports(crate)
    # `Operator::kind` returns an enum of the operators, which is a circle by design.
    graph.pop(("ops", "kind"), None)
    graphlib.TopologicalSorter(graph).prepare()
