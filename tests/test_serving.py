"""What a long-running process needs: timeouts, Ctrl-C, threads, forks and memory that returns."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from onnx_models import make_model, node

import demitasse as dt

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or forks")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

# Far above what a stop takes on a busy machine, and below what the long models do if left to run.
PATIENCE = 5


def ones(*shape):
    return np.ones(shape, np.float32)


def open_model(nodes, ranks, constants=None):
    inputs = {name: (np.float32, [None] * rank) for name, rank in ranks.items()}
    return make_model(nodes, inputs, constants=constants).SerializeToString()


PRODUCT = open_model([node("MatMul", ["a", "b"], ["y"])], {"a": 2, "b": 2})
CONV = [node("Conv", ["x", "w"], ["y"])]
# A convolution of two constants, which a load computes.
FOLDED = open_model(
    [node("Expand", ["one", "long"], ["x"]), node("Expand", ["one", "half"], ["w"]), *CONV],
    {},
    {"one": ones(), "long": np.array([1, 1, 1 << 21]), "half": np.array([1, 1, 1 << 20])},
)
# It updates a table in place, and then takes long.
UPDATE = b"""
    op { type: "ScatterWeightedSum" input: ["table", "one", "ids", "rows", "one"] output: "table" }
    op { type: "SparseLengthsSum" input: ["wide", "keys", "lengths"] output: "pooled" }
"""


def bag(long):
    count, width = (1 << 14, 1 << 23) if long else (2, 3000)
    keys, lengths = np.zeros(count, np.int32), np.array([count], np.int32)
    return {"wide": ones(1, width), "keys": keys, "lengths": lengths}


def update_workspace():
    table = {"table": ones(3, 2), "one": ones(1), "ids": np.array([2]), "rows": ones(1, 2)}
    return dt.Workspace(table | bag(True))


def unary(operator, rank, **attributes):
    return open_model([node(operator, ["x"], ["y"], **attributes)], {"x": rank})


# Each has a model, and its inputs for a long run or for a short one.
LONG_OPERATORS = {
    "a product": (PRODUCT, lambda long: dict.fromkeys("ab", ones(*[6000 if long else 9] * 2))),
    "many products": (
        open_model([node("MatMul", ["a", "b"], ["y"])], {"a": 4, "b": 3}),
        lambda long: {"a": ones(2000 if long else 2, 1, 1, 999), "b": ones(3000, 999, 1)},
    ),
    "one row of a convolution": (
        open_model(CONV, {"x": 3, "w": 3}),
        lambda long: {
            "x": ones(1, 1, (1 << 20) + (1 << 20 if long else 9)),
            "w": ones(1, 1, 1 << 20),
        },
    ),
    "a packed layer": (
        open_model(CONV, {"x": 4}, {"w": ones(1, 1, 500, 500)}),
        lambda long: {"x": ones(1, 1, *[2000 if long else 502] * 2)},
    ),
    "one row of a pool": (
        unary("MaxPool", 3, kernel_shape=[4000]),
        lambda long: {"x": ones(1, 1, 1 << 23 if long else 4009)},
    ),
    "one pixel of LRN": (
        unary("LRN", 4, size=4095),
        lambda long: {"x": ones(1, 1 << 23 if long else 9, 1, 1)},
    ),
    "a transposed convolution": (
        open_model([node("ConvTranspose", ["x", "w"], ["y"])], {"x": 3, "w": 3}),
        lambda long: {
            "x": ones(1, 4096, 8192 if long else 1),
            "w": ones(4096, 1, 8192 if long else 3),
        },
    ),
    "one bag": (
        b'op { type: "SparseLengthsSum" input: ["wide", "keys", "lengths"] output: "y" }',
        bag,
    ),
}


@contextlib.contextmanager
def stops_with(exception, match=None):
    start = time.monotonic()
    with pytest.raises(exception, match=match):
        yield
    assert time.monotonic() - start < PATIENCE


@contextlib.contextmanager
def signal_soon(handler=signal.default_int_handler):
    previous = signal.signal(signal.SIGINT, handler)
    timer = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    timer.start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGINT, previous)


def fork(work):
    """Do `work` in a child, and return the child's id. It ends with status 0 if all went well."""
    if child := os.fork():
        return child
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        work()
        os._exit(0)
    finally:
        os._exit(1)


def status(child):
    return os.waitpid(child, 0)[1]


def helpers():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((task / "comm").read_text())
    return names.count("demitasse\n")


def eventually(condition):
    """A thread names itself after it starts, and is listed for a moment after it ends."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def multiply(model, size=300):
    assert (model.run(dict.fromkeys("ab", ones(size, size)))["y"] == size).all()


class TestStopping:
    @pytest.mark.parametrize("threads", [1, 2])
    @pytest.mark.parametrize("case", LONG_OPERATORS)
    def test_a_timeout_stops_an_operator_and_the_model_goes_on(self, case, threads):
        contents, inputs = LONG_OPERATORS[case]
        model, long = dt.load(contents, threads=threads), inputs(True)
        expected = model.run(inputs(False))["y"]
        with stops_with(TimeoutError, "took longer than the timeout of 200ms"):
            model.run(long, timeout=0.2)
        np.testing.assert_array_equal(model.run(inputs(False), timeout=60)["y"], expected)

    @pytest.mark.parametrize("threads", [1, 2])
    def test_ctrl_c_stops_an_operator(self, threads):
        contents, inputs = LONG_OPERATORS["one row of a convolution"]
        model, long = dt.load(contents, threads=threads), inputs(True)
        with stops_with(KeyboardInterrupt), signal_soon():
            model.run(long)
        assert (model.run(inputs(False))["y"] == 1 << 20).all()

    def test_a_handler_may_run_the_model_that_it_interrupts(self):
        contents, inputs = LONG_OPERATORS["a packed layer"]
        model, long = dt.load(contents), inputs(True)

        def handler(*_):
            raise LookupError(model.run(inputs(False))["y"].max())

        with stops_with(LookupError, "250000"), signal_soon(handler):
            model.run(long)

    def test_a_load_stops(self):
        with stops_with(TimeoutError):
            dt.load(FOLDED, timeout=0.2)
        with stops_with(KeyboardInterrupt), signal_soon():
            dt.load(FOLDED)

    def test_a_load_leaves_its_timeout_behind(self):
        model = dt.load(PRODUCT, timeout=0.3)
        time.sleep(0.3)
        multiply(model)

    def test_a_batch_stops(self):
        graph = make_model(CONV, {"x": ones(1, 1, 1 << 18)}, constants={"w": ones(1, 1, 1 << 17)})
        with stops_with(TimeoutError):
            dt.load(graph.SerializeToString()).run({"x": ones(16, 1, 1 << 18)}, timeout=0.1)

    def test_a_workspace_is_as_it_was(self):
        model, workspace = dt.load(UPDATE), update_workspace()
        with stops_with(TimeoutError):
            workspace.run(model, timeout=0.1)
        with stops_with(KeyboardInterrupt), signal_soon():
            workspace.run(model)
        assert "pooled" not in workspace
        workspace.update(bag(False))
        workspace.run(model, timeout=60)
        assert workspace["table"][:, 0].tolist() == [1, 1, 2]

    def test_a_constant_that_was_stopped_half_way_is_not_kept(self):
        nodes = [
            node("Shape", ["x"], ["shape"]),
            node("Expand", ["one", "shape"], ["a"]),
            node("MatMul", ["a", "a"], ["y"]),
        ]
        model, timeout = dt.load(open_model(nodes, {"x": 2}, {"one": ones()})), 1e-4
        while True:
            try:
                assert (model.run({"x": ones(900, 900)}, timeout=timeout)["y"] == 900).all()
                break
            except TimeoutError:
                timeout *= 1.5

    @pytest.mark.parametrize(
        ("nodes", "shape", "constants"),
        [
            ([node("Conv", ["x", "w"], ["y"])], (1, 2, 40_000), {"w": (5, 2, 3000)}),
            ([node("AveragePool", ["x"], ["y"], kernel_shape=[900])], (1, 9, 3000), {}),
        ],
    )
    def test_a_row_that_is_sliced_gives_the_values_of_its_parts(self, nodes, shape, constants):
        draw = np.random.default_rng(0).integers
        constants = {name: draw(-3, 4, s).astype(np.float32) for name, s in constants.items()}
        model = dt.load(open_model(nodes, {"x": 3}, constants), threads=1)
        x = draw(-3, 4, shape).astype(np.float32)
        y = model.run({"x": x})["y"]
        for at in [*range(0, y.shape[2], y.shape[2] // 20), y.shape[2] - 1]:
            window = x[..., at : at + shape[2] - y.shape[2] + 1]
            np.testing.assert_array_equal(model.run({"x": window})["y"][..., 0], y[..., at])

    def test_which_timeouts_are_taken(self):
        model, inputs = dt.load(PRODUCT), dict.fromkeys("ab", ones(2, 2))
        for timeout in [None, 60, np.float32(60), 1e300, float("inf")]:
            model.run(inputs, timeout=timeout)
        with pytest.raises(TimeoutError):
            model.run(inputs, timeout=0)
        for timeout in [-1, float("nan")]:
            with pytest.raises(ValueError, match=f"timeout is {timeout}, but must be 0 or more"):
                model.run(inputs, timeout=timeout)
        with pytest.raises(TypeError, match="timeout is of type str"):
            dt.load(PRODUCT, timeout="1")

    @pytest.mark.parametrize("name", ["run", "bench", "inspect", "verify"])
    def test_a_command_stops(self, command, name):
        Path("model.onnx").write_bytes(FOLDED)
        done = command(name, "model.onnx", "--timeout", "0.1", status=1)
        assert done.stderr == "error: the command took longer than the timeout of 100ms\n"
        assert done.stdout == ""

    def test_a_command_writes_its_output_only_in_time(self, command):
        Path("model.onnx").write_bytes(open_model(CONV, {"x": 3, "w": 3}))
        np.savez("long.npz", x=ones(1, 1, 1 << 21), w=ones(1, 1, 1 << 20))
        assert "timeout" in command.refusal("--input", "long.npz", "--timeout", "0.3")
        np.savez("short.npz", x=ones(1, 1, 3), w=ones(1, 1, 3))
        assert command.outputs("--input", "short.npz", "--timeout", "600")["y"] == 3
        for seconds in ["0", "-1", "nan", "soon"]:
            assert "positive number" in command.run("--timeout", seconds, status=2).stderr


class TestThreads:
    @needs_linux
    def test_a_models_own_threads_end_with_it(self):
        def work():
            dt.set_num_threads(1)
            model = dt.load(PRODUCT, threads=3)
            dt.Workspace(dict.fromkeys("ab", ones(300, 300))).run(model)
            eventually(lambda: helpers() == 2)
            assert dt.get_num_threads() == 1
            del model
            eventually(lambda: helpers() == 0)

        assert status(fork(work)) == 0

    @needs_linux
    def test_only_other_models_follow_the_process(self):
        def work():
            serial, following = dt.load(PRODUCT, threads=1), dt.load(PRODUCT)
            dt.set_num_threads(4)
            multiply(serial)
            assert len(os.listdir("/proc/self/task")) == 1
            multiply(following)
            eventually(lambda: helpers() == 3)

        assert status(fork(work)) == 0

    @pytest.mark.parametrize("threads", [-1, 0, 1025])
    def test_a_bad_number_is_refused(self, threads):
        with pytest.raises(ValueError, match=f"threads is {threads}, but must"):
            dt.load(PRODUCT, threads=threads)


@needs_linux
class TestForks:
    @pytest.mark.parametrize("threads", [None, 2])
    def test_a_child_runs_whatever_other_threads_were_doing(self, threads):
        dt.set_num_threads(2)
        models, done = [dt.load(PRODUCT, threads=threads)], threading.Event()

        def serve(sizes):
            while not done.is_set():
                for size in sizes:
                    multiply(models[0], size)

        def work():
            multiply(models[0])
            eventually(lambda: helpers() == 1)

        # One keeps the helpers busy, and the other keeps making plans.
        servers = [threading.Thread(target=serve, args=[s]) for s in ([200], range(1, 40))]
        for server in servers:
            server.start()
        try:
            statuses = [status(fork(work)) for _ in range(20)]
        finally:
            done.set()
            for server in servers:
                server.join()
        assert statuses == [0] * 20

    def test_a_child_frees_a_model_whose_threads_it_lacks(self):
        models = [dt.load(PRODUCT, threads=3)]
        multiply(models[0])
        assert status(fork(models.clear)) == 0

    def test_a_child_does_not_wait_for_a_workspace(self):
        model, workspace = dt.load(UPDATE), update_workspace()

        def run():
            with contextlib.suppress(TimeoutError):
                workspace.run(model, timeout=1)

        def work():
            with pytest.raises(RuntimeError, match="in use when this process was forked"):
                workspace["table"]

        runner = threading.Thread(target=run)
        runner.start()
        children = []
        while runner.is_alive():
            children.append(fork(work))
            runner.join(0.2)
        # A child from before or after the run finds the workspace free, and so fails its check.
        codes = {os.waitstatus_to_exitcode(status(child)) for child in children}
        assert {0} <= codes <= {0, 1}
        assert status(fork(lambda: workspace["table"])) == 0

    def test_a_signal_handler_forks_in_the_middle_of_a_run(self):
        contents, inputs = LONG_OPERATORS["one row of a convolution"]

        def work():
            model, long, children = dt.load(contents, threads=2), inputs(True), []

            def handler(*_):
                if child := os.fork():
                    children.append(child)
                    raise KeyboardInterrupt
                signal.alarm(30)

            with pytest.raises((KeyboardInterrupt, RuntimeError)) as raised, signal_soon(handler):
                model.run(long)
            assert raised.type is (KeyboardInterrupt if children else RuntimeError)
            assert (model.run(inputs(False))["y"] == 1 << 20).all()
            assert not any(map(status, children))

        assert status(fork(work)) == 0


BURST = """
import sys, threading, numpy as np, demitasse as dt

