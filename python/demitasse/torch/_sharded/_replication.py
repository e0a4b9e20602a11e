"""Keeping sharded tables out of DistributedDataParallel."""

from collections.abc import Callable, Iterable
from itertools import chain

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel


def forbid_replication(own_tensors: Callable[[], Iterable[torch.Tensor]]) -> None:
    """Has every DistributedDataParallel refuse `own_tensors`, whichever module holds them.

    The wrapper copies rank 0's tensors over the others' while it is built, so a check in `forward`
    would come too late. Before that, it registers the model as its child, which calls this hook.
    """

    def check(parent: torch.nn.Module, _name: str, child: torch.nn.Module | None) -> None:
        if not isinstance(parent, DistributedDataParallel) or child is None:
            return
        forbidden = {id(tensor) for tensor in own_tensors()}
        ignored = getattr(parent, "parameters_to_ignore", ())
        for path, tensor in chain(child.named_parameters(), child.named_buffers()):
            if id(tensor) in forbidden and path not in ignored:
                raise RuntimeError(
                    f"{path!r} belongs to a sharded table, but is inside "
                    "DistributedDataParallel, which would overwrite each rank's rows with "
                    "rank 0's; wrap only the model's other layers"
                )

    register_module_module_registration_hook(check)
