"""benchmarks/report.py's pages, written from made-up results into a copy of the real ones."""

import importlib
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
FOLDER = "benchmarks/results"
INDEX, MANUAL = f"{FOLDER}/README.md", "docs/performance.md"

TYPES = ["Q1_0", "TQ2_0", "Q4_K"]
FORMS = ["float", "qdq", "w4a8", "compress_w4a8", "compress_w4"]
ROWS = {
    "language": [f"model.{kind}, {job}" for kind in TYPES for job in ("prompt", "tokens")],
    "networks": ["qconv_7x7x512", "resnet18_w1a2", "resnet18_w4a4"],
    "quantized": [f"resnet18.{form}, image" for form in FORMS],
    "everyday": ["small", "large"],
    "operators": ["add"],
    "tables": ["one bag", "256 bags"],
    "sharded": ["sgd"],
}


@pytest.fixture
def pages(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("reporting.pages")


@pytest.fixture
def root(tmp_path):
    shutil.copytree(ROOT / FOLDER, tmp_path / FOLDER)
    (tmp_path / "docs").mkdir()
    for page in ["README.md", MANUAL]:
        shutil.copy(ROOT / page, tmp_path / page)
    return tmp_path


def timed(**peers):
    return {"seconds": {"demitasse": 1.0, **peers}}


def made_up(kind, ratio):
    row = timed(**{"int8 peer": ratio, "fp32 peer": 2 * ratio})
    results = {
        section: {threads: [dict.fromkeys(names, row)] for threads in "12"}
        for section, names in ROWS.items()
    }
    costs = ["load_s", "first_run_s", "loaded_bytes", "running_bytes", "peak_bytes", "file_bytes"]
    network = {"seconds": 1.0, "kernels": {"unmeasured": {"products": 1e9, "seconds": 1.0}}}
    limit = {"instructions": ["mul", "add"], "products": 8, "products_per_s": 8e9}
    host = {"cpu": f"Chip {ratio}", "cpus": 2, "has_int8_dot": True, "version": "1", "peers": {}}
    return results | {
        "machine": host | {"instruction_set": kind},
        "limits": {
            "layer_kernel": "abacus",
            "limits": {"abacus": limit},
            "networks": dict.fromkeys(ROWS["networks"], network),
        },
        "loading": dict.fromkeys(costs, 1.0),
        "scaling": {"add": [{"seconds": 1.0, "peak_bytes": 1.0}] * 2},
        "agreement": {},
    }


def read(root):
    files = (path for path in root.rglob("*") if path.suffix in (".md", ".svg"))
    return {path.relative_to(root).as_posix(): path.read_bytes().decode() for path in files}


def without(text, key):
    return [line for line in text.splitlines() if key not in line]


def test_a_new_kind_only_adds_text_and_takes_the_readme(pages, root):
    before = read(root)
    pages.write(root, made_up("new4.2", 7.77))
    after = read(root)

    assert "7.77" in after.pop(f"{FOLDER}/speed-new4.2.svg")
    page = after.pop(f"{FOLDER}/new4.2.md")
    assert page.startswith("# NEW4.2\n\n1, on Chip 7.77")
    assert "| qconv_7x7x512 | abacus |" in page
    head, speed, tail = pages.split(after.pop("README.md"), "speed")
    assert "speed-new4.2.svg" in speed
    assert "Chip 7.77" in speed
    assert (head, tail) == pages.split(before.pop("README.md"), "speed")[::2]
    for name in (INDEX, MANUAL):
        assert "[NEW4.2]" in after[name]
        assert without(after.pop(name), "[NEW4.2]") == before.pop(name).splitlines()
    assert after == before


def test_measuring_a_kind_again_leaves_the_others_alone(pages, root):
    # One kind's name starts with the other's.
    pages.write(root, made_up("new", 7.77))
    pages.write(root, made_up("new-vnni", 8.88))
    before = read(root)
    pages.write(root, made_up("new", 9.99))
    after = read(root)

    changed = {name for name in after if after[name] != before[name]}
    assert changed == {f"{FOLDER}/new.md", f"{FOLDER}/speed-new.svg", "README.md", INDEX, MANUAL}
    assert after[MANUAL] == before[MANUAL].replace("7.77", "9.99")


def test_a_ratio_is_the_median_over_each_run_s_best_peer_and_losses_show(pages, root):
    results = made_up("new", 3)
    runs = [timed(a=0.5, b=9), timed(a=9, b=0.25), timed(a=0.1, b=9)]
    results["everyday"]["1"] = [{"small": run, "large": timed(a=16)} for run in runs]
    pages.write(root, results)
    after = read(root)

    assert (
        "| small | 1000 ms | a, b | 250 ms | **0.25\N{MULTIPLICATION SIGN}** |"
        in after[f"{FOLDER}/new.md"]
    )
    summary = pages.split(after[MANUAL], "everyday")[1].replace("\N{MULTIPLICATION SIGN}", "")
    assert summary.endswith("| all | 2.00 | 3.00 | 1 of 2 | small |")
