"""The few fields of an ONNX file that concern its weights. Any others pass through unread.

ONNX Runtime needs the protobuf package but not onnx, so its users can be counted on for only that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from numpy.typing import NDArray

# Each field's number, and its type, in a list if it is repeated.
_MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Model": {"ir_version": (1, "int64"), "graph": (7, "Graph"), "opset_import": (8, ["Opset"])},
    "Opset": {"version": (2, "int64")},
    "Graph": {
        "node": (1, ["Node"]),
        "name": (2, "string"),
        "initializer": (5, ["Tensor"]),
        "input": (11, ["Value"]),
        "output": (12, ["Value"]),
        "sparse_initializer": (15, ["Sparse"]),
    },
    "Node": {"output": (2, ["string"]), "op_type": (4, "string")},
    "Sparse": {"values": (1, "Tensor")},
    "Tensor": {
        "dims": (1, ["int64"]),
        "data_type": (2, "int32"),
        "name": (8, "string"),
        "raw_data": (9, "bytes"),
        "external_data": (13, ["Entry"]),
        "data_location": (14, "int32"),
    },
    "Entry": {"key": (1, "string"), "value": (2, "string")},
    "Value": {"name": (1, "string"), "type": (2, "Type")},
    "Type": {"tensor_type": (1, "TensorType")},
    "TensorType": {"elem_type": (1, "int32")},
}

TYPE_CODES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "bfloat16": 16,
}


def _model_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="outline.proto")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            label, kind = ("REPEATED", kind[0]) if isinstance(kind, list) else ("OPTIONAL", kind)
            field = message.field.add(name=field_name, number=number, label=f"LABEL_{label}")
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


Model = _model_class()


def weight_names(graph: Any) -> list[str]:
    """What ONNX Runtime counts as initializers, which includes the results of `Constant` nodes."""
    return [
        *(tensor.name for tensor in graph.initializer),
        *(sparse.values.name for sparse in graph.sparse_initializer),
        *(name for node in graph.node if node.op_type == "Constant" for name in node.output),
    ]


def replace_weights(graph: Any, weights: dict[str, NDArray[Any]]) -> None:
    """Make each of these an initializer, in place of whatever defined it."""
    _remove(graph.initializer, lambda tensor: tensor.name in weights)
    _remove(graph.sparse_initializer, lambda sparse: sparse.values.name in weights)
    _remove(graph.node, lambda node: not weights.keys().isdisjoint(node.output))
    for name, array in weights.items():
        data = np.asarray(array, array.dtype.newbyteorder("<")).tobytes()
        code = TYPE_CODES[array.dtype.name]
        graph.initializer.add(name=name, dims=array.shape, data_type=code, raw_data=data)


def _remove(entries: Any, is_unwanted: Callable[[Any], bool]) -> None:
    for index in reversed(range(len(entries))):
        if is_unwanted(entries[index]):
            del entries[index]
