"""One case for each kind of fault that the targets in fuzz/ have found."""

import numpy as np
import pytest
from onnx_models import make_model, node

import demitasse as dt

X = np.ones((1, 2), "f4")


def test_a_node_without_an_operator():
    with pytest.raises(ValueError, match="node 0 has no operator type"):
        dt.load(make_model([node("", ["x"], ["y"])], {"x": X}).SerializeToString())
