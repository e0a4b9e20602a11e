"""The files behind samples, which `compress` must not write over."""

import os
from collections.abc import Mapping

import numpy as np


def files_of(samples: object) -> list[str]:
    """The files that `samples` are still read from: an open .npz, or those of mapped arrays."""
    if isinstance(samples, np.lib.npyio.NpzFile):
        name = None if samples.zip is None else samples.zip.filename
        return [name] if isinstance(name, str) else []
    if isinstance(samples, Mapping):
        return [file for array in samples.values() for file in files_of(array)]
    if isinstance(samples, np.memmap) and samples.filename is not None:
        return [os.fspath(samples.filename)]
    return files_of(samples.base) if isinstance(samples, np.ndarray) else []