def resident():
    return int(open("/proc/self/status").read().split("VmRSS:")[1].split()[0]) >> 10

model, x = dt.load(sys.stdin.buffer.read()), np.ones((1, 1, int(sys.argv[1])), np.float32)
before, gate = resident(), threading.Barrier(8)
threads = [threading.Thread(target=lambda: (gate.wait(), model.run({"x": x}))) for _ in range(7)]
for thread in threads:
    thread.start()
gate.wait()
model.run({"x": x})
for thread in threads:
    thread.join()
for _ in range(200):
    model.run({"x": x[..., :9]})
print(resident() - before)
"""


@needs_linux
@pytest.mark.parametrize(("filters", "width"), [(64, 160_000), (1, 5_000_000)])
def test_memory_returns_after_a_burst(filters, width):
    """Each run takes 40 MB or more: for the layer's output, or for the windows of one long row."""
    nodes = [node("Conv", ["x", "w"], ["c"], pads=[1, 1]), node("Slice", list("cseb"), ["y"])]
    constants = {"w": ones(filters, 1, 3), "s": [0], "e": [1], "b": [2]}
    done = subprocess.run(
        [sys.executable, "-c", BURST, str(width)],
        input=open_model(nodes, {"x": 3}, constants),
        # Otherwise glibc keeps some of what each thread has freed.
        env=os.environ | {"MALLOC_MMAP_THRESHOLD_": str(1 << 20)},
        capture_output=True,
        check=True,
    )
    assert int(done.stdout) < 35


