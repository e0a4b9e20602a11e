"""What `demitasse run` prints and saves, and how it fails."""

import os
import resource
import signal
import subprocess
import sys
import zipfile
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
import safetensors.numpy
from caffe2_nets import fill, net, op
from command import assert_same
from onnx_models import node

X = np.float32([[0.5, -2, 7, 7, 1, 3]])
CHAIN = [node("Add", ["x", "x"], ["twice"]), node("Mul", ["twice", "x"], ["y"])]


@pytest.fixture
def chain(command):
    command.model(CHAIN, {"x": X}, ["y", "twice"])
    np.save("x.npy", X)
    return command


def classifier(command, scores):
    """A model that gives its input as a row of scores, or as the class, for each sample."""
    declared = {"x": (scores.dtype, [1, 1, scores.shape[1]])}
    command.model([node("Reshape", ["x", "row"], ["y"])], declared, constants={"row": [1, -1]})
    np.save("x.npy", scores[:, None])


def words(text):
    return [line.split() for line in text.splitlines()]


def test_every_output_is_saved_and_nothing_is_printed(chain):
    for name, load in [("OUT.NPZ", np.load), ("out.safetensors", safetensors.numpy.load_file)]:
        done = chain.run("--input", "x.npy", "--output", name, "--threads", "2")
        assert done.stdout == done.stderr == ""
        outputs = dict(load(name))
        assert outputs.keys() == {"y", "twice"}
        assert_same(outputs["y"], 2 * X * X)
        assert_same(outputs["twice"], 2 * X)


def test_npy_takes_a_single_output(chain):
    assert "--fetch" in chain.refusal("--input", "x.npy", "--output", "y.npy")
    chain.run("--input", "x.npy", "--output", "y.npy", "--fetch", "twice", "--fetch", "twice")
    assert_same(np.load("y.npy"), 2 * X)


def test_fetching_an_unknown_name_is_refused(chain):
    assert '"thrice"' in chain.refusal("--input", "x.npy", "--fetch", "thrice")


def test_a_model_without_inputs(command):
    command.model([node("Add", ["c", "c"], ["y"])], {}, ["y", "y"], constants={"c": X})
    assert_same(command.outputs()["y"], 2 * X)
    np.save("x.npy", X)
    assert "takes no input" in command.refusal("--input", "x.npy")


@pytest.mark.parametrize(
    "name", ["/layer/Conv_output_0", "onnx::Add_0", "gpu_0/data", "y:0", "a..b", "50%", "é 数"]
)
def test_ordinary_names_come_back_unchanged(command, name):
    command.model([node("Identity", [name + "_in"], [name])], {name + "_in": X})
    np.savez("in.npz", **{name + "_in": X, "other": -X})
    assert_same(command.outputs("--input", "in.npz")[name], X)


@pytest.mark.parametrize(
    "name", ["../../y", "/a/../../y", "..\\y", "//host/y", "C:/y", "y\0z", "\x1b[2J\x9b\ny"]
)
def test_other_names_cannot_steer_a_path(command, name):
    command.model([node("Identity", ["x"], [name])], {"x": X})
    np.save("x.npy", X)
    [(key, y)] = command.outputs("--input", "x.npy").items()
    assert_same(y, X)
    assert unquote(key) == name
    assert key in command.notes
    with zipfile.ZipFile("out.npz") as archive:
        [entry] = archive.namelist()
    assert entry.isprintable()
    assert not {"/", "\\", ":"} & set(entry)


def test_names_cannot_send_escape_codes(command):
    name = "\x1b[2J\x9b\x07\u202e"
    command.model([node("Add", [name, name], [name + "y"], name)], {name: X})
    np.save("x.npy", X.astype("f8"))
    for arguments, status in [
        (["run"], 1),
        (["run", "--input", "x.npy"], 0),
        (["inspect"], 0),
        (["inspect", "--json"], 0),
        (["bench", "--runs", "1"], 0),
        (["bench", "--runs", "1", "--json"], 0),
    ]:
        done = command(*arguments, "model.onnx", status=status)
        assert "[2J" in done.stdout + done.stderr
        assert (done.stdout + done.stderr).replace("\n", "").isprintable()


def test_a_classifier_shows_its_top_classes(command):
    classifier(command, X)
    assert words(command.run("--input", "x.npy").stdout) == [
        ["y:", "float32", "[1,", "6]"],
        ["class", "score"],
        ["2", "7.0000"],
        ["3", "7.0000"],
        ["5", "3.0000"],
        ["4", "1.0000"],
        ["0", "0.50000"],
    ]


