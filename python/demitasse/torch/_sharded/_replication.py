"""Guards against the parts of PyTorch that take a tensor to be the same on every rank."""

from collections.abc import Iterable
from functools import cache
from itertools import chain
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook


class _Table(Protocol):
    def _row_tensors(self) -> dict[str, torch.Tensor]: ...


_SPLIT_TABLES: "WeakSet[_Table]" = WeakSet()
_GUARDED_OPTIMIZERS: "WeakSet[Optimizer]" = WeakSet()


def guard_table(table: _Table) -> None:
    """Guards the rows of a table that is split over several ranks, whichever module holds them."""
    _SPLIT_TABLES.add(table)
    _add_global_hooks()


def guard_optimizer(optimizer: Optimizer) -> None:
    """Has `optimizer.state_dict()` raise if it would hold state for one rank's rows."""
    if optimizer not in _GUARDED_OPTIMIZERS:
        _GUARDED_OPTIMIZERS.add(optimizer)
        optimizer.register_state_dict_pre_hook(_check_state)


@cache
def _add_global_hooks() -> None:
    register_module_module_registration_hook(_check_wrapper)
    # PyTorch has no hook for a new optimizer, but one has nothing to lose before its first step.
    register_optimizer_step_pre_hook(_check_step)


def _own_tensors() -> Iterable[torch.Tensor]:
    return (tensor for table in _SPLIT_TABLES for tensor in table._row_tensors().values())


def _check_wrapper(parent: torch.nn.Module, _name: str, child: torch.nn.Module | None) -> None:
    """Keeps rows out of DistributedDataParallel.

    The wrapper copies rank 0's tensors over the others' while it is built, so a check in `forward`
    would come too late. Before that, it registers the model as its child, which calls this hook.
    """
    if not isinstance(parent, DistributedDataParallel) or child is None:
        return
    named = dict(chain(child.named_parameters(), child.named_buffers()))
    ignored = getattr(parent, "parameters_to_ignore", ())
    copied = {id(tensor): repr(path) for path, tensor in named.items() if path not in ignored}
    # These are listed as ignored, but are copied all the same.
    for tensor in getattr(parent, "_delay_all_reduce_params", ()):
        copied[id(tensor)] = "a parameter in delay_all_reduce_named_params"
    for tensor in _own_tensors():
        if id(tensor) in copied:
            raise RuntimeError(
                f"{copied[id(tensor)]} belongs to a sharded table, but is inside "
                "DistributedDataParallel, which would overwrite each rank's rows with "
                "rank 0's; wrap only the model's other layers"
            )


def _check_step(optimizer: Optimizer, *_: Any) -> None:
    guard_optimizer(optimizer)
    # It is known by name, as its package is slow to import.
    if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
        parameters = {tensor for group in optimizer.param_groups for tensor in group["params"]}
        if not parameters.isdisjoint(_own_tensors()):
            raise RuntimeError(
                "ZeroRedundancyOptimizer would overwrite each rank's rows of a sharded table with "
                "one rank's; give the table an ordinary optimizer, whose state is sharded already"
            )


def _check_state(optimizer: Optimizer) -> None:
    if any(optimizer.state.get(tensor) for tensor in _own_tensors()):
        raise RuntimeError(
            "the optimizer has state for a sharded table, of which its state_dict would hold only "
            "this rank's part; save it with save_checkpoint(path, model, [optimizer])"
        )
