"""The contenders' libraries. One that does not load is None, and is skipped with a note."""

import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

from peers import optional

Function = TypeVar("Function", bound=Callable[..., Any])

# OpenMP stays awake between calls, but not between turns. It reads this as it loads.
os.environ.setdefault("GOMP_SPINCOUNT", "20000")

threads = 1  # of the turn in progress

# The first word of a contender's name says which of these it needs.
loaded = {
    "demitasse": (dt := optional("demitasse")),
    "numpy": optional("numpy"),
    "torch": (torch := optional("torch")),
    "fbgemm": optional("fbgemm_gpu"),
    "ort": optional("onnxruntime"),
    "numexpr": (numexpr := optional("numexpr")),
    "loop": (numba := optional("numba")),
}
prange = numba.prange if numba else range


def jit(*, parallel: bool = False) -> Callable[[Function], Function]:
    def compiled(function: Function) -> Function:
        return cast(Function, numba.njit(parallel=parallel)(function)) if numba else function

    return compiled


def use_threads(library: str, count: int) -> None:
    global threads
    threads = count
    module = torch if library == "fbgemm" else loaded[library]
    if setter := getattr(module, "set_num_threads", None):
        setter(count)
