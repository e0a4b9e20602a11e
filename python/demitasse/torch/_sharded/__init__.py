"""Embedding tables whose rows are split over the ranks of a `torch.distributed` group."""
