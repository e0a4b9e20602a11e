"""Broadcast arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import demitasse as dt
from demitasse.torch._tensors import array, check_tensors


def add(a: Tensor | float, b: Tensor | float) -> Tensor:
    """`a + b`, broadcast. Tensors must be of one type, which a number takes too.

    >>> add(torch.tensor([[10], [20]]), torch.tensor([1, 2]))
    tensor([[11, 12],
            [21, 22]])
    """
    return _add(*_operands(a, b))


def subtract(a: Tensor | float, b: Tensor | float) -> Tensor:
    """`a - b`, broadcast. Tensors must be of one type, which a number takes too."""
    return _subtract(*_operands(a, b))


def multiply(a: Tensor | float, b: Tensor | float) -> Tensor:
    """`a * b`, broadcast. Tensors must be of one type, which a number takes too."""
    return _multiply(*_operands(a, b))


def divide(a: Tensor | float, b: Tensor | float) -> Tensor:
    """`a / b`, broadcast. Tensors must be of one type, which a number takes too.

    A quotient of integers is an integer, rounded toward zero.
    """
    return _divide(*_operands(a, b))


def _operands(a: Tensor | float, b: Tensor | float) -> tuple[Tensor, Tensor]:
    if isinstance(a, Tensor):
        other = _as_tensor("b", b, a.dtype)
        check_tensors(a=a, b=other)
        return a, other
    if isinstance(b, Tensor):
        other = _as_tensor("a", a, b.dtype)
        check_tensors(b=b, a=other)
        return other, b
    raise TypeError("neither a nor b is a tensor, but one must be")


def _as_tensor(name: str, value: Tensor | float, dtype: torch.dtype) -> Tensor:
    if not isinstance(value, (int, float)):
        return value
    if not dtype.is_floating_point:
        if isinstance(value, float):
            raise TypeError(f"{name} is {value}, but must be an integer, as the tensor is {dtype}")
        if dtype != torch.bool and not torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max:
            raise ValueError(f"{name} is {value}, but must fit in the tensor's type, {dtype}")
    return torch.tensor(value, dtype=dtype, device="cpu")


def _operator(
    function: Callable[..., Any], backward: Callable[..., Any], save: Callable[..., None]
) -> Callable[[Tensor, Tensor], Tensor]:
    """Register one of the engine's functions of two arrays under its own name."""

    @torch.library.custom_op(f"demitasse::{function.__name__}", mutates_args=(), device_types="cpu")
    def operator(a: Tensor, b: Tensor) -> Tensor:
        return torch.from_numpy(function(array(a), array(b)))

    @operator.register_fake
    def _(a: Tensor, b: Tensor) -> Tensor:
        return a.new_empty(torch.broadcast_tensors(a, b)[0].shape)

    operator.register_autograd(backward, setup_context=save)
    return operator


# The gradients of a sum or a difference need only the operands' shapes, so those may be freed.


def _save_shapes(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.shapes = [operand.shape for operand in inputs]


@torch.library.custom_op("demitasse::sum_to_shape", mutates_args=(), device_types="cpu")
def _sum_to_shape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(dt.sum_like(array(x), np.empty(shape, np.uint8)))


@_sum_to_shape.register_fake
def _(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.new_empty(shape)


def _add_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    def summed(shape: torch.Size) -> Tensor:
        return grad if shape == grad.shape else _sum_to_shape(grad, shape)

    operands = zip(ctx.shapes, ctx.needs_input_grad, strict=True)
    return tuple(summed(shape) if is_needed else None for shape, is_needed in operands)


def _subtract_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    of_a, of_b = _add_backward(ctx, grad)
    return of_a, None if of_b is None else -of_b


def _save_operands(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward_by(gradient: Callable[..., Any]) -> Callable[[Any, Tensor], Any]:
    """Register the engine's gradient under its own name, and return a backward pass on it."""

    @torch.library.custom_op(f"demitasse::{gradient.__name__}", mutates_args=(), device_types="cpu")
    def operator(grad: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        of_a, of_b = gradient(array(grad), array(a), array(b))
        return torch.from_numpy(of_a), torch.from_numpy(of_b)

    @operator.register_fake
    def _(grad: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return a.new_empty(a.shape), b.new_empty(b.shape)

    return lambda ctx, grad: operator(grad, *ctx.saved_tensors)


_add = _operator(dt.add, _add_backward, _save_shapes)
_subtract = _operator(dt.subtract, _subtract_backward, _save_shapes)
_multiply = _operator(dt.multiply, _backward_by(dt.multiply_grad), _save_operands)
_divide = _operator(dt.divide, _backward_by(dt.divide_grad), _save_operands)
