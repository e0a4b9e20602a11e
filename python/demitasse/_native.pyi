from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, final

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = [
    "Blobs",
    "Model",
    "Port",
    "QConv",
    "__version__",
    "bits_binary_conv",
    "bits_conv",
    "bits_im2col",
    "bits_mean_magnitudes",
    "bits_pad",
    "bits_quantize_sign",
    "bits_quantize_uniform",
    "bits_sign_sums",
    "bits_unify",
    "decode",
    "decode_grad",
    "embedding_bag",
    "embedding_bag_grad",
    "gather_by_key",
    "gather_by_key_grad",
    "get_num_threads",
    "lengths_partition",
    "load",
    "partition",
    "scatter",
    "scatter_grad",
    "scatter_nd_add",
    "scatter_nd_add_grad",
    "set_num_threads",
]

__version__: str

_Sizes = int | Sequence[int]

_File = str | PathLike[str] | PathLike[bytes] | bytes | bytearray | memoryview

def load(path_or_bytes: _File, init: _File | None = None, *, optimize: bool = True) -> Model: ...
def set_num_threads(threads: int, /) -> None: ...
def get_num_threads() -> int: ...
def scatter(
    x: ArrayLike,
    index: ArrayLike,
    updates: ArrayLike,
    overwrite: bool = True,
    out: NDArray[Any] | None = None,
) -> NDArray[Any]: ...
def scatter_grad(index: ArrayLike, grad: ArrayLike) -> tuple[NDArray[Any], NDArray[Any]]: ...
def scatter_nd_add(
    x: ArrayLike, index: ArrayLike, updates: ArrayLike, out: NDArray[Any] | None = None
) -> NDArray[Any]: ...
def scatter_nd_add_grad(index: ArrayLike, grad: ArrayLike) -> tuple[NDArray[Any], NDArray[Any]]: ...

@final
class Model:
    @property
    def inputs(self) -> list[Port]: ...
    @property
    def optional_inputs(self) -> list[Port]: ...
    @property
    def outputs(self) -> list[Port]: ...
    def run(
        self, inputs: Mapping[str, ArrayLike], fetch: str | Iterable[str] | None = None
    ) -> dict[str, NDArray[Any]]: ...

@final
class Blobs:
    def __new__(cls) -> Blobs: ...
    def get(self, key: str) -> NDArray[Any]: ...
    def remove(self, key: str) -> None: ...
    def insert(self, key: str, array: ArrayLike) -> None: ...
    def names(self) -> list[str]: ...
    def run(self, model: Model) -> None: ...

@final
class Port:
    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> np.dtype[Any] | None: ...
    @property
    def shape(self) -> tuple[int | None, ...] | None: ...

@final
class QConv:
    def __new__(
        cls,
        weights: ArrayLike,
        bias: ArrayLike | None = None,
        stride: _Sizes = 1,
        padding: _Sizes = 0,
        *,
        dilation: _Sizes = 1,
        groups: int = 1,
        offset: float = 0.5,
        step: float = 1.0,
        l1_scale: bool = False,
    ) -> QConv: ...
    def __call__(self, x: ArrayLike) -> NDArray[np.float32]: ...

_Steps = tuple[_Sizes, _Sizes, _Sizes]

def bits_quantize_uniform(
    x: ArrayLike, offset: float, step: float
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]: ...
def bits_quantize_sign(weights: ArrayLike) -> NDArray[np.uint8]: ...
def bits_sign_sums(filters: ArrayLike) -> NDArray[np.float32]: ...
def bits_mean_magnitudes(weights: ArrayLike) -> NDArray[np.float32]: ...
def bits_pad(x: ArrayLike, padding: _Sizes) -> NDArray[np.uint8]: ...
def bits_im2col(x: ArrayLike, kernel: _Sizes, steps: _Steps) -> NDArray[np.uint8]: ...
def bits_binary_conv(
    x: ArrayLike, filters: ArrayLike, bias: ArrayLike | None, steps: _Steps
) -> NDArray[np.float32]: ...
def bits_unify(
    low: ArrayLike, high: ArrayLike, sign_sums: ArrayLike, bias: ArrayLike | None
) -> NDArray[np.float32]: ...
def bits_conv(
    x: ArrayLike, weights: ArrayLike, bias: ArrayLike | None, steps: _Steps, groups: int
) -> NDArray[np.float32]: ...
def decode(
    codebook: ArrayLike, codes: ArrayLike, out: NDArray[np.float32] | None = None
) -> NDArray[np.float32]: ...
def decode_grad(codebook: ArrayLike, codes: ArrayLike, grad: ArrayLike) -> NDArray[np.float32]: ...
def partition(
    keys: ArrayLike, *extras: ArrayLike, shards: int, pack: bool = False
) -> list[tuple[NDArray[Any], ...]]: ...
def lengths_partition(
    lengths: ArrayLike, keys: ArrayLike, *extras: ArrayLike, shards: int, pack: bool = False
) -> list[tuple[NDArray[Any], ...]]: ...
def gather_by_key(keys: ArrayLike, parts: Iterable[ArrayLike]) -> NDArray[Any]: ...
def gather_by_key_grad(keys: ArrayLike, grad: ArrayLike, *, shards: int) -> list[NDArray[Any]]: ...
def embedding_bag(
    table: ArrayLike,
    keys: ArrayLike,
    lengths: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    mode: Literal["sum", "mean"] = "sum",
) -> NDArray[Any]: ...
def embedding_bag_grad(
    table: ArrayLike,
    keys: ArrayLike,
    lengths: ArrayLike,
    grad: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    mode: Literal["sum", "mean"] = "sum",
    sparse: bool = False,
) -> tuple[NDArray[Any], NDArray[Any] | None]: ...
