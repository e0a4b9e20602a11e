"""`load` and `Model`: what passes between Python and the library."""

import errno
import gc
import os
import signal
import sys
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from layouts import LAYOUTS
from onnx_models import make_model, node

import demitasse as dt

DTYPES = ["bool", "float16", "float32", "float64"]
DTYPES += [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]


def load(*arguments, **options):
    return dt.load(make_model(*arguments, **options).SerializeToString())


def transpose(dtype="float32"):
    return load([node("Transpose", ["x"], ["y"])], {"x": (dtype, [None, None])})


@pytest.fixture
def affine():
    """`y = (x + 1) * 2`, with the batch size fixed at 1."""
    nodes = [node("Add", ["x", "one"], ["sum"]), node("Mul", ["sum", "two"], ["y"])]
    constants = {"one": np.float32(1), "two": np.float32(2)}
    return make_model(nodes, {"x": ("float32", [1, 3])}, constants=constants).SerializeToString()


X = np.float32([[1, 2, 3]])


class TestLoad:
    def test_takes_paths_and_contents(self, affine, tmp_path):
        path = tmp_path / "modèle.onnx"
        path.write_bytes(affine)
        for source in (path, str(path), affine, bytearray(affine), memoryview(affine)):
            assert dt.load(source).run({"x": X})["y"].tolist() == [[4, 6, 8]]

    def test_an_unreadable_file_raises_what_open_would(self, tmp_path):
        with pytest.raises(FileNotFoundError, match=r"absent\.onnx") as raised:
            dt.load(tmp_path / "absent.onnx")
        assert raised.value.errno == errno.ENOENT
        with pytest.raises(IsADirectoryError):
            dt.load(tmp_path)

    def test_a_cut_off_file_is_a_value_error(self, affine):
        with pytest.raises(ValueError, match=r"\w"):
            dt.load(affine[: len(affine) // 2])

    def test_an_unknown_operator_is_named(self):
        with pytest.raises(ValueError, match="Percolate"):
            load([node("Percolate", ["x"], ["y"])], {"x": X})

    @pytest.mark.parametrize("source", [None, 3, ["model.onnx"]])
    def test_refuses_other_objects(self, source):
        with pytest.raises(TypeError, match="must be a path or bytes"):
            dt.load(source)

    def test_a_suspect_model_warns_at_the_callers_line(self):
        sign = node("BipolarQuant", ["r", "scale"], ["y"], domain="qonnx.custom_op.general")
        with pytest.warns(UserWarning, match="Relu") as caught:
            load([node("Relu", ["x"], ["r"]), sign], {"x": X}, constants={"scale": np.float32(1)})
        assert caught[0].filename == __file__


class TestDescription:
    def test_ports(self, affine):
        model = dt.load(affine)
        ports = [(port.name, port.dtype, port.shape) for port in model.inputs + model.outputs]
        assert ports == [("x", np.float32, (1, 3)), ("y", np.float32, (1, 3))]

    def test_what_is_left_open_is_none(self):
        model = load([node("Relu", ["x"], ["y"])], {"x": ("float32", ["batch", 3])})
        assert model.inputs[0].shape == (None, 3)
        assert (model.outputs[0].dtype, model.outputs[0].shape) == (None, None)

    def test_repr(self, affine):
        model = dt.load(affine)
        assert repr(model) == "<demitasse.Model (x: float32 [1, 3]) -> (y: float32 [1, 3])>"
        assert repr(model.inputs[0]) == "<demitasse.Port x: float32 [1, 3]>"


class TestInputs:
    @pytest.mark.parametrize("shape", [(3, 4), (1, 1), (0, 4)], ids=str)
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_every_type_in_every_layout(self, dtype, shape):
        x = np.random.default_rng(0).integers(0, 3, shape).astype(dtype)
        model = transpose(dtype)
        for layout in [np.asarray, *LAYOUTS]:
            y = model.run({"x": layout(x)})["y"]
            np.testing.assert_array_equal(y, x.T, strict=True, err_msg=layout.__name__)

    def test_a_broadcast_array(self):
        x = np.broadcast_to(X, (4, 3))
        np.testing.assert_array_equal(transpose().run({"x": x})["y"], x.T)

    def test_a_scalar(self):
        model = load([node("Add", ["x", "x"], ["y"])], {"x": ("float32", [])})
        for x in (2, 2.0, np.float32(2), np.array(2, ">f4")):
            y = model.run({"x": x})["y"]
            np.testing.assert_array_equal(y, np.array(4, np.float32), strict=True)

    def test_only_an_unclean_array_is_copied(self):
        model, x = transpose(), np.ones((512, 512), np.float32)

        def allocated_by_numpy(x):
            tracemalloc.start()
            try:
                model.run({"x": x})
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

        assert allocated_by_numpy(x) < x.nbytes / 10
        assert allocated_by_numpy(x.T) >= x.nbytes

    @pytest.mark.parametrize(
        "x", [np.float64([[0.1, 2]]), np.float16([[0.1, 2]]), [[0.1, 2]], [[1, 2]]]
    )
    def test_other_floats_and_lists_take_the_models_type(self, x):
        y = transpose().run({"x": x})["y"]
        np.testing.assert_array_equal(y, np.float32(x).T, strict=True)

    def test_a_list_of_integers_must_fit(self):
        model = transpose("uint8")
        assert model.run({"x": [[255]]})["y"].tolist() == [[255]]
        assert model.run({"x": [[]]})["y"].shape == (0, 1)
        for value in (256, -1):
            with pytest.raises(ValueError, match='input "x" has a value that uint8 cannot hold'):
                model.run({"x": [[value]]})

    @pytest.mark.parametrize(
        ("takes", "x", "message"),
        [
            ("float32", np.uint8([[1]]), "is uint8, but the model takes float32"),
            ("int32", np.int64([[1]]), "is int64, but the model takes int32"),
            ("int32", [[1.5]], "is float64, but the model takes int32"),
            ("float32", np.complex64([[1]]), "has dtype complex64"),
            ("float32", [["one"]], "has dtype <U3"),
            ("float32", None, "has dtype object"),
        ],
    )
    def test_any_other_type_is_refused(self, takes, x, message):
        with pytest.raises(TypeError, match=f'input "x" {message}'):
            transpose(takes).run({"x": x})

    @pytest.mark.parametrize(
        ("inputs", "error", "message"),
        [
            ({}, ValueError, 'input "x" is missing'),
            ({"x": X, "z": X}, ValueError, 'no input "z"'),
            ({"x": X.T}, ValueError, r"has shape \[3, 1\], but the model takes \[1, 3\]"),
            ({0: X}, TypeError, "a key of inputs is of type int"),
            (X, TypeError, r'must be a dict with the keys \["x"\]'),
        ],
    )
    def test_a_mistake_is_named(self, affine, inputs, error, message):
        with pytest.raises(error, match=message):
            dt.load(affine).run(inputs)

    def test_an_npz_file_is_a_mapping(self, affine, tmp_path):
        np.savez(tmp_path / "in.npz", x=X)
        with np.load(tmp_path / "in.npz") as inputs:
            assert dt.load(affine).run(inputs)["y"].tolist() == [[4, 6, 8]]

    @pytest.mark.parametrize("samples", [0, 1, 5])
    def test_a_batch_of_one_takes_any_number(self, affine, samples):
        x = np.arange(samples * 3, dtype=np.float32).reshape(samples, 3)
        np.testing.assert_array_equal(dt.load(affine).run({"x": x})["y"], (x + 1) * 2, strict=True)

    def test_a_bad_index_is_an_index_error(self):
        model = load([node("Gather", ["x", "i"], ["y"])], {"x": X[0], "i": ("int64", [2])})
        with pytest.raises(IndexError, match="7"):
            model.run({"x": X[0], "i": [0, 7]})

    def test_a_result_too_large_is_a_memory_error(self):
        x = np.zeros((1 << 24, 1), np.float32)
        model = load([node("Add", ["a", "b"], ["y"])], dict.fromkeys("ab", ("float32", [None] * 2)))
        with pytest.raises(MemoryError):
            model.run({"a": x, "b": x.T})


class TestOutputs:
    def test_fetch_chooses_values_in_order(self, affine):
        model = dt.load(affine)
        outputs = model.run({"x": X}, fetch=["y", "sum"])
        assert [(k, v.tolist()) for k, v in outputs.items()] == [
            ("y", [[4, 6, 8]]),
            ("sum", [[2, 3, 4]]),
        ]
        assert list(model.run({"x": X}, fetch="sum")) == ["sum"]
        assert list(model.run({"x": X})) == ["y"]

    @pytest.mark.parametrize(
        ("fetch", "error"), [(["absent"], ValueError), ([1], TypeError), (1, TypeError)]
    )
    def test_a_bad_fetch_is_refused(self, affine, fetch, error):
        with pytest.raises(error, match="fetch"):
            dt.load(affine).run({"x": X}, fetch=fetch)

    def test_outlive_later_runs_and_the_model(self, affine):
        model = dt.load(affine)
        outputs = [model.run({"x": X * index})["y"][0, 1:] for index in range(4)]
        del model
        gc.collect()
        np.testing.assert_array_equal(outputs, [(X[0, 1:] * index + 1) * 2 for index in range(4)])

    def test_share_no_memory_with_inputs_constants_or_each_other(self):
        nodes = [
            node("Identity", ["x"], ["input"]),
            node("Identity", ["c"], ["constant"]),
            node("Relu", ["x"], ["first"]),
            node("Identity", ["first"], ["second"]),
        ]
        model = load(nodes, {"x": X}, [each.output[0] for each in nodes], {"c": X})
        x = X.copy()
        for _ in range(2):
            for y in model.run({"x": x}).values():
                np.testing.assert_array_equal(y, X)
                y[...] = -1
        np.testing.assert_array_equal(x, X)

    def test_no_reference_is_leaked(self, affine):
        model, x = dt.load(affine), X.copy()
        counts = sys.getrefcount(x), sys.getrefcount(x.dtype)
        outputs = [weakref.ref(model.run({"x": x})["y"]) for _ in range(100)]
        assert not any(output() is not None for output in outputs)
        assert sys.getrefcount(x) == counts[0]
        assert abs(sys.getrefcount(x.dtype) - counts[1]) < 10


class TestThreads:
    @pytest.fixture
    def slow(self):
        """A model and a batch for it that would take minutes."""
        nodes = [node("Add", ["x", "c"], ["t0"])]
        nodes += [node("Sigmoid", [f"t{i}"], [f"t{i + 1}"]) for i in range(8)]
        nodes += [node("ReduceMean", ["t8"], ["y"])]
        model = load(
            nodes, {"x": ("float32", [1, 1])}, constants={"c": np.ones((1, 1 << 17), "f4")}
        )
        return model, {"x": np.zeros((1_000_000, 1), np.float32)}

    @pytest.mark.parametrize("threads", [1, 3])
    def test_ctrl_c_stops_a_batch(self, slow, threads):
        """The timer's thread needs the GIL, so this also shows that a run releases it."""
        model, batch = slow
        dt.set_num_threads(threads)
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
        start = time.monotonic()
        timer.start()
        try:
            with pytest.raises(KeyboardInterrupt):
                model.run(batch)
        finally:
            timer.join()
            signal.signal(signal.SIGINT, previous)
        assert time.monotonic() - start < 10
        assert model.run({"x": batch["x"][:2]})["y"].shape == (2, 1)

    def test_several_threads_run_one_model(self):
        model = transpose()
        inputs = [
            np.random.default_rng(i).random((50 + i % 20, 70), np.float32) for i in range(200)
        ]
        with ThreadPoolExecutor(4) as pool:
            for x, y in zip(inputs, pool.map(lambda x: model.run({"x": x}), inputs), strict=True):
                np.testing.assert_array_equal(y["y"], x.T)

    @pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
    @pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
    def test_a_forked_child_does_not_wait_for_the_parents_threads(self, affine):
        dt.set_num_threads(3)
        model, x = dt.load(affine), np.ones((3000, 3), np.float32)
        model.run({"x": x})
        if (child := os.fork()) == 0:
            signal.alarm(30)
            try:
                os._exit(0 if (model.run({"x": x})["y"] == 4).all() else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
