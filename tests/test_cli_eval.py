"""`demitasse eval`, against NumPy's count."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from onnx import TensorProto
from onnx_models import node
from PIL import Image

DATA = Path(__file__).resolve().parent / "data/digits"
RNG = np.random.default_rng(0)
# Few values, so that many scores tie.
SCORES, LABELS = RNG.integers(0, 6, (75, 12)).astype("f4"), RNG.integers(0, 12, 75)


def accuracy(scores, labels):
    hits = np.argsort(-scores, axis=1, kind="stable")[:, :5] == labels[:, None]
    return pytest.approx((len(labels), hits[:, 0].mean(), hits.any(axis=1).mean()))


def measured(command, *arguments, model="model.onnx"):
    done = command("eval", model, *arguments, "--json", "--threads=2")
    command.notes, command.found = done.stderr, json.loads(done.stdout)
    return tuple(command.found[key] for key in ["samples", "top1", "top5"])


def refusal(command, *arguments):
    return command("eval", "model.onnx", *arguments, status=1).stderr


@pytest.fixture
def arrays(command):
    command.identity("f4", [None, 12])
    np.save("x.npy", SCORES)
    np.save("y.npy", LABELS)
    return command


def save_folders(names, root="data"):
    for at, (row, label) in enumerate(zip(SCORES, LABELS, strict=True)):
        (folder := Path(root, names[label])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(row.astype("u1").reshape(3, 4)).save(
            folder / f"{at}.{['png', 'BMP'][at % 2]}"
        )


def test_two_forms_of_the_digit_classifier_side_by_side(command):
    np.save("x.npy", np.load(DATA / "inputs.npz")["x"][:40])
    np.save("y.npy", labels := np.load(DATA / "labels.npy")[:40])
    arguments = ["--input=x.npy", "--labels=y.npy", "--against", DATA / "thresholds.onnx"]
    found = measured(command, *arguments, model=DATA / "qcdq.onnx")
    assert found == accuracy(np.load(DATA / "expected.npz")["y"][:40], labels)
    other = [command.found["against"][key] for key in ["samples", "top1", "top5"]]
    assert other == accuracy(np.load(DATA / "thresholds_expected.npz")["y"][:40], labels)


def test_each_model_has_its_own_row(arrays):
    Path("model.onnx").rename("other.onnx")
    arrays.model([node("Neg", ["z"], ["y"])], {"z": ("f4", [1, 12])})
    text = arrays(
        "eval", "model.onnx", "--input=x.npy", "--labels=y.npy", "--against=other.onnx"
    ).stdout
    for line, scores in zip(text.splitlines()[1:], [-SCORES, SCORES], strict=True):
        assert line.split()[1:3] == ["75", f"{np.mean(scores.argmax(1) == LABELS):.2%}"]


@pytest.mark.parametrize("shape", [[None, 12], [1, 12], [8, 12], [12], [1, 1, 12], None])
def test_any_batch_size(arrays, shape):
    arrays.identity("f4", shape)
    assert measured(arrays, "--input=x.npy", "--labels=y.npy") == accuracy(SCORES, LABELS)


@pytest.mark.parametrize(
    "arguments",
    [
        "--input both.npz",
        "--input both.safetensors",
        "--input named.npz --labels truth=named.npz",
        "--input odd.npy --labels one_hot.npy",
        "--input part0.npy part1.npy --labels column.npy",
        "--input single --labels single/labels.npy",
        "--input x.npy --labels windows.txt",
        "--input x.npy --labels savetxt.txt",
    ],
)
def test_arrays_and_labels_as_people_save_them(arrays, arguments):
    np.savez_compressed("both.npz", images=SCORES, labels=LABELS)
    safetensors.numpy.save_file({"x": SCORES, "y": LABELS}, "both.safetensors")
    np.savez("named.npz", x=SCORES, truth=LABELS, ids=LABELS + 1)
    np.save("odd.npy", np.asfortranarray(SCORES, ">f8"))
    np.save("one_hot.npy", np.eye(12, dtype=bool)[LABELS])
    np.save("part0.npy", SCORES[:50])
    np.save("part1.npy", SCORES[50:])
    np.save("column.npy", LABELS.astype("f4")[:, None])
    Path("single").mkdir()
    for name, array in [("labels", LABELS), *((f"{at:02}", row) for at, row in enumerate(SCORES))]:
        np.save(f"single/{name}.npy", array)
    Path("windows.txt").write_text("\ufeff" + " \r\n".join(map(str, LABELS)) + "\r\n\r\n", "utf-8")
    np.savetxt("savetxt.txt", LABELS)
    assert measured(arrays, *arguments.split()) == accuracy(SCORES, LABELS)


def test_files_that_sort_against_their_numbers_get_a_warning(arrays):
    Path("rows").mkdir()
    for at, row in enumerate(SCORES):
        np.save(f"rows/{at}.npy", row)
    found = measured(arrays, "--input=rows", "--labels=y.npy")
    assert found == accuracy(SCORES[sorted(range(75), key=str)], LABELS)
    assert '"rows/19.npy" comes before "rows/2.npy"' in arrays.notes


def test_several_inputs_advance_together(command):
    command.model([node("Sub", ["a", "b"], ["y"])], dict.fromkeys("ab", ("f4", [None, 12])))
    np.savez_compressed("in.npz", a=SCORES, b=SCORES[::-1], labels=LABELS)
    assert measured(command, "--input=in.npz") == accuracy(SCORES - SCORES[::-1], LABELS)
    np.savez("in.npz", a=SCORES, b=SCORES[:1], labels=LABELS)
    assert 'but input "b" in "in.npz" has 1' in refusal(command, "--input=in.npz")


def test_a_list_of_classes_is_not_taken_for_scores(arrays):
    nodes = [
        node("Cast", ["x"], ["bytes"], to=TensorProto.UINT8),
        node("TopK", ["x", "k"], ["best", "y"]),
        node("Cast", ["y"], ["narrow"], to=TensorProto.INT32),
    ]
    arrays.model(nodes, {"x": ("f4", [None, 12])}, ["y"], {"k": np.int64([12])})
    arguments = ["--input=x.npy", "--labels=y.npy"]
    for fetch in [], ["--fetch=narrow"]:
        assert "may list classes" in refusal(arrays, *arguments, *fetch)
    assert measured(arrays, *arguments, "--fetch=bytes") == accuracy(SCORES, LABELS)


def test_both_models_round_their_activations(command):
    # Each block's first input is large and has no weight, so rounding loses all the others.
    rng = np.random.default_rng(0)
    x, codes = rng.standard_normal((40, 64), "f4"), rng.integers(256, size=(8, 2, 16), dtype="u1")
    x[:, ::32], codes[..., 0] = 1e4, 0x88
    sizes = {"K": 64, "N": 8, "bits": 4, "block_size": 32}
    layer = node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", **sizes)
    command.model([layer], {"x": ("f4", [None, 64])}, None, {"w": codes, "s": np.ones(16, "f4")})
    weights = np.stack([codes & 15, codes >> 4], -1).reshape(8, 64) - 8.0
    np.savez("in.npz", x=x, labels=(x @ weights.T).argmax(1))
    arguments = ["--input=in.npz", "--against=model.onnx"]
    assert measured(command, *arguments)[1] == command.found["against"]["top1"] == 1
    rounded = measured(command, *arguments, "--activations=8")[1]
    assert rounded == command.found["against"]["top1"] < 0.5


def test_a_class_for_an_output_and_scores_that_are_nan(arrays):
    arrays.model(
        [node("Relu", ["x"], ["r"]), node("ArgMax", ["r"], ["y"], axis=1)],
        {"x": ("f4", [None, 12])},
    )
    arguments = ["--input=x.npy", "--labels=y.npy"]
    assert measured(arrays, *arguments) == (75, np.mean(SCORES.argmax(1) == LABELS), None)
    assert measured(arrays, *arguments, "--fetch=r") == accuracy(SCORES, LABELS)
    arrays.identity("f4", [None, 12])
    np.save("x.npy", SCORES * np.nan)
    assert measured(arrays, *arguments) == (75, 0, 0)
    assert "75 samples have a NaN" in arrays.notes


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (LABELS[1:], 'there are 75 samples, but "y.npy" has 74 labels'),
        (LABELS + 1, "of class 12, but the model's classes are 0 to 11"),
        (LABELS * 0 - 1, "label 0 is -1"),
        (LABELS * 0 + 0.5, "label 0 is 0.5"),
        (SCORES, "one must be 1"),
    ],
)
def test_bad_labels_are_refused(arrays, labels, message):
    np.save("y.npy", labels)
    assert message in refusal(arrays, "--input=x.npy", "--labels=y.npy")


def test_other_faults_are_named(arrays):
    assert "give them with --labels" in refusal(arrays, "--input=x.npy")
    Path("y.csv").write_text("label\n3\n")
    assert 'line 1 is "label"' in refusal(arrays, "--input=x.npy", "--labels=y.csv")
    np.savez("in.npz", x=SCORES, labels=LABELS)
    Path("in.npz").write_bytes(
        Path("in.npz").read_bytes().replace(SCORES.tobytes(), (-SCORES).tobytes())
    )
    assert "checksum" in refusal(arrays, "--input=in.npz")
    arrays.model([node("ReduceMax", ["x"], ["y"], axes=[1])], {"x": ("f4", [None, 12])})
    assert "must be a row of scores" in refusal(arrays, "--input=x.npy", "--labels=y.npy")


def test_class_folders_are_in_sorted_order_or_in_that_of_a_list(arrays):
    save_folders(names := list("ABCDEFabcdef"))
    for stray in (
        "data/.DS_Store",
        "data/README.md",
        "data/A/Thumbs.db",
        "data/B/._1.png",
        "data/.cache/a.png",
    ):
        Path(stray).parent.mkdir(exist_ok=True)
        Path(stray).write_text("stray")
    assert measured(arrays, "--input=data") == accuracy(SCORES, LABELS)
    assert "and 2 more" in arrays.notes
    Path("classes.txt").write_text("".join(f"{name} a description\n" for name in reversed(names)))
    assert measured(arrays, "--input=data", "--labels=classes.txt") == accuracy(SCORES, 11 - LABELS)

    Path("data/f").rename("f")
    assert measured(arrays, "--input=data")[0] == np.sum(LABELS != 11)
    assert "warning: the model has 12 classes, but the 11 folders" in arrays.notes
    Path("data/A/empty.jpg").touch()
    assert '"data/A/empty.jpg": the file is empty' in refusal(arrays, "--input=data")


def test_folders_that_are_numbers_are_those_classes(arrays):
    save_folders([str(number) for number in range(12)])
    assert measured(arrays, "--input=data") == accuracy(SCORES, LABELS)
    assert "number of its class" in arrays.notes


def test_a_line_may_describe_its_class(arrays):
    save_folders(names := ["great", "great dane", "7", "70", "a,b", *"cdefghi"])
    for form in "{}, a dog", "{},seven", "{}\tx", "{}":
        lines = [form.format(name) for name in names]
        Path("classes.txt").write_text("\n".join(lines))
        assert measured(arrays, "--input=data", "--labels=classes.txt") == accuracy(SCORES, LABELS)
    Path("classes.txt").write_text("\n".join([*names, "great white"]))
    assert measured(arrays, "--input=data", "--labels=classes.txt") == accuracy(SCORES, LABELS)


def test_a_list_of_classes_cannot_shift_them_in_silence(arrays):
    save_folders(names := list("abcdefghijkl"))
    arguments = "--input=data", "--labels=classes.txt"
    Path("classes.txt").write_bytes("\r".join(names).encode())
    assert measured(arrays, *arguments) == accuracy(SCORES, LABELS)
    assert "warning" not in arrays.notes
    Path("classes.txt").write_text("\n".join([*names[:3], "", *names[3:]]))
    assert "line 4 is blank" in refusal(arrays, *arguments)
    Path("classes.txt").write_text("\n".join(["name", *names]))
    Path("data/l").rename("l")
    measured(arrays, *arguments)
    assert "the model has 12 classes, but --labels has 13 lines" in arrays.notes


def test_run_takes_the_archive_that_eval_takes(arrays):
    np.savez("both.npz", labels=LABELS, images=SCORES)
    assert "labels" in arrays("run", "model.onnx", "--input=both.npz", "--output=out.npy").stderr
    np.testing.assert_array_equal(np.load("out.npy"), SCORES)
    arrays("run", "model.onnx", "--input=both.npz", "--activations=4", status=2)


def test_an_archive_with_labels_is_skipped_if_another_file_feeds_the_input(arrays):
    np.savez("meta.npz", labels=LABELS, ids=SCORES + 1)
    run = arrays("run", "model.onnx", "--input=meta.npz", "--input=x.npy", "--output=out.npy")
    assert 'skipped ["labels", "ids"]' in run.stderr
    np.testing.assert_array_equal(np.load("out.npy"), SCORES)


def test_an_unrelated_subfolder_does_not_make_labels_into_names(arrays):
    Path("data/notes").mkdir(parents=True)
    np.save("data/x.npy", SCORES)
    np.savetxt("y.txt", LABELS, "%d")
    assert measured(arrays, "--input=data", "--labels=y.txt") == accuracy(SCORES, LABELS)


def test_the_threads_do_not_change_the_batches(arrays):
    nodes = [node("ReduceMean", ["x"], ["m"], axes=[0]), node("Sub", ["x", "m"], ["y"])]
    arrays.model(nodes, {"x": ("f4", [None, 12])})
    call = ["eval", "model.onnx", "--input=x.npy", "--labels=y.npy", "--json"]
    assert len({arrays(*call, f"--threads={count}").stdout for count in (1, 2, 5)}) == 1


@pytest.mark.parametrize(
    "nodes",
    [
        [
            node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
            node("DequantizeLinear", ["q", "scale", "zero"], ["y"]),
        ],
        [node("DynamicQuantizeMatMul", ["x", "w", "one"], ["y"], domain="com.microsoft")],
    ],
    ids=["alone", "in a layer"],
)
def test_samples_do_not_share_a_dynamic_scale(arrays, nodes):
    """Such a model is known by a step's name. One scale would turn most rows into zeros."""
    constants = {"w": np.eye(12, dtype="i1"), "one": np.float32(1)}
    arrays.model(nodes, {"x": ("f4", [None, 12])}, None, constants)
    np.save("x.npy", SCORES * np.float32([1, 1, 1e4] * 25)[:, None])
    assert measured(arrays, "--input=x.npy", "--labels=y.npy") == accuracy(SCORES, LABELS)


