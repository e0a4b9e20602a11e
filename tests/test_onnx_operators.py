"""Pools, reductions, resizes and the operators that move elements, against ONNX Runtime."""

from itertools import product

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_models import make_model, node
from versions import needs

import demitasse as dt

INT64 = np.iinfo(np.int64)


def sample(*shape, dtype=np.float32):
    """Values with ties, and with negatives so that a zero of padding would show."""
    return (np.random.default_rng(0).integers(-40, 40, shape) / 2).astype(np.int64).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def onnx_runtime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def onnx_reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def check(op, x, *parameters, opset=19, outputs=1, oracle=onnx_runtime, **attributes):
    """Compare one node, with its parameters as constants and then as inputs. None is left out."""
    names = ["" if each is None else f"p{at}" for at, each in enumerate(parameters)]
    given = {name: each for name, each in zip(names, parameters, strict=True) if name}
    nodes = [node(op, ["x", *names], [f"y{at}" for at in range(outputs)], **attributes)]
    expected = oracle(make_model(nodes, {"x": x}, constants=given, opset=opset), {"x": x})
    for feeds, constants in [({"x": x}, given), ({"x": x, **given}, None)]:
        model = make_model(nodes, feeds, constants=constants, opset=opset)
        actual = dt.load(model.SerializeToString()).run(feeds).values()
        for got, want in zip(actual, expected, strict=True):
            case = f"{op} {x.shape} {parameters} {attributes}"
            assert (got.dtype, got.shape) == (want.dtype, want.shape), case
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-4, err_msg=case)
            else:
                np.testing.assert_array_equal(got, want, err_msg=case)


@pytest.mark.parametrize("repeats", [(1, 1, 1), (2, 3, 1), (1, 2, 700), (2, 0, 2)])
def test_tile(repeats):
    check("Tile", sample(2, 1, 3), ints(*repeats))


@pytest.mark.parametrize("dtype", ["i2", "i8", "f4", "f8"])
@pytest.mark.parametrize("bounds", [(0, 5, 1), (1, 8, 3), (9, -3, -4), (3, 3, 1), (3, 0, 2)])
def test_range(dtype, bounds):
    check("Range", *(np.array(bound, dtype) for bound in bounds))


@pytest.mark.parametrize(
    "bounds", [ints(0, 1, 0), floats(0, 1, 0), floats(0, np.nan, 1), ints(INT64.min, INT64.max, 1)]
)
def test_an_endless_range_is_refused(bounds):
    feeds = {name: np.array(bound) for name, bound in zip("abc", bounds, strict=True)}
    model = dt.load(make_model([node("Range", list(feeds), ["y"])], feeds).SerializeToString())
    with pytest.raises((ValueError, MemoryError), match=r"delta is 0|must be finite|too large"):
        model.run(feeds)


@pytest.mark.parametrize("dtype", ["i4", "f4"])
def test_cumulative_sums(dtype):
    for shape, axis, exclusive, reverse in product(
        [(3, 4, 5), (2, 0, 1)], [0, 1, -1], *[[0, 1]] * 2
    ):
        x = sample(*shape, dtype=dtype)
        check("CumSum", x, np.array(axis), exclusive=exclusive, reverse=reverse)


def windows(rank):
    for kernel, stride, dilation, ceil_mode in product([2, 3], [1, 2, 3], [1, 2], [0, 1]):
        window = {"kernel_shape": [kernel, 2][:rank], "strides": [stride, 2][:rank]}
        for pads in [0, 0] * rank, [1, 0] * rank, [0, 1] * rank, [1, 1] * rank:
            yield {**window, "dilations": [dilation] * rank, "pads": pads, "ceil_mode": ceil_mode}
        if dilation == 1 and stride <= kernel and not ceil_mode:
            for auto_pad in "VALID", "SAME_UPPER", "SAME_LOWER":
                yield {**window, "auto_pad": auto_pad}


@pytest.mark.parametrize("shape", [(2, 3, 9), (2, 35, 8, 7)])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int8])
def test_max_pool(shape, dtype):
    for window in windows(len(shape) - 2):
        check("MaxPool", sample(*shape, dtype=dtype), **window)


@pytest.mark.parametrize("shape", [(2, 3, 9), (2, 35, 8, 7)])
@pytest.mark.parametrize(
    "count_include_pad",
    [0, pytest.param(1, marks=needs("onnxruntime", "1.24", "miscounts uneven pads"))],
)
def test_average_pool(shape, count_include_pad):
    for window in windows(len(shape) - 2):
        check("AveragePool", sample(*shape), count_include_pad=count_include_pad, **window)


