"""A finite number is never rounded to infinity on its way in."""

import ml_dtypes
import numpy as np
import pytest
from onnx_models import make_model, node

import demitasse as dt

pytestmark = pytest.mark.filterwarnings("error")

# Each type, the least number that overflows it, and the types that can hold that number.
LIMITS = [
    (np.float16, 65520.0, ["f4", "f8"]),
    (ml_dtypes.bfloat16, (2 - 2**-8) * 2.0**127, ["f4", "f8"]),
    (np.float32, (2 - 2**-24) * 2.0**127, ["f8"]),
]


def widening(dtype):
    return make_model([node("Cast", ["x"], ["y"], to=1)], {"x": (dtype, ["n"])})


@pytest.mark.parametrize(("dtype", "limit", "wider"), LIMITS)
def test_the_largest_number_fits_and_the_next_does_not(dtype, limit, wider):
    model, largest = dt.load(widening(dtype)), float(ml_dtypes.finfo(dtype).max)
    for given in [[0, -limit], [0, int(limit)], *(np.array([0, limit], each) for each in wider)]:
        with pytest.raises(ValueError, match=rf'"x": element 1 .* fit in {np.dtype(dtype).name}'):
            model.run({"x": given})
    below = np.nextafter(np.array(limit, wider[0]), np.array(0, wider[0]))
    y = model.run({"x": np.array([below, -np.inf, np.nan], wider[0])})["y"]
    np.testing.assert_array_equal(y, [largest, -np.inf, np.nan])


def test_every_way_in_refuses(command):
    (command.folder / "model.onnx").write_bytes(widening("f2").SerializeToString())
    model, x = dt.load(widening("f2")), np.float32([1e5])
    for call in [
        lambda: model.steps({"x": x}),
        lambda: dt.InferenceSession(widening("f2")).run(None, {"x": x}),
        lambda: dt.scatter(np.zeros(2, "f2"), [0], x),
        lambda: dt.add(np.zeros(2, "f2"), 1e5),
        lambda: dt.decode([1e39], np.uint8([0])),
    ]:
        with pytest.raises(ValueError, match="does not fit in float"):
            call()
    np.save("x.npy", x)
    assert "does not fit in float16" in command.refusal("--input=x.npy")