def peak_kib(command, *arguments):
    """A small launcher keeps this process's own peak out of the child's."""
    launcher = (
        "import os, sys; child = os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]);"
        "print(os.wait4(child, 0)[2].ru_maxrss)"
    )
    call = [
        sys.executable,
        "-S",
        "-c",
        launcher,
        command.program,
        "eval",
        "model.onnx",
        "--json",
        "--threads=2",
        *arguments,
    ]
    report, _, peak = subprocess.check_output(call, text=True).rstrip().rpartition("\n")
    return json.loads(report)["samples"], int(peak)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the peak in KiB")
@pytest.mark.parametrize(
    ("few", "many", "side"),
    [(100, 1000, 32), pytest.param(1000, 100_000, 8, marks=pytest.mark.huge)],
)
def test_more_samples_take_no_more_memory(command, few, many, side):
    command.model(
        [node("ReduceMax", ["x"], ["y"], axes=[1, 2], keepdims=0)],
        {"x": ("f4", [1, 1, side, side])},
    )
    peaks = []
    for count in few, many:
        (folder := Path(f"{count}/0")).mkdir(parents=True)
        for at in range(count):
            if at % 1000 == 0:
                Image.new("L", (side, side)).save(first := folder / f"{at}.png")
            else:
                os.link(first, folder / f"{at}.png")
        np.savez_compressed(
            "in.npz", x=np.zeros((count, 1, side, side), "f4"), labels=np.zeros(count, "i8")
        )
        peaks.append([peak_kib(command, "--input", path) for path in (str(count), "in.npz")])
    for before, after in zip(*peaks, strict=True):
        assert (before[0], after[0]) == (few, many)
        assert after[1] < before[1] + 1024, peaks


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the peak in KiB")
def test_labelled_files_take_little_more_memory_than_their_names(command):
    command.identity("f4", [1, 4])
    Image.new("L", (2, 2)).save("first.png")
    Path("in").mkdir()
    peaks = []
    for start, count in (0, 100), (100, 8100):
        for at in range(start, count):
            os.link("first.png", f"in/{at:04}.png")
        Path("y.txt").write_text("0\n" * count)
        peaks.append(peak_kib(command, "--input=in", "--labels=y.txt")[1])
    assert (peaks[1] - peaks[0]) * 1024 / 8000 < 200, peaks
