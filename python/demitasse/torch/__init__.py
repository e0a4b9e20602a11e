"""demitasse's operators on PyTorch's CPU tensors, with gradients.

Each is a `torch.library` operator, as is its backward pass, so `torch.compile` keeps it in the
graph. The partitions, whose sizes depend on values, break it unless the compiler captures scalar
outputs. Tensors may have any strides. Errors are those of the functions on NumPy arrays.

`add_codebooks` makes a module's weights trainable codebooks. `ShardedEmbeddingBag` and
`ShardedEmbedding` split a table over processes, and `save_checkpoint` saves it.
`quantize_rows`, `embedding_bags` and `FrozenShardedEmbeddingBag` serve tables of packed rows, and
have no gradients.
"""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "demitasse.torch needs PyTorch, which the package's extra `torch` installs", name="torch"
    )

from demitasse.torch._arithmetic import add, divide, multiply, subtract
from demitasse.torch._codebooks import add_codebooks, load_codebooks
from demitasse.torch._decode import decode
from demitasse.torch._embedding_bag import embedding_bag
from demitasse.torch._export import export_onnx
from demitasse.torch._partition import gather_by_key, lengths_partition, partition
from demitasse.torch._scatter import scatter, scatter_nd_add
from demitasse.torch._serving import dequantize_rows, embedding_bags, quantize_rows
from demitasse.torch._sharded._checkpoint import load_checkpoint, save_checkpoint
from demitasse.torch._sharded._frozen import FrozenShardedEmbeddingBag
from demitasse.torch._sharded._modules import ShardedEmbedding, ShardedEmbeddingBag

__all__ = [
    "FrozenShardedEmbeddingBag",
    "ShardedEmbedding",
    "ShardedEmbeddingBag",
    "add",
    "add_codebooks",
    "decode",
    "dequantize_rows",
    "divide",
    "embedding_bag",
    "embedding_bags",
    "export_onnx",
    "gather_by_key",
    "lengths_partition",
    "load_checkpoint",
    "load_codebooks",
    "multiply",
    "partition",
    "quantize_rows",
    "save_checkpoint",
    "scatter",
    "scatter_nd_add",
    "subtract",
]
