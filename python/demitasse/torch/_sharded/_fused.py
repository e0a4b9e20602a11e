"""Optimizer steps that update the touched rows in place, with no gradient for the whole table."""

import numpy as np
import torch

from demitasse import scatter, scatter_nd_add
from demitasse.torch._sharded._lookup import RowGradients


def sgd(weight: torch.Tensor, gradients: RowGradients, lr: float) -> None:
    table = weight.detach().numpy()
    for rows, grad in gradients.pieces():
        grad *= -lr
        scatter_nd_add(table, rows[:, None], grad, out=table)
    torch.autograd.graph.increment_version(weight)


def adagrad(
    weight: torch.Tensor, squares: torch.Tensor, gradients: RowGradients, lr: float, eps: float
) -> None:
    """`squares` has the sum of each element's squared gradients so far."""
    table, sums = weight.detach().numpy(), squares.numpy()
    for rows, grad in gradients.pieces():
        scale = sums.take(rows, axis=0)
        scale += grad * grad
        scatter(sums, rows, scale, out=sums)
        np.sqrt(scale, out=scale)
        scale += eps
        grad /= scale
        grad *= -lr
        scatter_nd_add(table, rows[:, None], grad, out=table)
    torch.autograd.graph.increment_version(weight)
