"""`decode`."""

from typing import Any

import torch
from torch import Tensor

import demitasse as dt
from demitasse.torch._tensors import array, check_tensors


def decode(codebook: Tensor, codes: Tensor) -> Tensor:
    """Look each code up in a codebook, as `demitasse.decode` does. The codebook has a gradient.

    >>> codebook = torch.tensor([-0.5, 0.0, 2.0], requires_grad=True)
    >>> decode(codebook, torch.tensor([2, 0, 2], dtype=torch.uint8)).sum().backward()
    >>> codebook.grad
    tensor([1., 0., 2.])
    """
    check_tensors(codebook=codebook, codes=codes)
    return _decode(codebook, codes)


@torch.library.custom_op("demitasse::decode", mutates_args=(), device_types="cpu")
def _decode(codebook: Tensor, codes: Tensor) -> Tensor:
    return torch.from_numpy(dt.decode(array(codebook), array(codes)))


@_decode.register_fake
def _(codebook: Tensor, codes: Tensor) -> Tensor:
    return codes.new_empty(codes.shape, dtype=torch.float32)


@torch.library.custom_op("demitasse::decode_grad", mutates_args=(), device_types="cpu")
def _decode_grad(codebook: Tensor, codes: Tensor, grad: Tensor) -> Tensor:
    return torch.from_numpy(dt.decode_grad(array(codebook), array(codes), array(grad)))


@_decode_grad.register_fake
def _(codebook: Tensor, codes: Tensor, grad: Tensor) -> Tensor:
    return grad.new_empty(codebook.shape)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return _decode_grad(*ctx.saved_tensors, grad), None


_decode.register_autograd(_backward, setup_context=_save)
