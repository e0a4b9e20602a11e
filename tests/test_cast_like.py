"""ONNX's CastLike, against NumPy."""

import numpy as np
import pytest
from onnx_models import make_model, node

import demitasse as dt


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.int64, np.float16, np.float64])
@pytest.mark.parametrize("is_constant", [False, True])
def test_the_result_has_the_type_of_the_second_input_but_not_its_shape(dtype, is_constant):
    x, like = np.float32([[0, 1.7, -2.3], [100.1, 0.1, -7]]), {"like": np.zeros(5, dtype)}
    inputs, constants = ({"x": x}, like) if is_constant else ({"x": x} | like, {})
    ports = {name: (array.dtype, [None] * array.ndim) for name, array in inputs.items()}
    model = make_model([node("CastLike", ["x", "like"], ["y"])], ports, constants=constants)
    y = dt.load(model.SerializeToString()).run(inputs)["y"]
    np.testing.assert_array_equal(y, x.astype(dtype), strict=True)
