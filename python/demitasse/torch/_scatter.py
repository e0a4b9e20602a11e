"""`scatter` and `scatter_nd_add`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import demitasse as dt
from demitasse.torch._tensors import array, check_tensors


def scatter(x: Tensor, index: Tensor, updates: Tensor, overwrite: bool = True) -> Tensor:
    """Return `x` with row `index[i]` replaced by `updates[i]`, as `demitasse.scatter` does.

    `x` and `updates` have gradients. That of an update which a later one overwrote is zero, whereas
    `demitasse.scatter_grad` gives it that of its row.

    >>> scatter(torch.tensor([9, 9]), torch.tensor([0, 0]), torch.tensor([1, 2]))
    tensor([2, 9])
    """
    check_tensors(x=x, index=index, updates=updates)
    return _scatter(x, index, updates, overwrite)


@torch.library.custom_op("demitasse::scatter", mutates_args=(), device_types="cpu")
def _scatter(x: Tensor, index: Tensor, updates: Tensor, overwrite: bool) -> Tensor:
    return torch.from_numpy(dt.scatter(array(x), array(index), array(updates), overwrite))


@_scatter.register_fake
def _(x: Tensor, index: Tensor, updates: Tensor, overwrite: bool) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("demitasse::scatter_grad", mutates_args=(), device_types="cpu")
def _scatter_grad(index: Tensor, grad: Tensor, overwrite: bool) -> tuple[Tensor, Tensor]:
    rows = array(index).reshape(-1)
    of_x, of_updates = dt.scatter_grad(rows, array(grad))
    if overwrite:
        # Scattering the updates' positions shows which one each row kept.
        positions = np.arange(len(rows))
        kept = dt.scatter(np.zeros(len(grad), positions.dtype), rows, positions)
        of_updates[kept[rows] != positions] = 0
    return torch.from_numpy(of_x), torch.from_numpy(of_updates)


@_scatter_grad.register_fake
def _(index: Tensor, grad: Tensor, overwrite: bool) -> tuple[Tensor, Tensor]:
    return grad.new_empty(grad.shape), grad.new_empty((index.numel(), *grad.shape[1:]))


def _save_scatter(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, bool], output: Tensor) -> None:
    _, index, updates, ctx.overwrite = inputs
    ctx.updates_shape = updates.shape
    ctx.save_for_backward(index)


def _scatter_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, None]:
    of_x, of_updates = _scatter_grad(*ctx.saved_tensors, grad, ctx.overwrite)
    return of_x, None, of_updates.reshape(ctx.updates_shape), None


_scatter.register_autograd(_scatter_backward, setup_context=_save_scatter)


def scatter_nd_add(x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    """Return `x` with `updates` added where `index` says, as `demitasse.scatter_nd_add` does.

    `x` and `updates` have gradients.

    >>> scatter_nd_add(torch.zeros(2, 2), torch.tensor([[1, 0], [1, 0]]), torch.ones(2))
    tensor([[0., 0.],
            [2., 0.]])
    """
    check_tensors(x=x, index=index, updates=updates)
    return _scatter_nd_add(x, index, updates)


@torch.library.custom_op("demitasse::scatter_nd_add", mutates_args=(), device_types="cpu")
def _scatter_nd_add(x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    return torch.from_numpy(dt.scatter_nd_add(array(x), array(index), array(updates)))


@_scatter_nd_add.register_fake
def _(x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("demitasse::scatter_nd_add_grad", mutates_args=(), device_types="cpu")
def _scatter_nd_add_grad(index: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    of_x, of_updates = dt.scatter_nd_add_grad(array(index), array(grad))
    return torch.from_numpy(of_x), torch.from_numpy(of_updates)


@_scatter_nd_add_grad.register_fake
def _(index: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    *outer, axes = index.shape
    return grad.new_empty(grad.shape), grad.new_empty((*outer, *grad.shape[axes:]))


def _save_scatter_nd_add(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    _, index, _ = inputs
    ctx.save_for_backward(index)


def _scatter_nd_add_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
    of_x, of_updates = _scatter_nd_add_grad(*ctx.saved_tensors, grad)
    return of_x, None, of_updates


_scatter_nd_add.register_autograd(_scatter_nd_add_backward, setup_context=_save_scatter_nd_add)
