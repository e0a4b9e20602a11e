"""Ways to hold the same values in memory, none of which may change a result."""

import numpy as np


def strided(array):
    return np.stack([array, np.zeros_like(array)], axis=-1)[..., 0]


def backwards(array):
    return np.flip(np.flip(array).copy())


def swapped(array):
    return array.astype(array.dtype.newbyteorder())


def misaligned(array):
    memory = bytearray(1) + array.tobytes()
    return np.frombuffer(memory, array.dtype, offset=1).reshape(array.shape)


def record_field(array):
    records = np.zeros(array.shape, [("tag", np.uint8), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


LAYOUTS = [np.asfortranarray, strided, backwards, swapped, misaligned, record_field, read_only]
