"""Attributes and edge cases of Caffe2's operators. Caffe2 1.10.2 gives the same values."""

import numpy as np
import pytest
from caffe2_nets import fill, net, op
from command import assert_same

import demitasse as dt

pytestmark = pytest.mark.filterwarnings("error")


def run(operator, **inputs):
    return dt.load(net(operator)).run(inputs)["y"]


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


class TestActivation:
    def conv(self, kind="Conv", **settings):
        operator = op(kind, "x w b", "y", **{"kernel": 1, "activation": "Relu", **settings})
        x, w = np.float32([-2, 3]).reshape(2, 1, 1, 1), np.ones((1, 1, 1, 1), np.float32)
        return run(operator, x=x, w=w, b=np.float32([1]))

    @pytest.mark.parametrize("engine", ["NNPACK", "OTHER,NNPACK"])
    def test_nnpack_applies_it_after_the_bias(self, engine):
        assert self.conv(engine=engine).ravel().tolist() == [0, 4]
        assert self.conv(engine=engine, activation="identity").ravel().tolist() == [-1, 4]

    @pytest.mark.parametrize(
        "settings", [{"engine": None}, {"order": "NHWC"}, {"pad": 1}, {"kind": "Conv2D"}], ids=str
    )
    def test_the_default_engine_does_not(self, settings):
        with pytest.warns(UserWarning, match='activation "Relu", which is ignored'):
            assert self.conv(**{"engine": "NNPACK", **settings}).min() == -1

    def test_the_default_engine_ignores_any_other_too(self):
        with pytest.warns(UserWarning, match='activation "Tanh", which is ignored'):
            assert self.conv(engine=None, activation="Tanh").min() == -1

    def test_any_other_is_refused(self):
        with pytest.raises(ValueError, match='activation is "Tanh"'):
            self.conv(engine="NNPACK", activation="Tanh")


class TestLegacyPadding:
    @pytest.mark.parametrize("kind", ["MaxPool", "AveragePool", "Conv"])
    @pytest.mark.parametrize(
        ("size", "stride", "read"),
        [(8, 4, [1, 5]), (6, 3, [1, 4]), (5, 3, [0, 3]), (7, 9, [3]), (4, 2, [0, 2])],
    )
    def test_same_centres_the_windows(self, kind, size, stride, read):
        x, w = (
            ramp(2, 1, size, 3),
            {"w": np.ones((1, 1, 1, 1), np.float32)} if kind == "Conv" else {},
        )
        settings = {"kernel": 1, "strides": [stride, 1], "legacy_pad": 2}
        operator = op(kind, " ".join(["x", *w]), "y", **settings)
        assert_same(run(operator, x=x, **w), x[:, :, read])

    def test_same_crops_one_axis_and_pads_the_other(self):
        operator = op("MaxPool", "x", "y", kernel=2, strides=[1, 4], legacy_pad=2, order="NHWC")
        assert run(operator, x=ramp(1, 2, 8, 1)).ravel().tolist() == [10, 14, 10, 14]

    def test_rounding_up_keeps_a_window_that_overhangs_the_image(self):
        operator = op("AveragePool", "x", "y", kernel=3, stride=2, legacy_pad=3)
        assert run(operator, x=ramp(1, 1, 2, 2)).tolist() == [[[[1.5]]]]

    def test_rounding_up_may_add_a_window_beyond_the_image(self):
        settings = {"kernels": [1], "strides": [2], "legacy_pad": 3}
        x, w, b = ramp(1, 1, 4), np.ones((1, 1, 1), np.float32), np.float32([10])
        assert run(op("Conv", "x w b", "y", **settings), x=x, w=w, b=b).tolist() == [[[10, 12, 10]]]
        with pytest.raises(ValueError, match="covers only padding"):
            run(op("MaxPool", "x", "y", **settings), x=x)


def test_add_axis_counts_only_beside_axis():
    x = ramp(3, 2)
    assert_same(run(op("Concat", "x x", "y s", add_axis=1), x=x), np.hstack([x, x]))
    assert_same(run(op("Split", "x", "y z", add_axis=1), x=x), x[:, :1])
    assert_same(run(op("Split", "x", "y z", add_axis=1, axis=1, split=[2, 0]), x=x), x[:, 0])


