"""Checking that the ranks agree on what a checkpoint stores only once."""

import hashlib
import pickle
from collections.abc import Mapping, Set

import torch
import torch.distributed as dist

from demitasse.torch._sharded._group import Group


def require_agreement(group: Group, values: Mapping[str, object]) -> None:
    """Raises on every rank if two of them have different values under one name."""
    if group.size == 1:
        return
    own = {name: _digest(value) for name, value in values.items()}
    digests = [own] * group.size
    dist.all_gather_object(digests, own, group.handle)
    first: dict[str, tuple[int, bytes]] = {}
    for rank, of_rank in enumerate(digests):
        for name, digest in of_rank.items():
            other, expected = first.setdefault(name, (rank, digest))
            if digest != expected:
                raise ValueError(
                    f"{name} differs between rank {other} and rank {rank}, but is stored once; "
                    "keep layers alike with DistributedDataParallel, and collect other values "
                    "with all_gather_object"
                )


def _digest(value: object) -> bytes:
    """Containers are taken apart, since equal ones can have different pickles."""
    if isinstance(value, torch.Tensor):
        flat = value.detach().cpu().to_dense().resolve_conj().resolve_neg().reshape(-1)
        flat = flat.dequantize() if flat.is_quantized else flat.contiguous()
        return hashlib.sha256(flat.view(torch.uint8).numpy().data).digest()
    if isinstance(value, Mapping):
        parts = sorted(map(_digest, value.items()))
    elif isinstance(value, Set):
        parts = sorted(map(_digest, value))
    elif isinstance(value, list | tuple):
        parts = list(map(_digest, value))
    elif hasattr(value, "__dict__") and not callable(value) and vars(value):
        parts = [_digest(vars(value))]
    else:
        parts = [pickle.dumps(value)]
    return hashlib.sha256(b"".join(parts)).digest()
