"""Broadcast arithmetic and activations: alone, in a chain, and their gradients."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from peers import onnxruntime_session

from . import libraries
from .case import Array, Call, Case, Shape, normal, tensors
from .libraries import dt, numexpr, torch

RGB_ROW = 10752  # a careful user repeats so short an operand, to lengthen the inner loop


def onnx_model(body: str, feeds: dict[str, Array], out: Array) -> bytes:
    inputs = ", ".join(f"float{list(array.shape)} {name}" for name, array in feeds.items())
    graph = f"bench ({inputs}) => (float{list(out.shape)} y) {{ {body} }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}')
    return bytes(model.SerializeToString())


def with_ort(body: str, feeds: dict[str, Array], out: Array) -> dict[str, Call]:
    @cache
    def bound(threads: int) -> Call:
        runner = onnxruntime_session(onnx_model(body, feeds, out), threads, keeps_spinning=True)
        binding = runner.io_binding()
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("y", "cpu", 0, out.dtype, out.shape, out.ctypes.data)
        return partial(runner.run_with_iobinding, binding)

    return {"ort": lambda: bound(libraries.threads)() or out}


def numpy_sigmoid(x: Array, out: Array) -> Any:
    return np.divide(1, 1 + np.exp(-x), out)


def single(name: str, *shapes: Shape) -> Case:
    feeds = {"ab"[i]: normal(shape, i) for i, shape in enumerate(shapes)}
    out = np.empty(shapes[0], np.float32)
    arrays = [*feeds.values(), out]
    if shapes[-1] == (3,):
        repeated = np.resize(feeds["b"], RGB_ROW)
        arrays = [feeds["a"].reshape(-1, RGB_ROW), repeated, out.reshape(-1, RGB_ROW)]
    *t_inputs, t_out = tensors(*arrays)
    operator = {"subtract": "Sub", "multiply": "Mul"}.get(name, name.title())
    contenders: dict[str, Call] = {
        "numpy": partial(numpy_sigmoid if name == "sigmoid" else getattr(np, name), *arrays),
        "torch": torch and partial(getattr(torch, name), *t_inputs, out=t_out),
        **with_ort(f"y = {operator}({', '.join(feeds)})", feeds, out),
        "demitasse": dt and partial(getattr(dt, name), *feeds.values(), out=out),
    }
    return Case(contenders, sum(array.nbytes for array in arrays), tolerance=2e-6, target=out)


def chain(shape: Shape) -> Case:
    x, gate, scale, bias = map(normal, [shape, shape, shape[-1:], shape[-1:]], range(4))
    feeds, out = {"x": x, "gate": gate, "scale": scale, "bias": bias}, np.empty_like(x)
    body = "m = Mul(x, scale)  n = Add(m, bias)  t = Tanh(n)  s = Sigmoid(gate)  y = Mul(t, s)"
    expression = "tanh(x * scale + bias) / (1 + exp(-gate))"
    model = cache(lambda: dt.load(onnx_model(body, feeds, out)))
    t_gate, *t_affine = tensors(gate, bias, x, scale)
    contenders: dict[str, Call] = {
        "numpy": lambda: np.tanh(x * scale + bias) / (1 + np.exp(-gate)),
        "torch": lambda: torch.addcmul(*t_affine).tanh_().mul_(t_gate.sigmoid()),
        "numexpr": lambda: numexpr.evaluate(expression, feeds, out=out),
        **with_ort(body, feeds, out),
        "demitasse": lambda: model().run(feeds)["y"],
    }
    return Case(contenders, 3 * x.nbytes, tolerance=1e-5, target=out)


def gradient(name: str, shape: Shape, b_shape: Shape) -> Case:
    grad, a, b = normal(shape), normal(shape, 1), np.abs(normal(b_shape, 2)) + 1
    axes, kept = list(range(len(shape))), [axis for axis, size in enumerate(b_shape) if size > 1]

    def formula(total: Callable[..., Any], grad: Any, a: Any, b: Any) -> tuple[Any, Any]:
        if name == "add":
            return grad, total(grad)  # da is grad itself, not a copy
        if name == "multiply":
            return grad * b, total(grad, a)
        return grad / b, -total(grad, a) / (b * b)

    def numpy_total(*factors: Array) -> Any:
        labelled: list[Any] = [item for factor in factors for item in (factor, axes)]
        return np.einsum(*labelled, kept).reshape(b_shape)

    def torch_total(grad: Any, a: Any = None) -> Any:
        return (grad if a is None else grad * a).sum_to_size(b_shape)

    @cache
    def compiled(threads: int) -> Any:
        return torch.compile(formula, dynamic=False, options={"cpp.threads": threads})

    t_inputs = tensors(grad, a, b)
    contenders: dict[str, Call] = {
        "numpy einsum": lambda: formula(numpy_total, grad, a, b),
        "torch": lambda: formula(torch_total, *t_inputs),
        "torch.compile": lambda: compiled(libraries.threads)(torch_total, *t_inputs),
        "demitasse": lambda: getattr(dt, f"{name}_grad")(grad, a, b),
    }
    return Case(contenders, grad.nbytes * (1 if name == "add" else 3), tolerance=1e-4)
