"""Rounding the tensors that a QONNX model annotates as integers.

Such a tensor is carried in floats, so arithmetic can leave it just off a whole number, and on the
wrong side of a threshold. qonnx's executor rounds it before and after each node.
"""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

if TYPE_CHECKING:
    from collections.abc import Iterable

    from numpy.typing import ArrayLike, NDArray

_INTEGER_TYPE = re.compile(r"BINARY|BIPOLAR|TERNARY|U?INT\d+")
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16)


def rounding_tolerance() -> float | None:
    """How far rounding may move a value, or None for no rounding, by qonnx's own variables."""
    if int(os.environ.get("SANITIZE_QUANT_TENSORS", "1")) == 0:
        return None
    return float(os.environ.get("ERROR_THRESH", "0.01"))


def annotated_integers(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> frozenset[str]:
    """The tensors that `nodes` read or write, and that `graph` annotates as integers."""
    annotated = frozenset(
        annotation.tensor_name
        for annotation in graph.quantization_annotation
        for entry in annotation.quant_parameter_tensor_names
        if entry.key == "finn_datatype" and _INTEGER_TYPE.fullmatch(entry.value)
    )
    return annotated & {name for node in nodes for name in (*node.input, *node.output)}


def rounded(name: str, value: ArrayLike, tolerance: float) -> NDArray[Any]:
    """The nearest whole numbers, which must be within `tolerance`."""
    array = np.asarray(value)
    if array.dtype.kind != "f":
        return array
    whole = np.asarray(np.round(array))
    with np.errstate(invalid="ignore"):
        is_far = ~(np.abs(array - whole) <= tolerance)
    if is_far.any():
        raise ValueError(
            f"{name!r} has the value {array[is_far][0]}, but is annotated as an integer, and "
            f"must be within {tolerance} of one; correct the annotation, or set ERROR_THRESH"
        )
    return whole


def add_rounding(proto: onnx.ModelProto, names: frozenset[str], tolerance: float) -> dict[str, str]:
    """Rounds the initializers among `names`, and puts a Round after each node that writes one.

    What a Round reads becomes an output, for the caller to check. The result names those outputs,
    by the tensors that they are rounded to.
    """
    graph = proto.graph
    for tensor in graph.initializer:
        if tensor.name in names and tensor.data_type in _FLOATS:
            whole = rounded(tensor.name, onnx.numpy_helper.to_array(tensor), tolerance)
            tensor.CopyFrom(onnx.numpy_helper.from_array(whole, tensor.name))

    written = {name for node in graph.node for name in node.output}
    floats = _floats(proto, names & written)
    taken = written | {each.name for each in (*graph.input, *graph.initializer)}
    unrounded = {}
    for position in reversed(range(len(graph.node))):
        outputs = graph.node[position].output
        for at, name in enumerate(outputs):
            if name in floats:
                source = f"{name} before rounding"
                while source in taken:
                    source += "'"
                outputs[at] = unrounded[name] = source
                graph.node.insert(position + 1, onnx.helper.make_node("Round", [source], [name]))
                graph.output.add(name=source)
    return dict(reversed(unrounded.items()))


def _floats(proto: onnx.ModelProto, names: frozenset[str]) -> set[str]:
    """Those of `names` that hold floats. So does one of unknown type, as is usual in QONNX."""
    types = _element_types(proto.graph)
    if not names <= types.keys():
        types = _element_types(onnx.shape_inference.infer_shapes(proto).graph) | types
    return {name for name in names if types.get(name, onnx.TensorProto.FLOAT) in _FLOATS}


def _element_types(graph: onnx.GraphProto) -> dict[str, int]:
    declared = (*graph.value_info, *graph.output)
    return {each.name: kind for each in declared if (kind := each.type.tensor_type.elem_type)}
