from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, final

import numpy as np
from numpy.typing import ArrayLike, NDArray

__version__: str

def load(
    path_or_bytes: str | PathLike[str] | PathLike[bytes] | bytes | bytearray | memoryview,
) -> Model: ...
def set_num_threads(threads: int, /) -> None: ...
def get_num_threads() -> int: ...

@final
class Model:
    @property
    def inputs(self) -> list[Port]: ...
    @property
    def outputs(self) -> list[Port]: ...
    def run(
        self, inputs: Mapping[str, ArrayLike], fetch: str | Iterable[str] | None = None
    ) -> dict[str, NDArray[Any]]: ...

@final
class Port:
    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> np.dtype[Any] | None: ...
    @property
    def shape(self) -> tuple[int | None, ...] | None: ...
