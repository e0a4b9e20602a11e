"""The samples that `compress` calibrates on, and the files behind them."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

# What holding one run takes beside its values, so that an endless iterable of small ones ends too.
_RUN_BYTES = 4096

_Inputs = Sequence[tuple[str, int | None]]


def runs_of(samples: Any, inputs: _Inputs, max_memory: int) -> Iterator[tuple[str, Any, list[str]]]:
    """For each run, its name in errors, its inputs by name, and the files that it is read from.

    `inputs` has the name and the rank of each of the model's.
    """
    if isinstance(samples, str | bytes | os.PathLike):
        raise TypeError(
            f"calibrate is of type {type(samples).__name__}, but must be an array, a dict of "
            "arrays, or an iterable of either"
        )
    if _is_one_run(samples, inputs):
        is_bare = len(inputs) == 1 and not isinstance(samples, Mapping)
        yield "", {inputs[0][0]: samples} if is_bare else samples, files_of(samples)
        return
    total = 0
    for index, run in enumerate(samples):
        name = f"sample {index}"
        # A generator may fill the same array again.
        arrays = {key: _copy(value) for key, value in _by_name(name, run, inputs).items()}
        total += _RUN_BYTES + sum(getattr(array, "nbytes", 0) for array in arrays.values())
        if total > max_memory:
            raise MemoryError(f"the samples up to {name} take more than {max_memory} bytes")
        yield name, arrays, files_of(run)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__")


def _holds_arrays(value: object) -> bool:
    return isinstance(value, list | tuple) and any(getattr(item, "ndim", 0) for item in value)


def _is_one_run(samples: object, inputs: _Inputs) -> bool:
    if isinstance(samples, Mapping) or _is_array(samples) or not isinstance(samples, Iterable):
        return True
    if not isinstance(samples, list | tuple) or len(inputs) != 1:
        return False
    if any(isinstance(item, Mapping) or _holds_arrays(item) for item in samples):
        return False
    # Rows of one shape are an array, written as a list.
    shapes = {tuple(np.shape(item)) for item in samples}
    return len(shapes) == 1 and inputs[0][1] in (None, len(shapes.pop()) + 1)


def _by_name(name: str, run: Any, inputs: _Inputs) -> Mapping[str, Any]:
    if isinstance(run, Mapping):
        return run
    names = [name for name, _ in inputs]
    is_arrays = _holds_arrays(run)
    if is_arrays and len(run) == len(names):
        return dict(zip(names, run, strict=True))
    if is_arrays or len(inputs) != 1:
        raise TypeError(
            f"{name} of calibrate is of type {type(run).__name__}, but must be a dict with the "
            f"keys {names}, or have one array for each"
        )
    if np.ndim(run) + 1 == inputs[0][1]:
        run = run[None] if _is_array(run) else [run]
    return {names[0]: run}


def _copy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return np.array(value)
    return value.clone() if hasattr(value, "clone") else value


def files_of(samples: object) -> list[str]:
    """The files that `samples` are still read from: an open .npz, or those of mapped arrays."""
    if isinstance(samples, np.lib.npyio.NpzFile):
        name = None if samples.zip is None else samples.zip.filename
        return [name] if isinstance(name, str) else []
    if isinstance(samples, Mapping):
        return [file for array in samples.values() for file in files_of(array)]
    if isinstance(samples, list | tuple) and _holds_arrays(samples):
        return [file for array in samples for file in files_of(array)]
    if isinstance(samples, np.memmap) and samples.filename is not None:
        return [os.fspath(samples.filename)]
    return files_of(samples.base) if isinstance(samples, np.ndarray) else []
