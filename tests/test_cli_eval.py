"""`demitasse eval`, against NumPy's count."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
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


def save_rows(name):
    """Save each sample in a file of its own, and return the paths."""
    paths = [Path("rows", name.format(at=at, letter="aB"[at % 2])) for at in range(len(SCORES))]
    for path, row in zip(paths, SCORES, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, row)
    return paths


@pytest.mark.parametrize(
    "name", ["{at}.npy", "{at}_{letter}.npy", "{at}/x.npy", "{letter}{at:02}.npy"]
)
def test_files_whose_order_is_in_doubt_are_refused(arrays, name):
    paths = save_rows(name)
    for files in ["rows"], sorted(paths):
        assert "order of the files is in doubt" in refusal(
            arrays, "--input", *files, "--labels=y.npy"
        )
    stated = [f"--input={path}" for path in paths]
    assert measured(arrays, *stated, "--labels=y.npy") == accuracy(SCORES, LABELS)


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("{at}.npy", "", "{path.name},{label}"),
        ("{at}.npy", "", "{path.name} {label}"),
        ("{at}.npy", "Label;File", '{label};"C:\\rows\\{path.name}"'),
        ("{at}.npy", "id,label", "{at},{label}"),
        ("s{at}.npy", ",image,class_id", "0,{path.stem},{label}.0"),
        ("{at}/x.npy", "path\tlabel", "{at}/x.npy\t{label}"),
    ],
)
def test_a_list_may_name_each_labels_file(arrays, name, header, line):
    paths = save_rows(name)
    lines = [line.format(at=at, path=paths[at], label=LABELS[at]) for at in reversed(range(75))]
    arguments = "--input=rows", "--labels=y.csv"
    Path("y.csv").write_text("\n".join([header, *lines]))
    assert measured(arrays, *arguments) == accuracy(SCORES, LABELS)
    Path("y.csv").write_text("\n".join([header, *lines[1:]]))
    assert f'no line names "{paths[-1]}"' in refusal(arrays, *arguments)
    Path("y.csv").write_text("\n".join([header, *lines, lines[0]]))
    assert "a second time" in refusal(arrays, *arguments)


def test_accents_match_whether_or_not_they_are_composed(arrays):
    save_folders([f"e\u0301{letter}" for letter in "abcdefghijkl"])
    Path("y.csv").write_text("\n".join(f"\xe9{letter}" for letter in "abcdefghijkl"), "utf-8")
    assert measured(arrays, "--input=data", "--labels=y.csv") == accuracy(SCORES, LABELS)
    save_rows("\xe9{at}.npy")
    Path("y.csv").write_text("\n".join(f"e\u0301{at},{y}" for at, y in enumerate(LABELS)), "utf-8")
    assert measured(arrays, "--input=rows", "--labels=y.csv") == accuracy(SCORES, LABELS)


def test_the_column_of_labels_is_never_guessed(arrays):
    arguments = "--input=x.npy", "--labels=y.csv"
    lines = [f"{at},{label}" for at, label in enumerate(LABELS)]
    Path("y.csv").write_text("\n".join(["id,label", *lines]))
    assert measured(arrays, *arguments) == accuracy(SCORES, LABELS)
    Path("y.csv").write_text("\n".join(["id,label", *reversed(lines)]))
    assert "in another order" in refusal(arrays, *arguments)
    Path("y.csv").write_text("\n".join(lines))
    assert "column of the labels is in doubt" in refusal(arrays, *arguments)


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
    Path("y.csv").write_text("label\n3\ncat\n")
    assert 'line 3 has "cat"' in refusal(arrays, "--input=x.npy", "--labels=y.csv")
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
    assert "the model has 12 classes, but 11 folders" in refusal(arrays, "--input=data")
    assert measured(arrays, "--input=data", "--labels=classes.txt")[0] == np.sum(LABELS != 11)


def test_a_folder_without_samples_renumbers_nothing(arrays):
    save_folders(list("abcdefghijkl"))
    Path("data/_empty").mkdir()
    shutil.copytree("data/a", "data/@eaDir")
    assert measured(arrays, "--input=data") == accuracy(SCORES, LABELS)
    shutil.rmtree("data/c")
    assert "but 11 folders hold samples" in refusal(arrays, "--input=data")


def test_an_empty_folder_is_a_class_only_if_its_number_is_missing(arrays):
    save_folders([f"class_{at:02}" for at in range(12)])
    shutil.rmtree("data/class_02")
    Path("data/take_2").mkdir()
    assert "but 11 folders hold samples" in refusal(arrays, "--input=data")
    Path("data/class_02").mkdir()
    assert measured(arrays, "--input=data") == accuracy(SCORES[LABELS != 2], LABELS[LABELS != 2])


@pytest.mark.parametrize(("name", "first"), [("{}", 0), ("{}", 1), ("class_{}", 0), ("{}_x", 1)])
def test_numbered_folders_that_have_two_orders_are_refused(arrays, name, first):
    save_folders(names := [name.format(first + at) for at in range(12)])
    assert "order of the classes is in doubt" in refusal(arrays, "--input=data")
    Path("classes.txt").write_text("\n".join(names))
    assert measured(arrays, "--input=data", "--labels=classes.txt") == accuracy(SCORES, LABELS)


@pytest.mark.parametrize(
    "names",
    [
        [f"{at:02}" for at in range(12)],
        [f"{at + 1:02}" for at in range(12)],
        sorted(str(30 * at) for at in range(12)),
    ],
)
def test_numbered_folders_that_have_one_order(arrays, names):
    save_folders(names)
    assert measured(arrays, "--input=data") == accuracy(SCORES, LABELS)


def test_too_few_numbered_folders_are_those_classes(arrays):
    save_folders([str(number) for number in range(12)])
    shutil.rmtree("data/3")
    assert measured(arrays, "--input=data") == accuracy(SCORES[LABELS != 3], LABELS[LABELS != 3])


def test_a_model_that_hides_its_count_of_classes_cannot_shift_them(arrays):
    arrays.model([node("ArgMax", ["x"], ["y"], axis=1)], {"x": ("f4", [None, 12])})
    save_folders(names := list("abcdefghijkl"))
    assert measured(arrays, "--input=data")[1] == np.mean(SCORES.argmax(1) == LABELS)
    Path("classes.txt").write_text("\n".join(["Tiere", *names]))
    assert "may be a header" in refusal(arrays, "--input=data", "--labels=classes.txt")
    for name in names[:6]:
        shutil.rmtree(f"data/{name}")
    assert "only 6 classes are known" in refusal(arrays, "--input=data")


@pytest.mark.parametrize(
    ("delimiter", "quoting", "encoding"),
    [
        (",", csv.QUOTE_ALL, "utf-8-sig"),
        (";", csv.QUOTE_MINIMAL, "cp1252"),
        ("\t", csv.QUOTE_MINIMAL, "utf-16"),
    ],
)
def test_a_list_of_classes_as_spreadsheets_save_it(arrays, delimiter, quoting, encoding):
    save_folders(names := ["z,y", "x;w", *"jihgfedcba"])
    described = [[name, 'café; "two",\nlines'] for name in names]
    numbered = [
        ["Pets"],
        [],
        ["ID", "Class name"],
        *sorted(enumerate(names), key=lambda row: row[1]),
    ]
    for rows in described, numbered:
        with open("classes.csv", "w", newline="", encoding=encoding) as file:
            csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([*rows, ["", ""]])
        assert measured(arrays, "--input=data", "--labels=classes.csv") == accuracy(SCORES, LABELS)


@pytest.mark.parametrize("labels", [[], ["--labels=y.csv"]])
def test_every_unreadable_image_is_named_or_left_out(arrays, labels):
    save_folders(list("abcdefghijkl"))
    paths = sorted(Path("data").glob("*/*"), key=lambda path: int(path.stem))
    Path("y.csv").write_text("".join(f"{path},{LABELS[int(path.stem)]}\n" for path in paths))
    paths[0].write_bytes(b"")
    paths[1].write_text("<html>")
    paths[2].write_bytes(paths[2].read_bytes()[:45])
    told = refusal(arrays, "--input=data", *labels)
    assert "--skip-unreadable" in told
    found = measured(arrays, "--input=data", *labels, "--skip-unreadable")
    assert found == accuracy(SCORES[3:], LABELS[3:])
    assert arrays.found["skipped"] == 3
    assert all(str(path) in told and str(path) in arrays.notes for path in paths[:3])


def test_the_preprocessing_is_printed(arrays):
    save_folders(list("abcdefghijkl"))
    arrays.model([node("Flatten", ["x"], ["y"])], {"x": ("f4", [None, 1, 3, 4])})
    done = arrays("eval", "model.onnx", "--input=data", "--std=0.25")
    assert "--mean 0 --std 0.25" in done.stdout
    assert "stretched" not in done.stderr
    Image.new("L", (40, 8)).save("data/a/wide.png")
    measured(arrays, "--input=data")
    assert "stretched images to 4 by 3" in arrays.notes
    measured(arrays, "--input=data", "--resize=3")
    assert "stretched" not in arrays.notes
    assert "shorter side scaled to 3" in arrays.found["preprocessing"]


def test_a_line_may_describe_its_class(arrays):
    save_folders(names := ["great", "great dane", "7", "70", "a,b", *"cdefghi"])
    for form in "{}, a dog", "{},seven", "{}\tx", "{}":
        lines = [form.format(name) for name in names]
        Path("classes.txt").write_text("\n".join(lines))
        assert measured(arrays, "--input=data", "--labels=classes.txt") == accuracy(SCORES, LABELS)
    Path("classes.txt").write_text("\n".join([*names[:-1], "great white"]))
    shutil.rmtree("data/i")
    assert measured(arrays, "--input=data", "--labels=classes.txt") == accuracy(
        SCORES[LABELS != 11], LABELS[LABELS != 11]
    )


def test_a_list_of_classes_cannot_shift_them_in_silence(arrays):
    save_folders(names := list("abcdefghijkl"))
    arguments = "--input=data", "--labels=classes.txt"
    Path("classes.txt").write_bytes("\r".join(names).encode())
    assert measured(arrays, *arguments) == accuracy(SCORES, LABELS)
    assert "warning" not in arrays.notes
    Path("classes.txt").write_text("\n".join([*names[:3], "", *names[3:]]))
    assert measured(arrays, *arguments) == accuracy(SCORES, LABELS)
    shutil.rmtree("data/l")
    for lines, count in (["Tiere", *names], 13), (["name", *names[:-1]], 11):
        Path("classes.txt").write_text("\n".join(lines))
        assert f"the model has 12 classes, but --labels lists {count}" in refusal(
            arrays, *arguments
        )


def test_a_very_long_line_is_refused_like_any_other(arrays):
    save_folders(list("abcdefghijkl"))
    Path("classes.txt").write_text("cat " * 300_000)
    assert '0 lines name the folder "a"' in refusal(arrays, "--input=data", "--labels=classes.txt")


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
    """A small launcher keeps this process's own peak out of the child's.

    The peak includes the program's own pages, of which a run maps up to 1 MiB more by chance.
    So this is the least of three runs.
    """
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
    runs = [subprocess.check_output(call, text=True).rstrip().rpartition("\n") for _ in range(3)]
    return json.loads(runs[0][0])["samples"], min(int(peak) for _, _, peak in runs)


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
        data = {"x": np.zeros((count, 1, side, side), "f4"), "labels": np.zeros(count, "i8")}
        np.savez_compressed("in.npz", **data)
        safetensors.numpy.save_file(data, "full.safetensors")
        data["x"] = data["x"].astype(ml_dtypes.bfloat16)
        safetensors.numpy.save_file(data, "half.safetensors")
        paths = str(count), "in.npz", "full.safetensors", "half.safetensors"
        peaks.append([peak_kib(command, "--input", path) for path in paths])
    for before, after in zip(*peaks, strict=True):
        assert (before[0], after[0]) == (few, many)
        assert after[1] < before[1] + 1024, peaks


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the peak in KiB")
def test_labelled_files_take_little_more_memory_than_their_names(command):
    command.identity("f4", [1, 4])
    Image.new("L", (2, 2)).save("first.png")
    Path("in").mkdir()
    peaks = []
    # With fewer files, the chance part of a peak would be as large as what is measured.
    for start, count in (0, 100), (100, 30_100):
        for at in range(start, count):
            os.link("first.png", f"in/{at:05}.png")
        Path("y.txt").write_text("0\n" * count)
        peaks.append(peak_kib(command, "--input=in", "--labels=y.txt")[1])
    assert (peaks[1] - peaks[0]) * 1024 / 30_000 < 200, peaks