def test_a_batch_is_labelled_with_its_files(command):
    classifier(command, np.concatenate([X, -X]))
    np.save("one.npy", X[:, ::-1])
    rows = words(command.run("--input", "one.npy", "--input", "x.npy").stdout)[2:]
    assert [row[:2] for row in rows] == [["one.npy", "2"], ["x.npy[0]", "2"], ["x.npy[1]", "1"]]


def test_a_long_batch_is_abridged(command):
    classifier(command, np.repeat(np.concatenate([X, -X]), [30, 70], axis=0))
    done = command.run("--input", "x.npy")
    assert len(done.stdout.splitlines()) < 20
    assert "and 90 more" in done.stdout
    assert "1 (70x), 2 (30x)" in done.stdout
    assert done.stderr == ""


def test_a_class_given_as_an_integer(command):
    classifier(command, np.int64([[7], [0]]))
    rows = words(command.run("--input", "x.npy").stdout)[1:]
    assert rows == [["sample", "class"], ["0", "7"], ["1", "0"]]


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (np.arange(24).reshape(2, 3, 4), "min 0, mean 11.500, max 23\n  values: 0, 1, 2, 3,"),
        (np.float32([np.nan, 1e-9, 4]), "min 1.0000e-9, mean 2.0000, max 4.0000, 1 NaN"),
        (np.uint64(2**64 - 1), f"values: {2**64 - 1}\n"),
        (np.array([True, False]), "values: true, false\n"),
        (np.zeros((0, 2), "f4"), "no values"),
    ],
)
def test_other_outputs_are_summarized(command, x, expected):
    command.identity(x.dtype, x.shape)
    np.save("x.npy", x)
    printed = command.run("--input", "x.npy").stdout
    assert printed.startswith(f"y: {x.dtype} {list(x.shape)}\n")
    assert expected in printed


def test_warnings_are_printed_unless_the_run_fails(chain):
    sign = node("BipolarQuant", ["r", "scale"], ["y"], domain="qonnx.custom_op.general")
    chain.model([node("Relu", ["x"], ["r"]), sign], {"x": X}, constants={"scale": np.float32(1)})
    assert chain.run("--input", "x.npy").stderr.startswith("warning: ")
    assert "is missing" in chain.refusal()


def test_a_cut_off_model_is_refused(chain):
    whole = Path("model.onnx").read_bytes()
    for length in [0, 1, len(whole) // 2, len(whole) - 1]:
        Path("model.onnx").write_bytes(whole[:length])
        assert "model.onnx" in chain.refusal("--input", "x.npy")


@pytest.mark.parametrize("name", ["my model.pb", "k=v.ONNX", "modèle 模型", "net.pbtxt"])
def test_a_model_is_recognized_by_content_under_any_name(chain, name):
    text = b'op { type: "Sum" input: ["x", "x"] output: "twice" }'
    for contents in Path("model.onnx").read_bytes(), net(op("Sum", "x x", "twice")), text:
        Path(name).write_bytes(contents)
        chain("run", name, "--input", "x.npy", "--fetch", "twice", "--output", "OUT.NPY")
        assert_same(np.load("OUT.NPY"), 2 * X)


def test_swapped_nets_are_named(chain):
    Path("init.pb").write_bytes(net(fill("b", X)))
    Path("predict.pb").write_bytes(net(op("Add", "x b", "y")))
    chain("run", "predict.pb", "--init", "init.pb", "--input", "x.npy")
    done = chain("run", "init.pb", "--init", "predict.pb", "--input", "x.npy", status=1)
    assert "swapped" in done.stderr


def test_a_git_lfs_pointer_is_named_wherever_a_model_goes(command):
    Path("lfs").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    Path("net").write_bytes(net(op("Relu", "x", "y")))
    for arguments in "run lfs", "run net --init lfs", "compress lfs --output out.onnx":
        assert "Git LFS pointer" in command(*arguments.split(), status=1).stderr


def test_a_missing_model_is_refused(command):
    assert command.refusal().count("No such file") == 1


def test_a_wrong_shape_is_refused(chain):
    np.save("x.npy", np.zeros((1, 5), "f8"))
    message = chain.refusal("--input", "x.npy")
    assert "[1, 5]" in message
    assert "[1, 6]" in message


def test_a_missing_input_is_refused(chain):
    assert 'input "x" is missing' in chain.refusal()


def test_an_unknown_operator_is_refused(chain):
    chain.model([node("Frobnicate", ["x"], ["y"])], {"x": X})
    assert "Frobnicate" in chain.refusal("--input", "x.npy")


@pytest.mark.parametrize(
    "arguments", [["--output", "out.txt"], ["--threads", "0"], ["--frobnicate"], ["--input"]]
)
def test_wrong_usage_has_status_2(chain, arguments):
    assert arguments[0] in chain.run(*arguments, status=2).stderr


@pytest.mark.parametrize("path", ["absent/out.npz", "folder.npz", "x.npy/out.npz"])
def test_a_bad_output_path_is_reported_before_the_inputs_are_read(chain, path):
    Path("folder.npz").mkdir()
    assert f'cannot write "{path}"' in chain.refusal("--input", "absent.npy", "--output", path)


@pytest.mark.parametrize("name", ["out.npy", "out.npz", "out.safetensors"])
def test_an_earlier_output_survives_a_failed_write(chain, name):
    Path(name).write_text("earlier")
    arguments = ["--input", "x.npy", "--fetch", "y", "--output", name]
    refusal = chain.refusal(*arguments, preexec_fn=lambda: limit_file_size(signal.SIG_IGN))
    assert "cannot write" in refusal
    assert Path(name).read_text() == "earlier"


@pytest.fixture(params=["run", "compress"])
def writer(request, command):
    """The arguments of a command that writes some kilobytes over the file out.npz."""
    x, w = np.ones((1, 64), "f4"), np.random.default_rng(0).random((64, 1024), "f4")
    command.model([node("MatMul", ["x", "w"], ["y"])], {"x": x}, constants={"w": w})
    np.save("x.npy", x)
    Path("out.npz").write_text("earlier")
    before = set(Path().iterdir())
    source = ["--input"] if request.param == "run" else ["--bits", "4", "--calibrate"]
    yield [request.param, "model.onnx", "--output", "out.npz", *source, "x.npy"]
    assert Path("out.npz").read_text() == "earlier"
    assert set(Path().iterdir()) == before


def limit_file_size(handler):
    signal.signal(signal.SIGXFSZ, handler)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))


