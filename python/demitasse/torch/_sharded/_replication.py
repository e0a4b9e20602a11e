"""Keeping sharded tables out of DistributedDataParallel."""

from collections.abc import Callable, Iterable

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel


def forbid_replication(own_tensors: Callable[[torch.nn.Module], Iterable[str]]) -> None:
    """Has every DistributedDataParallel refuse the tensors that `own_tensors` names in a module.

    The wrapper copies rank 0's tensors over the others' while it is built, so a check in `forward`
    would come too late. Before that, it registers the model as its child, which calls this hook.
    """

    def check(parent: torch.nn.Module, _name: str, child: torch.nn.Module | None) -> None:
        if not isinstance(parent, DistributedDataParallel) or child is None:
            return
        for prefix, module in child.named_modules():
            for name in own_tensors(module):
                path = f"{prefix}.{name}" if prefix else name
                if path not in getattr(parent, "parameters_to_ignore", ()):
                    raise RuntimeError(
                        f"{path!r} belongs to a sharded table, but is inside "
                        "DistributedDataParallel, which would overwrite each rank's rows with "
                        "rank 0's; wrap only the model's other layers"
                    )

    register_module_module_registration_hook(check)
