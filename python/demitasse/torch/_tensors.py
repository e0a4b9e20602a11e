"""Between PyTorch's tensors and the arrays that the engine takes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

_DTYPES = (
    *(torch.float32, torch.float64, torch.float16),
    *(torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint64, torch.uint32, torch.uint16, torch.uint8),
    torch.bool,
)


def check_tensor(name: str, value: object) -> None:
    """Refuse what NumPy cannot view, while the argument's name is still known."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is of type {type(value).__name__}, but must be a tensor")
    if value.device.type != "cpu":
        raise TypeError(f"{name} is on device {value.device}, but must be on the CPU")
    if value.layout != torch.strided:
        raise TypeError(f"{name} has layout {value.layout}, but must be dense")
    if value.dtype not in _DTYPES:
        raise TypeError(f"{name} is {value.dtype}, but must be of a real type that NumPy has")


def check_tensors(**values: object) -> None:
    for name, value in values.items():
        check_tensor(name, value)


def array(tensor: Tensor) -> NDArray[Any]:
    """The same memory, with the same strides, unless PyTorch has yet to negate it."""
    return tensor.numpy(force=True)
