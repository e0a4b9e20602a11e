"""One case for each kind of fault that the targets in fuzz/ have found."""

import numpy as np
import pytest
from onnx_models import make_model, node

import demitasse as dt

X = np.ones((1, 2), "f4")


def test_a_node_without_an_operator():
    with pytest.raises(ValueError, match="node 0 has no operator type"):
        dt.load(make_model([node("", ["x"], ["y"])], {"x": X}).SerializeToString())


@pytest.mark.parametrize("kind", ["MatMul", "Gather", "Mul"])
def test_an_operand_is_missing_where_no_type_is_known(kind):
    model = make_model([node(kind, ["x"], ["y"])], {"x": X})
    with pytest.raises(ValueError, match="the number of inputs is 1, but must be 2"):
        dt.load(model.SerializeToString())