def test_a_full_disk_changes_no_file(command, writer):
    done = command(*writer, status=1, preexec_fn=lambda: limit_file_size(signal.SIG_IGN))
    assert 'cannot write "out.npz": File too large' in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has nameless files")
def test_being_killed_in_the_middle_of_writing_changes_no_file(command, writer):
    command(*writer, status=-signal.SIGXFSZ, preexec_fn=lambda: limit_file_size(signal.SIG_DFL))


def test_an_interrupt_changes_no_file(command, writer):
    def restore_default():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    Path("x.npy").unlink()
    os.mkfifo("x.npy")
    process = subprocess.Popen([command.program, *writer], preexec_fn=restore_default)
    # Opening the pipe waits until the command reads its input.
    with open("x.npy", "wb"):
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT


def test_an_output_keeps_its_link_and_permissions(chain):
    chain.run("--input", "x.npy", "--output", "real.npz", umask=0o022)
    assert Path("real.npz").stat().st_mode & 0o777 == 0o644
    Path("real.npz").chmod(0o600)
    Path("out.npz").symlink_to("real.npz")
    assert list(chain.outputs("--input", "x.npy", "--fetch", "twice")) == ["twice"]
    assert Path("out.npz").is_symlink()
    assert Path("real.npz").stat().st_mode & 0o777 == 0o600


def test_an_output_follows_links_to_a_file_that_is_not_there_yet(chain):
    Path("folder").mkdir()
    Path("out.npz").symlink_to("folder/link")
    Path("folder/link").symlink_to("real.npz")
    chain.run("--input", "x.npy", "--fetch", "twice", "--output", "out.npz")
    assert list(np.load("folder/real.npz")) == ["twice"]

    Path("loop.npz").symlink_to("loop.npz")
    assert "loop.npz" in chain.refusal("--input", "x.npy", "--output", "loop.npz")
    assert Path("loop.npz").is_symlink()


def test_a_closed_pipe_ends_quietly(chain):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert chain.run("--input", "x.npy", stdout=pipe).stderr == ""
        chain.run(stderr=pipe, status=1)


def test_an_output_may_have_a_long_name(command):
    command.identity("f4", [2])
    np.save("x.npy", np.float32([1, 2]))
    name = "y" * 243 + ".npy"
    command.run("--input=x.npy", "--output", name, "--max-memory=0.5G")
    assert np.load(name).tolist() == [1, 2]