@pytest.mark.parametrize(
    ("op", "domain"),
    [("MaxPoolNHWC", "finn.custom_op.general"), ("MaxPool", "qonnx.custom_op.channels_last")],
)
def test_channels_last_max_pool(op, domain):
    x = sample(1, 4, 6, 5)
    pool = node(op, ["x"], ["y"], domain=domain, kernel_shape=[2, 2], strides=[2, 2])
    y = dt.load(make_model([pool], {"x": x}).SerializeToString()).run({"x": x})["y"]
    np.testing.assert_array_equal(y, x.reshape(1, 2, 2, 3, 2, 5).max(axis=(2, 4)))


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool"])
@pytest.mark.parametrize("shape", [(2, 1, 40), (2, 300, 7, 7), (1, 3, 2, 3, 4)])
def test_global_pools(op, shape):
    check(op, sample(*shape))


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMean", "ReduceMax"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_reductions(op, dtype):
    x = sample(2, 3, 20, 5, dtype=dtype)
    for axes, keepdims in product([[0], [-1], [2, 3], [3, 1], [0, 2], [0, 1, 2, 3]], [0, 1]):
        check(op, x, ints(*axes), keepdims=keepdims)
        check(op, x, opset=11, axes=axes, keepdims=keepdims)
    check(op, x)
    check(op, x, ints(), noop_with_empty_axes=1)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_ranking(axis, dtype):
    x = sample(4, 50, 6, dtype=dtype)
    for flag, other in product([0, 1], [0, 1]):
        check("ArgMax", x, axis=axis, keepdims=flag, select_last_index=other)
        check("TopK", x, ints(1 + 3 * flag), outputs=2, axis=axis, largest=other)
    check("TopK", x.astype(np.float32), opset=9, outputs=2, axis=axis, k=2)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax(op, opset):
    for attributes in {}, {"axis": 0}, {"axis": 1}, {"axis": -1}:
        check(op, sample(2, 3, 4) + 1000, opset=opset, **attributes)


ALIGNMENTS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
METHODS = [
    {"mode": "linear"},
    {"mode": "cubic"},
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    *({"nearest_mode": m} for m in ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
]


@pytest.mark.parametrize("alignment", [*ALIGNMENTS, "asymmetric"])
@pytest.mark.parametrize("method", METHODS, ids=str)
def test_resize(alignment, method):
    x, how = sample(2, 3, 5, 8), {"coordinate_transformation_mode": alignment, **method}
    for scales in (2, 2), (1, 3), (0.5, 1.75), (0.75, 0.5):
        check("Resize", x, floats(), floats(1, 1, *scales), **how)
    for sizes in (10, 4), (1, 16), (20, 1):
        check("Resize", x, None, None, ints(2, 3, *sizes), **how)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_in_older_opsets(mode):
    x = sample(1, 2, 4, 6)
    check("Upsample", x, floats(1, 1, 2, 2.5), opset=9, mode=mode)
    check("Upsample", x, opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 2.5])
    check("Resize", x, floats(1, 1, 1.5, 0.75), opset=10, mode=mode)
    how = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    check("Resize", x, floats(), floats(), ints(1, 2, 8, 3), opset=11, **how)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_options(mode):
    x, how = sample(1, 2, 6, 9), {"mode": mode, "axes": [3, 2], "oracle": onnx_reference}
    for policy in "not_larger", "not_smaller":
        check("Resize", x, None, None, ints(4, 12), keep_aspect_ratio_policy=policy, **how)
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    check("Resize", x, floats(0.25, -0.3, 1.4, 0.8), None, ints(5, 4), **crop, **how)
    check("Resize", x, None, floats(0.4, 1.5), antialias=int(mode != "nearest"), **how)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.float16, np.float32, np.int64])
def test_moves_of_every_width(dtype):
    x = sample(2, 1, 4, 6, dtype=dtype)
    check("Transpose", x)
    check("Transpose", x, perm=[2, 0, 3, 1])
    check("Concat", x, x[:, :, :0], x[:, :, 1:], axis=-2)
    check("Split", x, ints(1, 0, 5), outputs=3, axis=3)
    check("Gather", x, ints(-1, 0, 2, 2).reshape(2, 2), axis=2)
    check("Expand", x, ints(3, 1, 5, 1, 1))
    check("Slice", x, ints(1, -1), ints(INT64.max, INT64.min), ints(-2, 3), ints(2, -2))


def test_reshapes():
    x = sample(2, 1, 4, 1)
    check("Reshape", x, ints(0, -1, 2))
    check("Reshape", x[:0], ints(4, 0), allowzero=1)
    for axis in 0, 1, -1, 4:
        check("Flatten", x, axis=axis)
    for op in "Squeeze", "Unsqueeze":
        check(op, x, ints(-1, 1))
        check(op, x, opset=11, axes=[3])
    check("Squeeze", x)


def test_shapes_and_constants():
    x = sample(2, 3, 4)
    for start, end in product([-9, -1, 0, 1], [-1, 0, 2, 9]):
        check("Shape", x, start=start, end=end)
    check("ConstantOfShape", ints(2, 0, 3))
    check("ConstantOfShape", ints(2, 3), value=numpy_helper.from_array(ints(7)))
    check("Dropout", x, opset=10, ratio=0.5)
    check("Dropout", x, np.array(0.5, np.float32), outputs=2)


def test_slice_and_split():
    x = sample(5, 7)
    for start, end, step in product([-9, -2, 0, 3, 9], [-9, -1, 0, 4, 9], [-3, -1, 1, 2]):
        check("Slice", x, ints(start), ints(end), ints(1), ints(step))
    check("Slice", x, ints(1), ints(3))
    check("Slice", x, opset=9, starts=[1, 2], ends=[-1, 99], axes=[1, 0])
    check("Split", x, outputs=3, axis=1, num_outputs=3)
    check("Split", x, opset=11, outputs=2, split=[2, 3])
    check("Split", x, opset=13, outputs=5)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad(mode):
    x = sample(3, 4, 5)
    for pads in (0, 1, 2, 0, 3, 0), (2, 0, 0, 1, 0, 0), (0, -1, 1, 0, 2, -2):
        check("Pad", x, ints(*pads), np.array(1.5, np.float32), mode=mode)
    check("Pad", x.astype(np.uint8), ints(1, 2), None, ints(-1), mode=mode)
    if mode != "wrap":
        check("Pad", x.astype(np.float64), opset=10, pads=[1] * 6, value=2.5, mode=mode)


@pytest.mark.parametrize("side", [1, 2, 3])
def test_blocks(side):
    for mode in "DCR", "CRD":
        check("DepthToSpace", sample(2, 36, 3, 5), blocksize=side, mode=mode)
    check("SpaceToDepth", sample(2, 3, 6, 12), blocksize=side)


@pytest.mark.parametrize(
    ("op", "shape", "parameters", "attributes"),
    [
        ("MaxPool", (2, 16, 99, 99), [], {"kernel_shape": [3, 3]}),
        ("ReduceMean", (301, 5, 333), [ints(1)], {}),
        ("Resize", (1, 9, 71, 71), [floats(), floats(1, 1, 2, 3)], {"mode": "linear"}),
        ("Resize", (1, 9, 71, 71), [floats(), floats(1, 1, 2, 3)], {}),
        ("Gather", (301, 7, 99), [ints(3, 1, 1, 0, 6)], {"axis": 1}),
        ("Pad", (301, 7, 99), [ints(1, 1, 1, 1, 1, 1)], {}),
        ("Softmax", (301, 7, 33), [], {"axis": 1}),
        ("TopK", (301, 7, 33), [ints(2)], {"axis": 1, "outputs": 2}),
        ("DepthToSpace", (1, 12, 101, 101), [], {"blocksize": 2}),
    ],
)
def test_work_shared_among_threads(op, shape, parameters, attributes):
    dt.set_num_threads(3)
    check(op, sample(*shape), *parameters, **attributes)


@pytest.mark.parametrize(
    ("op", "parameters", "attributes", "error", "message"),
    [
        ("Gather", [ints(0, 1)], {}, IndexError, r"indices\[1\] is 1, but axis 0 has size 1"),
        ("Reshape", [ints(5, -1)], {}, ValueError, "cannot become"),
        ("Expand", [ints(1 << 60, 1, 1, 1)], {}, MemoryError, "too large"),
        ("MaxPool", [], {}, ValueError, '"kernel_shape" is missing'),
        ("MaxPool", [], {"kernel_shape": [1, 1], "pads": [1] * 4}, ValueError, "only padding"),
        ("MaxPool", [], {"kernel_shape": [2, 2], "strides": [0, 1]}, ValueError, "strides"),
        ("DepthToSpace", [], {"blocksize": 0}, ValueError, "block size is 0"),
        ("Resize", [floats(), floats(2, 2)], {}, ValueError, "2 scales"),
        ("ReduceSum", [floats(1)], {}, TypeError, "axes is float32"),
        ("Softmax", [], {"axis": 4}, ValueError, "axis 4 is out of range"),
    ],
)
def test_bad_parameters_are_refused(op, parameters, attributes, error, message):
    x, constants = sample(1, 2, 4, 4), {f"p{at}": each for at, each in enumerate(parameters)}
    nodes = [node(op, ["x", *constants], ["y"], **attributes)]
    model = make_model(nodes, {"x": x}, constants=constants).SerializeToString()
    with pytest.raises(error, match=rf'^node "y" \({op}\): [^(]*{message}'):
        dt.load(model).run({"x": x})
