"""benchmarks/report.py's pages, written from made-up results into a copy of the real ones."""

import importlib
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
FOLDER = "benchmarks/results"
INDEX = f"{FOLDER}/README.md"


@pytest.fixture
def pages(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("reporting.pages")


@pytest.fixture
def root(tmp_path):
    shutil.copytree(ROOT / FOLDER, tmp_path / FOLDER)
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def made_up(kind, ratio):
    seconds = {"demitasse": 1.0, "int8 peer": ratio, "fp32 peer": ratio}
    timed = {"seconds": seconds, "over_int8": ratio, "over_fp32": ratio}
    costs = ["load_s", "first_run_s", "loaded_bytes", "running_bytes", "peak_bytes", "file_bytes"]
    run = dict.fromkeys(["qconv_7x7x512", "cnv", "resnet18_float"], timed)
    run["resnet18_loading"] = dict.fromkeys(costs, 1.0)
    network = {"seconds": 1.0, "kernels": {"unmeasured": {"products": 1e9, "seconds": 1.0}}}
    limit = {"instructions": ["mul", "add"], "products": 8, "products_per_s": 8e9}
    row = {"workload": "add", "peer": "numpy", "ratio": ratio}
    row |= dict.fromkeys(["demitasse_s", "peer_s", "floor_s"], 1.0)
    host = {"cpu": f"Chip {ratio}", "cpus": 2, "has_int8_dot": True, "python": "3", "peers": {}}
    return {
        "machine": host | {"instruction_set": kind},
        "networks": {"1": [run], "2": [run]},
        "limits": {
            "layer_kernel": "abacus",
            "limits": {"abacus": limit},
            "networks": {"cnv": network, "resnet18_float": network},
        },
        "operators": {threads: [{"results": [row]}] for threads in "12"},
        "scaling": {"add": [{"seconds": 1.0, "peak_bytes": 1.0}] * 2},
    }


def read(root):
    files = (path for path in root.rglob("*") if path.suffix in (".md", ".svg"))
    return {path.relative_to(root).as_posix(): path.read_bytes().decode() for path in files}


def test_a_new_kind_only_adds_text(pages, root):
    before = read(root)
    pages.write(root, made_up("new4.2", 7.77), measured=[])
    after = read(root)

    assert "7.77" in after.pop(f"{FOLDER}/speed-new4.2.svg")
    page = after.pop(f"{FOLDER}/new4.2.md")
    assert page.startswith("# NEW4.2\n")
    assert "(speed-new4.2.svg)\n\nMeasured on Chip 7.77" in page
    assert "| qconv_7x7x512 | abacus |" in page
    for name, start in [
        (INDEX, "- [NEW4.2](new4.2.md)"),
        ("README.md", f"| [NEW4.2]({FOLDER}/new4.2.md) | 7.77"),
    ]:
        [line] = (line for line in after[name].splitlines() if line.startswith(start))
        after[name] = after[name].replace(f"{line}\n", "")
    assert after == before


def test_measuring_a_kind_again_leaves_the_others_alone(pages, root):
    # One kind's name starts with the other's.
    pages.write(root, made_up("new", 7.77), measured=[])
    pages.write(root, made_up("new-vnni", 8.88), measured=[])
    before = read(root)
    pages.write(root, made_up("new", 9.99), measured=[])
    after = read(root)

    assert {name for name in after if after[name] != before[name]} == {
        f"{FOLDER}/new.md",
        "README.md",
        f"{FOLDER}/speed-new.svg",
    }
    lines = zip(before["README.md"].splitlines(), after["README.md"].splitlines(), strict=True)
    [row] = [new for old, new in lines if old != new]
    assert row.startswith(f"| [NEW]({FOLDER}/new.md) | 9.99")


def test_a_shared_table_is_written_only_when_measured_and_names_its_cpu(pages, root):
    before, results = read(root), made_up("new", 7.77)
    del results["operators"]
    pages.write(root, results, measured=["scaling"])
    after = read(root)

    head, scaling, tail = pages.split(after.pop(INDEX), "scaling")
    assert "Measured on Chip 7.77" in scaling
    assert (head, tail) == pages.split(before.pop(INDEX), "scaling")[::2]
    assert after == before
