"""Every workload: its family, its name, and how to build it."""

from collections.abc import Callable
from functools import partial

from .case import Case
from .codebook import decode, decode_grad
from .elementwise import chain, gradient, single
from .scatter import scatter
from .sharding import embedding_bag, gather_by_key, partition

NCHW, NHWC = ((32, 64, 56, 56), (1, 64, 1, 1)), ((32, 56, 56, 64), (1, 1, 1, 64))

WORKLOADS: list[tuple[str, str, Callable[[], Case]]] = [
    ("codebook", "decode 11M, 16 entries", partial(decode, 16)),
    ("codebook", "decode 11M, 256 entries", partial(decode, 256)),
    ("codebook", "decode_grad 11M, 16 entries", partial(decode_grad, 16)),
    ("codebook", "decode_grad 11M, 256 entries", partial(decode_grad, 256)),
    ("partition", "partition 1M, 8 shards", partial(partition, 8, pack=False)),
    ("partition", "lengths_partition 16k, 13 shards", partial(partition, 13, True, bags=16384)),
    ("partition", "gather_by_key 200k x 16", partial(gather_by_key, 200_000, 16, shards=13)),
    ("partition", "embedding_bag 16k x 64", partial(embedding_bag, 500_000, 64, bags=16384)),
    ("scatter", "scatter_nd_add 2000k x 1", partial(scatter, 2_000_000, 1)),
    ("scatter", "scatter_nd_add 1000k x 16", partial(scatter, 1_000_000, 16)),
    ("scatter", "scatter_nd_add 300k x 64", partial(scatter, 300_000, 64)),
    ("scatter", "scatter_nd_add 150k x 128", partial(scatter, 150_000, 128)),
    ("scatter", "scatter assign 200k x 64", partial(scatter, 200_000, 64, add=False)),
    ("scatter", "scatter zero+add 200k x 64", partial(scatter, 200_000, 64, zero=True)),
    ("elementwise", "add bias NCHW", partial(single, "add", *NCHW)),
    ("elementwise", "multiply scale NHWC", partial(single, "multiply", *NHWC)),
    ("elementwise", "subtract RGB mean NHWC", partial(single, "subtract", (8, 224, 224, 3), (3,))),
    ("elementwise", "add 16 values", partial(single, "add", (16,), (16,))),
    ("elementwise", "sigmoid 1M", partial(single, "sigmoid", (1 << 20,))),
    ("elementwise", "tanh 1M", partial(single, "tanh", (1 << 20,))),
    ("elementwise", "exp 1M", partial(single, "exp", (1 << 20,))),
    ("elementwise", "fused gate 4096 x 1024", partial(chain, (4096, 1024))),
    ("gradient", "add_grad NHWC", partial(gradient, "add", *NHWC)),
    ("gradient", "multiply_grad NCHW", partial(gradient, "multiply", *NCHW)),
    ("gradient", "divide_grad by row", partial(gradient, "divide", (8192, 512), (8192, 1))),
]
