"""`execute_onnx` on tensors that are annotated as integers."""

import numpy as np
import pytest
from onnx_models import make_model, node

from demitasse.qonnx import execute_onnx

X = np.arange(64, dtype=np.float32)
SCALE = np.float32(0.37)
NEARLY_X = X * SCALE / SCALE


def annotated(model, **types):
    for name, kind in types.items():
        annotation = model.graph.quantization_annotation.add(tensor_name=name)
        annotation.quant_parameter_tensor_names.add(key="finn_datatype", value=kind)
    return model


def rescaling(opset=17, **types):
    nodes = [
        node("Mul", ["x", "s"], ["a"]),
        node("Div", ["a", "s"], ["b"]),
        node("Floor", ["b"], ["y"]),
    ]
    return annotated(make_model(nodes, {"x": X}, ["y", "b"], {"s": SCALE}, opset), **types)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("opset", [9, 17])
def test_a_computed_tensor_is_rounded_before_it_is_read(full, opset):
    assert (np.floor(NEARLY_X) != X).any()
    results = execute_onnx(rescaling(opset, b="UINT6"), {"x": X}, full)
    assert results["y"].tolist() == results["b"].tolist() == X.tolist()
    assert results.keys() == ({"", *"xsaby"} if full else {"y", "b"})


@pytest.mark.parametrize("kind", ["FLOAT32", "FIXED<8,7>", "SCALEDINT<8>"])
def test_other_types_are_not_rounded(kind):
    assert execute_onnx(rescaling(b=kind), {"x": X})["b"].tolist() == NEARLY_X.tolist()


@pytest.mark.parametrize("kind", ["INT2", "BINARY", "BIPOLAR", "TERNARY"])
def test_inputs_and_initializers_are_rounded(kind):
    nearly_one = np.float32([0.999])
    model = make_model([node("Add", ["x", "w"], ["y"])], {"x": nearly_one}, None, {"w": nearly_one})
    context = execute_onnx(annotated(model, x=kind, w=kind), {"x": nearly_one}, True)
    assert [context[name].item() for name in "xwy"] == [1, 1, 2]
    assert nearly_one < 1


def test_a_tensor_that_is_fed_to_start_node_is_rounded():
    model = rescaling(b="UINT6")
    results = execute_onnx(model, {"b": NEARLY_X}, start_node=model.graph.node[-1])
    assert results["y"].tolist() == X.tolist()


def test_a_tensor_of_an_integer_type_is_left_alone():
    model = annotated(make_model([node("ArgMax", ["x"], ["y"])], {"x": X}), y="UINT8")
    np.testing.assert_array_equal(execute_onnx(model, {"x": X})["y"], np.int64([63]), strict=True)


@pytest.mark.parametrize("name", ["x", "s", "a"])
def test_a_value_far_from_an_integer_is_refused(name):
    with pytest.raises(ValueError, match=f"'{name}' has the value .*annotated as an integer"):
        execute_onnx(rescaling(**{name: "INT8"}), {"x": X + 0.25})


def test_qonnxs_variables_apply(monkeypatch):
    model, x = rescaling(b="UINT6"), X + 0.25
    monkeypatch.setenv("ERROR_THRESH", "0.3")
    assert execute_onnx(model, {"x": x})["b"].tolist() == X.tolist()
    monkeypatch.setenv("SANITIZE_QUANT_TENSORS", "0")
    np.testing.assert_allclose(execute_onnx(model, {"x": x})["b"], x, rtol=1e-6)
