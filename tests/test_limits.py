"""Small files that ask for much memory or time are refused, and those within the limits are not."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from caffe2_nets import net, op
from onnx import TensorProto, helper, numpy_helper
from onnx_models import make_model, node
from PIL import Image

import demitasse as dt

MIB = 1 << 20
ONE = np.ones((1, 1, 1, 1), "f4")
LIMIT = "but the memory limit is 16.0 MiB"


def ints(*values):
    return np.array(values, "i8")


def load(nodes, constants=None, x=ONE, outputs=None, **options):
    model = make_model(nodes, {"x": x}, outputs, constants)
    return dt.load(model.SerializeToString(), **{"max_memory": 16 * MIB, **options})


def ones(name, *shape):
    """The nodes that fill a constant."""
    return [
        node("Constant", [], [f"{name} shape"], value_ints=shape),
        node(
            "ConstantOfShape",
            [f"{name} shape"],
            [name],
            value=numpy_helper.from_array(ONE[0, 0, 0]),
        ),
    ]


def chain(kind, length):
    return [node(kind, [f"v{at}" if at else "x"], [f"v{at + 1}"]) for at in range(length)]


HUGE = {
    "fill": (ones("y", 1 << 18, 1 << 18), {}),
    "pad": ([node("Pad", ["x", "p"], ["y"])], {"p": ints(*[0] * 7, 1 << 36)}),
    "tile": ([node("Tile", ["x", "p"], ["y"])], {"p": ints(1, 1, 1 << 18, 1 << 18)}),
    "expand": ([node("Expand", ["x", "p"], ["y"])], {"p": ints(1 << 36)}),
    "range": ([node("Range", [*"abc"], ["y"])], {"a": 0, "b": 1 << 35, "c": 1}),
    "resize": ([node("Resize", ["x", "", "", "p"], ["y"])], {"p": ints(1, 1, 1 << 18, 1 << 18)}),
    "conv": ([node("Conv", ["x", "w"], ["y"], pads=[0, 0, 1 << 18, 1 << 18])], {"w": ONE}),
}


@pytest.mark.parametrize(("nodes", "constants"), HUGE.values(), ids=HUGE)
def test_a_huge_tensor_is_refused_at_load(nodes, constants):
    with pytest.raises(MemoryError, match=rf'node "y" .* needs 256.0 GiB, {LIMIT}'):
        load(nodes, constants)


def test_a_huge_sparse_tensor_is_refused():
    values, indices = numpy_helper.from_array(ONE.ravel(), "b"), numpy_helper.from_array(ints(0))
    model = make_model([node("Identity", ["b"], ["y"])], {})
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [1 << 23]))
    with pytest.raises(MemoryError, match=f'initializer "b": .* {LIMIT}'):
        dt.load(model.SerializeToString(), max_memory=16 * MIB)


def test_external_data_counts_each_time_that_it_is_read(command):
    Path("data").write_bytes(bytes(6 * MIB))
    model = make_model([node("Sum", [*"abc"], ["y"])], {})
    for name in "abc":
        model.graph.initializer.add(
            name=name,
            data_type=TensorProto.UINT8,
            dims=[6 * MIB],
            data_location=TensorProto.EXTERNAL,
            external_data=[{"key": "location", "value": "data"}],
        )
    Path("model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(MemoryError, match=f'initializer "c": .* {LIMIT}, with 12.0 MiB in use'):
        dt.load("model.onnx", max_memory=16 * MIB)
    with pytest.raises(MemoryError, match=LIMIT):
        dt.compress("model.onnx", "out.onnx", bits=4, max_memory=16 * MIB)
    arguments = ["model.onnx", "--bits", "4", "--output", "out.onnx", "--max-memory", "16M"]
    assert LIMIT in command("compress", *arguments, status=1).stderr


def test_only_what_is_alive_at_once_counts():
    x = np.ones((1, 3 * MIB // 2), "f4")
    steps = [node("Concat", step.input, step.output, axis=0) for step in chain("Concat", 20)]
    model = load(steps, x=x)
    assert [model.run({"x": x})["v20"].shape for _ in range(3)] == [x.shape] * 3
    with pytest.raises(MemoryError, match=f'node "v3" .* {LIMIT}, with 12.0 MiB in use'):
        load(steps, x=x, outputs=["v1", "v2", "v20"])
    assert load([*ones("v0", *x.shape), node("Neg", ["v0"], ["v1"]), *steps[1:]]).run({"x": ONE})


def test_a_shape_that_depends_on_values_is_checked_in_the_run():
    model = load([node("Expand", ["one", "x"], ["y"])], {"one": ONE}, x=ints(1))
    with pytest.raises(MemoryError, match=LIMIT):
        model.run({"x": ints(4 * MIB)})
    assert model.run({"x": ints(3 * MIB)})["y"].size == 3 * MIB


def test_the_outputs_of_a_batch_count_together():
    model = load([node("Expand", ["x", "p"], ["y"])], {"p": ints(MIB)})
    assert len(model.run({"x": np.ones((2, 1, 1, 1), "f4")})["y"]) == 2
    with pytest.raises(MemoryError, match=LIMIT):
        model.run({"x": np.ones((100, 1, 1, 1), "f4")})


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("kind", ["MatMul", "Conv"])
def test_packing_counts(kind, optimize):
    """A lone filter is padded to a whole vector of them."""
    size = MIB // 2
    x, w = ((1, size), (size, 1)) if kind == "MatMul" else [(1, size, 1, 1)] * 2
    x, nodes = np.ones(x, "f4"), [*ones("w", *w), node(kind, ["x", "w"], ["y"])]
    with pytest.raises(MemoryError, match=f"packing .* {LIMIT}"):
        load(nodes, x=x, optimize=optimize).run({"x": x})
    assert load(nodes, x=x, optimize=optimize, max_memory=None).run({"x": x})["y"].item() == size


def test_thresholds_are_not_repeated_for_each_filter():
    """With 255 of them for each, the layer would take 40 MiB."""
    filters, quant = 40_000, {"domain": "qonnx.custom_op.general", "signed": 0, "narrow": 0}
    nodes = [
        *ones("w", filters, 1, 1, 1),
        *ones("v", 1, filters, 1, 1),
        node("Conv", ["x", "w"], ["wide"]),
        node("Quant", ["wide", "one", "zero", "eight"], ["levels"], **quant),
        node("Conv", ["levels", "v"], ["y"]),
    ]
    constants = {"zero": np.float32(0), "one": np.float32(1), "eight": np.float32(8)}
    model = load(nodes, constants, max_memory=32 * MIB)
    assert [step.operator for step in model.steps()] == ["Conv", "Conv"]
    assert model.run({"x": 3 * ONE})["y"].item() == 3 * filters


def test_shared_weights_count_each_time_that_they_are_packed():
    def layers(strides):
        return [
            node("Conv", [f"v{at}" if at else "x", "w"], [f"v{at + 1}"], strides=[stride] * 2)
            for at, stride in enumerate(strides)
        ]

    weights = {"w": np.random.default_rng(0).random((512, 512, 1, 1), "f4")}
    # Layers that are alike share one packing.
    load(layers([1] * 20), weights, x=("f4", [1, 512, 1, 1]))
    with pytest.raises(MemoryError, match=rf'node "v1\d" .* {LIMIT}'):
        load(layers(range(1, 21)), weights, x=("f4", [1, 512, 1, 1]))


def test_the_padding_under_a_tiny_result_counts():
    conv = node("Conv", ["x", "w"], ["y"], pads=[1 << 16, 1 << 12] * 2, strides=[1 << 12] * 2)
    with pytest.raises(MemoryError, match=f"the padded input needs .* {LIMIT}"):
        load([conv], {"w": np.ones((1, 1, 2, 2), "f4")}).run({"x": ONE})


@pytest.mark.parametrize(
    ("step", "shape"),
    [
        (node("TopK", ["x", "k"], ["y", "i"]), [4 * MIB]),
        (node("SpaceToDepth", ["x"], ["y"], blocksize=2048), [1, 1, 2048, 2048]),
        (node("DepthToSpace", ["x"], ["y"], blocksize=2048), [1, 4 * MIB, 1, 1]),
    ],
)
def test_tables_of_positions_count(step, shape):
    x = np.zeros(shape, "u1")
    with pytest.raises(MemoryError, match=f"needs 32.0 MiB, {LIMIT}"):
        load([step], {"k": ints(1)}, x=x).run({"x": x})


def test_long_names_and_lists_are_abridged():
    (step,) = load([node("Neg", ["x"], ["y"], name="é" * 100_000 + "!")]).steps()
    assert step.name == f"{'é' * 64} ... {'é' * 64}!"
    with pytest.raises(ValueError, match=r"\[0, 1, 2, .* \.\.\. .*99999\]") as refusal:
        load([node("Transpose", ["x"], ["y"], perm=range(100_000))])
    assert len(str(refusal.value)) < 5000


def test_an_init_net_counts_in_a_workspace_too():
    init = net(op("ConstantFill", "", "w", shape=[3 * MIB]))
    step = net(op("Add", "w x", "y"))
    workspace = dt.Workspace({"x": np.float32([1])})
    with pytest.raises(MemoryError, match=f"{LIMIT}, with 12.0 MiB in use"):
        workspace.run(dt.load(step, init, max_memory=16 * MIB))
    assert list(workspace) == ["x"]
    with pytest.raises(MemoryError, match=r"limit is 8\.0 MiB"):
        dt.load(step, init, max_memory=8 * MIB)


@pytest.mark.parametrize(("value", "error"), [(-1, ValueError), (0, ValueError), ("4G", TypeError)])
def test_the_limit_is_a_count_of_bytes(value, error):
    with pytest.raises(error, match="max_memory"):
        load(chain("Relu", 1), max_memory=value)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells the machine's memory")
def test_by_default_a_fill_of_most_of_the_machine_is_refused(command):
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    command.model(ones("y", machine * 3 // 4 // 4), {})
    assert "but the memory limit is" in command.refusal()


@pytest.mark.parametrize("name", ["run", "inspect", "bench", "verify"])
def test_every_command_takes_the_limit(command, name):
    command.model(ones("y", MIB), {})
    refusal = command(name, "model.onnx", "--max-memory", "3MiB", status=1).stderr
    assert "needs 4.0 MiB, but the memory limit is 3.0 MiB" in refusal
    assert "--max-memory" in command(name, "model.onnx", "--max-memory", "much", status=2).stderr


@pytest.mark.parametrize("name", ["inspect", "bench"])
def test_a_huge_input_is_not_made_up(command, name):
    command.identity("f4", [1, 1 << 40])
    assert "memory limit" in command(name, "model.onnx", status=1).stderr


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors", "x.png"])
def test_an_input_file_is_refused_by_its_header(command, name):
    command.identity("f4", None)
    zeros = np.zeros((2048, 1024), "u1").view("f4")
    np.save("x.npy", zeros)
    np.savez_compressed("x.npz", x=zeros)
    safetensors.numpy.save_file({"x": zeros}, "x.safetensors")
    Image.new("L", (1024, 512)).save("x.png")
    assert "memory limit is 1.00 MiB" in command.refusal("--input", name, "--max-memory", "1M")
    command.run("--input", name, "--max-memory", "16M", "--output", "out.npy")


def test_the_arrays_of_a_zip_bomb_count_together(command):
    names = [f"x{at}" for at in range(20)]
    command.model([node("Identity", ["x0"], ["y"])], dict.fromkeys(names, ("u1", None)))
    np.savez_compressed("x.npz", **dict.fromkeys(names, np.zeros(MIB, "u1")))
    assert all(entry.file_size > MIB for entry in zipfile.ZipFile("x.npz").infolist())
    assert 'array "x16"' in command.refusal("--input", "x.npz", "--max-memory", "16M")


def test_resizing_an_image_counts(command):
    command.identity("f4", [1, 1, 60_000, 1])
    Image.new("L", (60_000, 1)).save("x.png")
    assert "resizing the image" in command.refusal("--input", "x.png", "--max-memory", "1G")


def test_one_tensor_under_many_names_counts_when_it_is_written(command):
    names = [f"y{at}" for at in range(20)]
    command.model([*ones("w", MIB // 4), *(node("Identity", ["w"], [y]) for y in names)], {}, names)
    assert "writing the outputs needs 20.00 MiB" in command.refusal("--max-memory", "16M")


def test_a_file_without_end_is_refused(command):
    command.identity("f4", None)
    np.save("x.npy", ONE)
    for arguments, start in [
        ("/dev/stdin", "/dev/null"),
        ("model.onnx --input /dev/stdin", "x.npy"),
    ]:
        with subprocess.Popen(["cat", start, "/dev/zero"], stdout=subprocess.PIPE) as endless:
            done = command(
                "run", *arguments.split(), "--max-memory=1M", stdin=endless.stdout, status=1
            )
        assert "memory limit" in done.stderr


@pytest.mark.parametrize(
    ("nodes", "x", "message"),
    [
        (chain("Relu", 1), ("f4", [None] * 65), 'input "x": it has 65 axes, but the limit is 64'),
        (ones("y", *[1] * 65), ONE, "a tensor has 65 axes, but the limit is 64"),
        (ones("y", *[1] * 20_000), ONE, "has 20000 numbers, but the limit is 16384"),
        (ones("y", 1 << 20, 0, 1 << 20), ONE, "span 1099511627776 values, but the limit is"),
        (
            [node("Split", ["x"], [str(at) for at in range(20_000)])],
            ONE,
            "20000 outputs, but the limit is 16384",
        ),
        (
            [node("MaxPool", ["x"], ["y"], kernel_shape=[500_000])],
            ("f4", [1, 1, 1_000_000]),
            "read each element 250001 times, but the limit is 4096",
        ),
        (
            [node("MaxPool", ["x"], ["y"], kernel_shape=[10**6] * 2, pads=[10**6 - 1, 0] * 2)],
            ("f4", [1, 1, 2, 10**6]),
            "read each element 1500001 times",
        ),
        (
            [node("LRN", ["x"], ["y"], size=999_999)],
            ("f4", [1, 1_000_000, 1, 1]),
            "covers 999999 channels, but the limit is 4096",
        ),
    ],
)
def test_shapes_and_windows_have_limits(nodes, x, message):
    with pytest.raises(ValueError, match=message):
        load(nodes, x=x)


def field(tag, body):
    """A protobuf field that holds a message."""
    whole = onnx.TensorProto(raw_data=body).SerializeToString()
    return bytes([tag << 3 | 2]) + whole[1:]


@pytest.mark.parametrize(
    "file",
    [
        lambda count: b"\x08\x07" + field(7, field(1, b"") * count),
        lambda count: b"\x08\x07" + field(7, field(1, field(5, b"") * count)),
        lambda count: field(1, b"net") + field(2, b"") * count,
        lambda count: b"op { " + b"arg{}" * count + b"}",
    ],
    ids=["nodes", "attributes", "operators", "text"],
)
def test_a_graph_has_a_limit_on_its_parts(file):
    with pytest.raises(ValueError, match=r"limit is 2097152|more than 2097152"):
        dt.load(file(2_100_000))


def test_subgraphs_and_groups_cannot_exhaust_the_stack(tmp_path):
    model = make_model(chain("Relu", 1), {"x": ONE}).SerializeToString()
    graph = b""
    for _ in range(5000):
        graph = field(1, field(4, b"If") + field(5, field(6, graph)))
    with pytest.raises(ValueError, match="recursion limit"):
        dt.load(model + field(7, graph))
    with pytest.raises(ValueError, match="recursion limit"):
        dt.compress(model + field(7, graph), tmp_path / "out.onnx", bits=4)
    with pytest.raises(ValueError, match="recursion limit"):
        dt.load(model + b"\x7b" * 100_000)


def test_compressing_does_not_follow_a_cycle(tmp_path):
    nodes = [node("Identity", ["w"], ["w"])] * 1000
    model = make_model(nodes, {"x": ONE}, constants={"w": ONE}).SerializeToString()
    with pytest.raises(ValueError, match='"w" is defined twice'):
        dt.compress(model, tmp_path / "out.onnx", bits=4)


def test_empty_inputs_and_unreachable_taps_take_no_time():
    """Visiting each for every result would take billions of steps."""
    join = node("Concat", ["b", *["empty"] * 10_000], ["y"], axis=1)
    model = load([*ones("b", MIB, 1), *ones("empty", MIB, 0), join])
    np.testing.assert_array_equal(model.run({"x": ONE})["y"], np.ones((MIB, 1)))

    spread = node("ConvTranspose", ["b", "w"], ["y"])
    model = load([*ones("b", 1, 1, 1), *ones("w", 1, 1, 300_000), spread], max_memory=None)
    np.testing.assert_array_equal(model.run({"x": ONE})["y"], np.ones((1, 1, 300_000)))


def test_a_long_graph_runs():
    model = load(chain("Neg", 20_001), max_memory=None)
    assert model.run({"x": ONE})["v20001"].item() == -1


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
@pytest.mark.parametrize("mebibytes", [320, 512, 768])
def test_many_threads_leave_room_under_a_cap_on_address_space(command, mebibytes):
    import resource

    # The first steps start the threads, and the later ones need new buffers.
    nodes = [
        node("Expand", ["x", "shape"], ["a"]),
        node("CumSum", ["a", "axis"], ["b"]),
        node("Add", ["a", "b"], ["c"]),
        node("Concat", ["b", "c"], ["d"], axis=0),
        node("ReduceMax", ["d"], ["y"], keepdims=0),
    ]
    constants = {"shape": np.int64([2048, 2048]), "axis": np.int64(1)}
    command.model(nodes, {"x": np.float32([1])}, constants=constants)
    np.save("x.npy", np.float32([1]))

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (mebibytes << 20,) * 2)

    assert command.outputs("--input=x.npy", "--threads=64", preexec_fn=cap)["y"] == 2049
