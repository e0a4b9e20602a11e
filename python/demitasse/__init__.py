"""A CPU engine for compressed and sparse neural networks.

`load` reads an ONNX, QONNX or Caffe2 file, and `Model.run` runs it on NumPy arrays. A `Workspace`
keeps arrays from one run to the next. `QConv` is a single low-bit convolution.

Arrays may have any layout. Those that are C-contiguous, aligned and in the machine's byte order are
read in place; others are copied first. Long calls release the GIL.

A bad index raises IndexError, a bad type TypeError, a bad shape or model ValueError, and a file
that cannot be read OSError.
"""

from demitasse import bits
from demitasse._native import (
    Model,
    Port,
    QConv,
    __version__,
    decode,
    decode_grad,
    embedding_bag,
    embedding_bag_grad,
    gather_by_key,
    gather_by_key_grad,
    get_num_threads,
    lengths_partition,
    load,
    partition,
    scatter,
    scatter_grad,
    scatter_nd_add,
    scatter_nd_add_grad,
    set_num_threads,
)
from demitasse._workspace import Workspace

__all__ = [
    "Model",
    "Port",
    "QConv",
    "Workspace",
    "__version__",
    "bits",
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
