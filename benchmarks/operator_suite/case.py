"""What a workload is, and the seeded data that workloads are made of."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .libraries import torch

Array = np.ndarray
Call = Callable[[], Any]
Shape = tuple[int, ...]


class Case(NamedTuple):
    contenders: dict[str, Call]  # the first needs only NumPy and gives the reference answer
    moved: int  # bytes that must be read or written
    footprint: int = 0  # distinct bytes touched, where that is less than `moved`
    tolerance: float = 0.0  # relative to the largest value of each result
    target: Array = np.empty(0)  # what contenders write to; filled with ones before each check


def normal(shape: Shape, salt: int = 0) -> Array:
    """Normal values, tiled to save time."""
    return np.resize(np.random.default_rng(salt).standard_normal(500_009, np.float32), shape)


def zipf(count: int, rows: int, exponent: float) -> Array:
    """Ids with Zipf popularity, the popular ones spread over the table as hashed ids are."""
    rng, weights = np.random.default_rng(1), np.arange(1, rows + 1) ** -exponent
    ids = np.repeat(rng.permutation(rows), rng.multinomial(count, weights / weights.sum()))
    return rng.permutation(ids)


def tensors(*arrays: Array) -> list[Any]:
    return [torch.from_numpy(array) if torch else None for array in arrays]
