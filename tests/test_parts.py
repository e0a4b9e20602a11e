"""Batches that run in parts give each sample the bits that it gets alone."""

import numpy as np
import onnxruntime as ort
import pytest
from exported_models import op
from onnx_models import make_model

import demitasse as dt

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(0, 0.5, shape).astype("f4")


CONSTANTS = {
    "w": normal(8, 8),
    "codes": RNG.integers(-2, 2, (8, 8)).astype("f4"),
    "filters": normal(5, 4, 3, 3),
    "gain": normal(8),
    "token": normal(1, 1, 8),
    "rows": normal(4, 8),
    "wide": normal(1, 32, 8),
    "state": normal(1, 1, 8),
    "scale": np.float32(0.25),
    "zero_point": np.uint8(7),
    "scales": np.float32([1, 1, 2, 2]),
    "pads": np.int64([0, 1, 0, 0, 1, 2]),
    "shift": np.int64([1, 0, -1, 0]),
    "flat": np.int64([1, -1]),
    "matrix": np.int64([4, 8]),
    "heads": np.int64([1, 4, 2, 4]),
    "index": np.int64(2),
    **{name: np.int64([n]) for name, n in {"zero": 0, "one": 1, "back": -1, "far": -99}.items()},
}
TOKENS, IMAGE, MATRIX = (1, 4, 8), (1, 4, 6, 6), op("Reshape", "x,matrix", "m")
CASES = {
    "dense": (
        TOKENS,
        [op("Reshape", "x,flat", "f"), op("Reshape", "f,matrix", "m"), op("MatMul", "m,w")],
    ),
    "levels": (
        TOKENS,
        [
            op("QuantizeLinear", "x,scale,zero_point", "q"),
            op("DequantizeLinear", "q,scale,zero_point", "d"),
            op("MatMul", "d,codes"),
        ],
    ),
    "image": (
        IMAGE,
        [
            op("Conv", "x,filters", "c"),
            op("MaxPool", "c", "p", kernel_shape=[2, 2]),
            op("GlobalAveragePool", "p", "g"),
            op("Mul", "g,c"),
        ],
    ),
    "resize": (IMAGE, [op("Resize", "x,,scales", mode="linear")]),
    "norms": (TOKENS, [op("LayerNormalization", "x,gain", "n"), op("Softmax", "n", axis=1)]),
    "attention": (
        TOKENS,
        [
            op("Reshape", "x,heads", "h"),
            op("Transpose", "h", "q", perm=[0, 2, 1, 3]),
            op("Transpose", "h", "k", perm=[0, 2, 3, 1]),
            op("MatMul", "q,k", "s"),
            op("Softmax", "s", "p"),
            op("MatMul", "p,q"),
        ],
    ),
    "class token": (TOKENS, [op("Concat", "token,x", axis=1)]),
    "pad": (TOKENS, [op("Pad", "x,pads")]),
    "sum": (TOKENS, [op("ReduceSum", "x,one", keepdims=0)]),
    "top": (TOKENS, [op("TopK", "x,one", "y,i")]),
    "lstm": (
        TOKENS,
        [
            op("Transpose", "x", "t", perm=[1, 0, 2]),
            op("LSTM", "t,wide,wide,,,state", hidden_size=8),
        ],
    ),
    "rows plus a matrix": (TOKENS, [MATRIX, op("Add", "m,rows")]),
    # These work along the first axis, or on the whole tensor.
    "transpose of rows": (TOKENS, [MATRIX, op("Transpose", "m")]),
    "one row": (TOKENS, [MATRIX, op("Gather", "m,index")]),
    "softmax of rows": (TOKENS, [op("Softmax", "x", axis=0)]),
    "sum of all": (TOKENS, [op("ReduceSum", "x")]),
    "running sum": (TOKENS, [MATRIX, op("Squeeze", "zero", "axis"), op("CumSum", "m,axis")]),
    "reversed rows": (TOKENS, [MATRIX, op("Slice", "m,back,far,zero,back")]),
    "shifted rows": (TOKENS, [MATRIX, op("Pad", "m,shift")]),
    "joined rows": (TOKENS, [op("Concat", "x,x", axis=0)]),
    "gram matrix": (TOKENS, [MATRIX, op("Transpose", "m", "t"), op("MatMul", "m,t")]),
    "outer sum": (
        (1, 8),
        [op("Squeeze", "x,zero", "v"), op("Transpose", "x", "t"), op("Add", "t,v")],
    ),
    "dynamic range": (TOKENS, [op("DynamicQuantizeLinear", "x", "y,s,z")]),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("samples", "threads"), [(4, 1), (8, 1), (3001, 2)])
def test_an_export_for_one_sample(case, samples, threads):
    shape, nodes = CASES[case]
    file = make_model(nodes, {"x": ("f4", shape)}, constants=CONSTANTS).SerializeToString()
    model, x = dt.load(file, threads=threads), normal(samples, *shape[1:])
    together, reference = model.run({"x": x}), ort.InferenceSession(file)
    for index in {0, 1, samples // 2, samples - 1}:
        sample = {"x": x[index : index + 1]}
        expected = reference.run(None, sample)
        for (name, alone), wanted in zip(model.run(sample).items(), expected, strict=True):
            np.testing.assert_array_equal(together[name][index].ravel(), alone.ravel())
            np.testing.assert_allclose(alone, wanted, atol=1e-5)


@pytest.mark.parametrize(
    "middle",
    [op("Softmax", "h", "m", axis=axis) for axis in [0, 1]]
    + [op("Add", "h,each", "m"), op("Add", "h,same", "m")],
)
@pytest.mark.parametrize("threads", [1, 3])
def test_a_large_batch(middle, threads):
    x = {"x": normal(2003, 4, 2)}
    constants = {"flat": np.int64([2003, 8]), "a": normal(8, 256), "b": normal(256, 3) / 8}
    constants |= {"each": normal(2003, 256), "same": np.tile(normal(256), (2003, 1))}
    nodes = [op("Reshape", "x,flat", "f"), op("MatMul", "f,a", "h"), middle, op("MatMul", "m,b")]
    file = make_model(nodes, x, constants=constants).SerializeToString()
    expected = ort.InferenceSession(file).run(None, x)[0]
    actual = dt.load(file, threads=threads).run(x)["y"]
    np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


def test_an_error_names_the_sample():
    model = make_model([op("Gather", "rows,x")], {"x": ("i8", [1, 2])}, constants=CONSTANTS)
    x = np.zeros((50, 2), "i8")
    x[37, 1] = 4
    with pytest.raises((ValueError, IndexError), match="sample 37"):
        dt.load(model.SerializeToString()).run({"x": x})
