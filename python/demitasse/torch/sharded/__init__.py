"""Embedding tables whose rows are split over the ranks of a `torch.distributed` group."""

from demitasse.torch.sharded._checkpoint import load_checkpoint, save_checkpoint
from demitasse.torch.sharded._modules import ShardedEmbedding, ShardedEmbeddingBag

__all__ = ["ShardedEmbedding", "ShardedEmbeddingBag", "load_checkpoint", "save_checkpoint"]
