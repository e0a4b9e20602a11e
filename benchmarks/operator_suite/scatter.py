"""Adding and assigning rows of a table, as the edges of a graph do to its nodes."""

import numpy as np

from .case import Array, Call, Case, normal, tensors, zipf
from .libraries import dt, jit, torch

NODES = 170_000


@jit()
def add_at_loop(out: Array, index: Array, values: Array) -> Array:
    for i in range(len(index)):
        out[index[i]] += values[i]
    return out


@jit()
def scatter_loop(x: Array, index: Array, updates: Array, zero: bool, add: bool) -> Array:
    for i in range(len(index) if zero else 0):
        x[index[i]].fill(0)
    for i, row in enumerate(index):
        for j in range(x.shape[1]):
            x[row, j] = x[row, j] + updates[i, j] if add else updates[i, j]
    return x


def scatter(edges: int, width: int, zero: bool = False, add: bool = True) -> Case:
    x = np.ones((NODES, width), np.float32)
    index, updates = zipf(edges, NODES, 0.7), normal((edges, width))
    flat = (x.ravel(), index, updates.ravel())
    t_x, t_index, t_updates = tensors(*(flat if width == 1 else (x, index, updates)))
    t_wide = t_index[:, None].expand(edges, width) if torch and width > 1 else t_index
    cleared: Call = (lambda: t_x.index_fill_(0, t_index, 0)) if zero else (lambda: t_x)
    accumulates = add and not zero

    def with_numpy() -> Array:
        if zero or not add:
            x[index] = 0 if zero else updates
        if add:  # add.at has a fast path only for one dimension
            cells = (index[:, None] * width + np.arange(width)).ravel() if width > 1 else index
            np.add.at(flat[0], cells, flat[2])
        return x

    contenders: dict[str, Call] = {"numpy": with_numpy}
    if add:
        contenders["torch index_add_"] = lambda: cleared().index_add_(0, t_index, t_updates)
        contenders["torch scatter_add_"] = lambda: cleared().scatter_add_(0, t_wide, t_updates)
    else:
        contenders["torch index_copy_"] = lambda: t_x.index_copy_(0, t_index, t_updates)
    if width == 1:
        contenders["loop"] = lambda: add_at_loop(*flat)
    else:
        contenders["loop"] = lambda: scatter_loop(x, index, updates, zero, add)
    if accumulates:
        contenders["demitasse"] = lambda: dt.scatter_nd_add(x, index[:, None], updates, out=x)
    else:
        contenders["demitasse"] = lambda: dt.scatter(x, index, updates, overwrite=not add, out=x)

    touched = 4 * width * int(np.count_nonzero(np.bincount(index)))
    footprint = index.nbytes + touched + (updates.nbytes if add else touched)
    return Case(contenders, footprint + touched * accumulates, footprint, 1e-5 * add, x)
