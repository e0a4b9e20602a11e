"""A replacement for qonnx's executor. It needs the `onnx` package, but not `qonnx`."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnx

from demitasse._annotations import add_rounding, annotated_integers, rounded, rounding_tolerance
from demitasse._native import Model, load

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

__all__ = ["execute_onnx"]


class _Request(NamedTuple):
    """All that decides what is loaded. The bytes come last, as they take longest to compare."""

    nodes: range
    fed: frozenset[str]
    gives_all: bool
    integers: frozenset[str]
    tolerance: float
    contents: bytes


class _Loaded(NamedTuple):
    model: Model
    # For each tensor that the model rounds, the output that has it before rounding.
    unrounded: dict[str, str]


# Enough to compare a few models in a loop, and not to keep every version of one that is edited.
_recent: deque[tuple[_Request, _Loaded | None]] = deque(maxlen=4)


def execute_onnx(
    model: Any,
    input_dict: Mapping[str, ArrayLike],
    return_full_exec_context: bool = False,
    start_node: onnx.NodeProto | None = None,
    end_node: onnx.NodeProto | None = None,
) -> dict[str, Any]:
    """Run a ModelWrapper or a ModelProto, as `qonnx.core.onnx_exec.execute_onnx` does.

    It returns the outputs by name, or with `return_full_exec_context` every tensor of the graph.
    Only the nodes from `start_node` to `end_node` run. A tensor that they do not reach is zeros.
    Computed codes of 4 or 2 bits come as int8 or uint8.
    `input_dict` may replace an initializer. Unlike in qonnx, a missing input raises ValueError.

    As in qonnx, a tensor that is annotated as an integer is rounded, and ValueError is raised if
    that moves it by more than 0.01. `ERROR_THRESH` and `SANITIZE_QUANT_TENSORS` apply.

    The last four models stay loaded. They are known by their contents, so an edit takes effect.
    """
    proto = getattr(model, "model", model)
    if not isinstance(proto, onnx.ModelProto):
        kind = type(model).__name__
        raise TypeError(f"model is of type {kind}, but must be a ModelWrapper or a ModelProto")
    if not isinstance(input_dict, Mapping):
        kind = type(input_dict).__name__
        raise TypeError(f"input_dict is of type {kind}, but must be a dict of arrays by name")
    graph = proto.graph
    start = 0 if start_node is None else _position(graph, start_node, "start_node")
    end = len(graph.node) if end_node is None else _position(graph, end_node, "end_node") + 1
    if end < start:
        raise ValueError(f"end_node is node {end - 1}, but must not precede start_node, {start}")
    nodes, tolerance = graph.node[start:end], rounding_tolerance()
    request = _Request(
        range(start, end),
        frozenset(input_dict),
        return_full_exec_context,
        frozenset() if tolerance is None else annotated_integers(graph, nodes),
        tolerance or 0.0,
        proto.SerializeToString(),
    )

    loaded, values = _load(request), {}
    if loaded is not None:
        # Fetched by name, since codes of 4 or 2 bits cannot be a graph's outputs.
        wanted = [*_written(nodes), *loaded.unrounded.values()] if request.gives_all else None
        feeds = {port.name: input_dict[port.name] for port in loaded.model.inputs}
        values = loaded.model.run(_round_integers(request, feeds), wanted)
        for name, source in loaded.unrounded.items():
            rounded(name, values.pop(source), request.tolerance)
    if return_full_exec_context:
        declared = [*graph.input, *graph.output, *graph.value_info]
        names = [each.name for each in (*declared, *graph.initializer)]
        # qonnx has an entry for the optional inputs that nodes leave out.
        results = _complete(graph, names, {**input_dict, **values}) | values | {"": None}
    else:
        results = _complete(graph, [each.name for each in graph.output], {**input_dict, **values})
    return _round_integers(request, results)


def _round_integers(request: _Request, tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: rounded(name, value, request.tolerance) if name in request.integers else value
        for name, value in tensors.items()
    }


def _position(graph: onnx.GraphProto, node: onnx.NodeProto, argument: str) -> int:
    for position, each in enumerate(graph.node):
        if each == node:
            return position
    raise ValueError(
        f"{argument} is {getattr(node, 'name', node)!r}, but must be a node of the model"
    )


def _load(request: _Request) -> _Loaded | None:
    """The model that does what is asked, or None if no node need run."""
    # Another thread may add to the queue meanwhile.
    for known, loaded in tuple(_recent):
        if known == request:
            return loaded
    proto, loaded = _cut(request), None
    if proto.graph.output:
        unrounded = add_rounding(proto, request.integers, request.tolerance)
        # The optimizer would only join the values that are all wanted one by one.
        loaded = _Loaded(load(proto.SerializeToString(), optimize=not request.gives_all), unrounded)
    _recent.appendleft((request, loaded))
    return loaded


def _written(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    return [name for node in nodes for name in node.output if name]


def _cut(request: _Request) -> onnx.ModelProto:
    """A copy with only the nodes to run, whose inputs are the fed tensors."""
    proto: onnx.ModelProto = onnx.ModelProto.FromString(request.contents)
    graph = proto.graph
    del graph.node[request.nodes.stop :]
    del graph.node[: request.nodes.start]
    written = set(_written(graph.node))
    read = dict.fromkeys(name for node in graph.node for name in node.input if name)
    stored = {tensor.name for tensor in graph.initializer}
    stored |= {tensor.values.name for tensor in graph.sparse_initializer}
    for name in read:
        if name not in written and name not in stored and name not in request.fed:
            raise ValueError(f"input_dict lacks {name!r}; it has {sorted(request.fed)}")

    declared = {each.name: each for each in (*graph.value_info, *graph.output, *graph.input)}
    offered = dict.fromkeys([*(each.name for each in graph.input), *read])
    fed = [name for name in offered if name in request.fed and name not in written]
    inputs = [onnx.ValueInfoProto(name=name) for name in fed]
    for each in inputs:
        each.MergeFrom(declared.get(each.name, onnx.ValueInfoProto()))
    wanted = [each.name for each in graph.output if each.name in written]
    if request.gives_all and graph.node:
        # A graph needs an output, though the results will be fetched. Codes may not be one.
        others = [node for node in graph.node if node.op_type != "QuantizeLinear"]
        wanted = _written(others) or [graph.node[0].input[0]]

    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name in fed:
            del graph.initializer[position]
    # The outputs keep their types here, for `add_rounding`.
    graph.value_info.extend(each for each in graph.output if each.name in request.integers)
    del graph.input[:], graph.output[:]
    graph.input.extend(inputs)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
    return proto


def _complete(graph: onnx.GraphProto, names: list[str], known: dict[str, Any]) -> dict[str, Any]:
    """The tensors with these names. One that is not known is its initializer, or else zeros."""
    if all(name in known for name in names):
        return {name: known[name] for name in names}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    declared = {each.name: each for each in (*graph.input, *graph.output, *graph.value_info)}

    def value(name: str) -> Any:
        if name in known:
            return known[name]
        return (
            onnx.numpy_helper.to_array(stored[name]) if name in stored else _zeros(declared[name])
        )

    return {name: value(name) for name in names}


def _zeros(declared: onnx.ValueInfoProto) -> NDArray[Any]:
    tensor = declared.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type or onnx.TensorProto.FLOAT)
    return np.zeros([max(axis.dim_value, 0) for axis in tensor.shape.dim], dtype)