class TestGather:
    @pytest.mark.parametrize("threads", [1, 3])
    def test_match_outer_gives_each_row_its_own_indices(self, threads):
        dt.set_num_threads(threads)
        x, i = ramp(701, 5, 64), np.random.default_rng(0).integers(0, 5, (701, 2, 3))
        expected = x[np.arange(701)[:, None, None], i]
        assert_same(run(op("Gather", "x i", "y", axis=-2, match_outer=1), x=x, i=i), expected)
        assert_same(run(op("BatchGather", "x i", "y", match_outer=1), x=x, i=i), expected)

    def test_batch_gather_has_no_axis(self):
        with pytest.warns(UserWarning, match='unknown attribute "axis"'):
            y = run(op("BatchGather", "x i", "y", axis=0), x=ramp(2, 2), i=[1])
        assert y.tolist() == [[1], [3]]

    @pytest.mark.parametrize(("shape", "expected"), [((0, 3), (0, 3)), ((4, 0), (1, 2, 0))])
    def test_an_empty_result_reads_no_index(self, shape, expected):
        assert run(op("Gather", "x i", "y"), x=ramp(*shape), i=[[7, 9]]).shape == expected

    @pytest.mark.parametrize(
        ("settings", "indices", "error", "message"),
        [
            ({"wrap_indices": 0}, [-1], IndexError, "is -1, but must not be negative"),
            ({"match_outer": 1, "axis": 1}, [[0], [3]], IndexError, r"indices\[1\] is 3"),
            ({"match_outer": 1, "axis": 1}, [[0]], ValueError, r"must start with \[2\]"),
            ({"match_outer": 1}, [0], ValueError, "the axis is 0"),
        ],
    )
    def test_bad_indices_are_refused(self, settings, indices, error, message):
        with pytest.raises(error, match=message):
            run(op("Gather", "x i", "y", **settings), x=ramp(2, 3), i=indices)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [((0, 6), [0, -1], (0, 0)), ((2, 0), [0, 5], (0, 5)), ((0,), [3, 0, -1], (3, 0, 0))],
)
def test_an_empty_tensor_takes_any_empty_shape(old, new, expected):
    assert run(op("Reshape", "x", "y old", shape=new), x=ramp(*old)).shape == expected


def test_a_gradient_of_matmul_takes_the_shape_of_its_operand():
    dy, a, b = ramp(4, 5), ramp(2, 2, 3), ramp(3, 5)
    gradient = op("MatMul", "dy b a", "y", trans_b=1)
    assert_same(run(gradient, dy=dy, a=a, b=b), (dy @ b.T).reshape(a.shape))
    with pytest.raises(ValueError, match=r"input 2 has shape \[2, 3\]"):
        run(gradient, dy=dy, a=a[0], b=b)


def test_leading_ones_need_no_broadcast():
    a, b = ramp(1, 2, 3), ramp(3, 4)
    assert_same(run(op("BatchMatMul", "a b", "y"), a=a, b=b), a @ b)


def test_a_fill_may_take_its_value_from_an_input():
    y = run(op("ConstantFill", "x v", "y", dtype=2), x=ramp(2, 3), v=np.int32([7]))
    assert_same(y, np.full((2, 3), 7, np.int32))


TWICE = op("Scale", "x", "y", scale=2.0)
TWICE["arg"].append({"name": "scale", "f": 3.0})


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (TWICE, '"scale" is given twice'),
        (op("Conv", "x x", "y", global_pooling=1), "global_pooling is set"),
        (op("Conv", "x x", "y", legacy_pad=3, dilation=2), "must be 1 if legacy_pad is 3"),
        (op("Reshape", "x", "y old", shape=[2]), r"cannot become \[2\]"),
        (op("Reshape", "x", "y old", shape=[-1, -1]), r"cannot become \[-1, -1\]"),
    ],
)
def test_what_has_no_sound_result_is_refused(operator, message):
    with pytest.raises(ValueError, match=message):
        run(operator, x=ramp(0, 1, 2, 2))


def test_an_unknown_attribute_is_reported_once_for_each_type_and_net():
    predict = net(
        op("Relu", "x", "a", slope=0.5, use_cudnn=1, order="NCHW"),
        op("Relu", "a", "b", slope=0.5),
        op("Tanh", "b", "y", slope=0.5),
    )
    init = net(fill("x", [1]), op("ConstantFill", "", "z", shape=[1], mean=1.0))
    with pytest.warns(UserWarning, match="node") as caught:
        dt.load(predict, init)
    assert [str(each.message) for each in caught] == [
        'node "a" (Relu) has the unknown attribute "slope", which is ignored',
        'node "y" (Tanh) has the unknown attribute "slope", which is ignored',
        'the init net: node "z" (ConstantFill) has the unknown attribute "mean", which is ignored',
    ]


@pytest.mark.parametrize(
    ("kind", "engine"),
    [
        ("FloatToFused4BitRowwiseQuantized", "GREEDY"),
        ("FloatToFused2BitRowwiseQuantized", "OTHER,GREEDY"),
        ("Tanh", "DNNLOWP"),
        ("Relu", "DNNLOWP_16"),
    ],
)
def test_an_engine_that_changes_the_result_is_refused(kind, engine):
    with pytest.raises(ValueError, match=f'the engine "{engine.split(",")[-1]}".*remove `engine`'):
        dt.load(net(op(kind, "x", "y", engine=engine)))
