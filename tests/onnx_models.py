"""Small ONNX models for tests.

model = make_model([node("Add", ["x", "b"], ["y"])], {"x": x}, constants={"b": b})
dt.load(model.SerializeToString()).run({"x": x})
"""

import numpy as np
from onnx import helper, numpy_helper

node = helper.make_node


def make_model(nodes, inputs, outputs=None, constants=None, opset=17):
    """Build a ModelProto.

    `inputs` maps each name to an example array, or to `(dtype, shape)`, where a size may be None or
    a name. `outputs` are names, by default those of the last node's outputs; their types are left
    open. `constants` maps names to arrays. Any domain but ONNX's own is imported at version 1.
    """
    graph = helper.make_graph(
        nodes,
        "test",
        [_declare(name, example) for name, example in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs or nodes[-1].output],
        [numpy_helper.from_array(np.asarray(a), name) for name, a in (constants or {}).items()],
    )
    domains = sorted({each.domain for each in nodes} - {""})
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(d, 1) for d in domains)]
    ir_version = max(7, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
    return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)


def _declare(name, example):
    dtype, shape = example if isinstance(example, tuple) else (example.dtype, example.shape)
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )
