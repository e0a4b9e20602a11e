"""Putting weights in blocks into an ONNX model, in the layout that `demitasse.compress` writes."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper, numpy_helper

# The codebook, the codes and the scales.
Blocks = tuple[NDArray[np.float32], NDArray[np.uint8], NDArray[np.float32]]


def store_blocks(model: ModelProto, matrices: Iterable[Blocks]) -> None:
    """Replace each initializer that has the values of one of the `matrices`."""
    graph = model.graph
    for codebook, codes, scales in matrices:
        values = (codebook[codes].reshape(*scales.shape, -1) * scales[..., None]).tobytes()
        for tensor in list(graph.initializer):
            if tuple(tensor.dims) == codes.shape and tensor.raw_data == values:
                graph.initializer.remove(tensor)
                _add_decoder(model, tensor.name, (codebook, codes, scales))


def _add_decoder(model: ModelProto, name: str, matrix: Blocks) -> None:
    codebook, codes, scales = matrix
    bits = next(bits for bits in (1, 2, 4, 8) if len(codebook) <= 2**bits)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    # A power of two moves from the scales to the codebook, which brings them into float16's range.
    unit = np.float32(2.0 ** (int(np.frexp(np.abs(scales).max())[1]) - 15))
    halves = (scales / unit).astype(np.float16)
    are_halves = np.array_equal(halves * unit, scales)
    entries = np.pad(codebook * unit if are_halves else codebook, (0, 2**bits - len(codebook)))
    constants = {
        "codebook": entries if bits < 8 else entries[: len(codebook)],
        "codes": (codes.reshape(-1, 8 // bits) << shifts).sum(1, dtype=np.uint8),
        "scales": (halves if are_halves else scales)[..., None],
        "blocks": np.array([*scales.shape, codes.size // scales.size], np.int64),
        "shape": np.array(codes.shape, np.int64),
    }
    steps: list[tuple[str, list[str], str, int | None]] = [
        ("Cast", ["codes"], "indices", TensorProto.INT32),
        ("Gather", ["table" if bits < 8 else "codebook", "indices"], "entries", None),
        ("Reshape", ["entries", "blocks"], "shaped", None),
        ("Cast", ["scales"], "factors", TensorProto.FLOAT),
        ("Mul", ["shaped", "factors"], "scaled", None),
        ("Reshape", ["scaled", "shape"], "", None),
    ]
    if bits < 8:
        constants["unpack"] = np.arange(256, dtype=np.int32)[:, None] >> shifts & 2**bits - 1
        steps.insert(0, ("Gather", ["codebook", "unpack"], "table", None))
    for part, array in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(array, f"{name}.{part}"))
    for place, (operator, inputs, output, to) in enumerate(steps):
        inputs, outputs = (
            [f"{name}.{part}" for part in inputs],
            [f"{name}.{output}" if output else name],
        )
        model.graph.node.insert(place, helper.make_node(operator, inputs, outputs, to=to))