class TestSizeNames:
    def test_a_port_has_them(self):
        inputs = {"x": (np.float32, ["batch", 3, None]), "any": (np.float32, None)}
        model = dt.load(make_model([node("Add", ["x", "any"], ["y"])], inputs).SerializeToString())
        x, unranked = model.inputs
        assert (x.shape, x.size_names) == ((None, 3, None), ("batch", None, None))
        assert (unranked.shape, unranked.size_names) == (None, ())
        assert "x: float32 [batch, 3, ?]" in repr(x)
        with pytest.raises(ValueError, match=r"the model takes \[batch, 3, \?\]"):
            model.run({"x": ones(2), "any": ones(2)})

    def test_an_output_whose_shape_is_known_has_none(self):
        graph = make_model([node("Relu", ["x"], ["y"])], {"x": ones(2)})
        graph.graph.output[0].type.tensor_type.shape.dim.add().dim_param = "n"
        (y,) = dt.load(graph.SerializeToString()).outputs
        assert (y.shape, y.size_names) == ((2,), (None,))

    def test_inspect_shows_them_as_text(self, command):
        command.identity(np.float32, ["batch", 3, "\x1b[2J"])
        assert r"x: float32 [batch, 3, \u{1b}[2J]" in command("inspect", "model.onnx").stdout
        report = json.loads(command("inspect", "model.onnx", "--json").stdout)
        assert report["inputs"][0]["size_names"] == ["batch", None, "\x1b[2J"]
