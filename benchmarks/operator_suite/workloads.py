"""How to build each workload."""

from collections.abc import Callable
from functools import partial

from .case import Case
from .codebook import decode, decode_grad
from .elementwise import chain, gradient, single
from .scatter import scatter
from .sharding import embedding_bag, gather_by_key, partition

NCHW, NHWC = ((32, 64, 56, 56), (1, 64, 1, 1)), ((32, 56, 56, 64), (1, 1, 1, 64))

WORKLOADS: dict[str, Callable[[], Case]] = {
    "decode 11M, 16 entries": partial(decode, 16),
    "decode 11M, 256 entries": partial(decode, 256),
    "decode_grad 11M, 16 entries": partial(decode_grad, 16),
    "decode_grad 11M, 256 entries": partial(decode_grad, 256),
    "partition 1M, 8 shards": partial(partition, 8, pack=False),
    "lengths_partition 16k, 13 shards": partial(partition, 13, True, bags=16384),
    "gather_by_key 200k x 16": partial(gather_by_key, 200_000, 16, shards=13),
    "embedding_bag 16k x 64": partial(embedding_bag, 500_000, 64, bags=16384),
    "scatter_nd_add 2000k x 1": partial(scatter, 2_000_000, 1),
    "scatter_nd_add 1000k x 16": partial(scatter, 1_000_000, 16),
    "scatter_nd_add 300k x 64": partial(scatter, 300_000, 64),
    "scatter_nd_add 150k x 128": partial(scatter, 150_000, 128),
    "scatter assign 200k x 64": partial(scatter, 200_000, 64, add=False),
    "scatter zero+add 200k x 64": partial(scatter, 200_000, 64, zero=True),
    "add bias NCHW": partial(single, "add", *NCHW),
    "multiply scale NHWC": partial(single, "multiply", *NHWC),
    "subtract RGB mean NHWC": partial(single, "subtract", (8, 224, 224, 3), (3,)),
    "add 16 values": partial(single, "add", (16,), (16,)),
    "sigmoid 1M": partial(single, "sigmoid", (1 << 20,)),
    "tanh 1M": partial(single, "tanh", (1 << 20,)),
    "exp 1M": partial(single, "exp", (1 << 20,)),
    "fused gate 4096 x 1024": partial(chain, (4096, 1024)),
    "add_grad NHWC": partial(gradient, "add", *NHWC),
    "multiply_grad NCHW": partial(gradient, "multiply", *NCHW),
    "divide_grad by row": partial(gradient, "divide", (8192, 512), (8192, 1)),
}
