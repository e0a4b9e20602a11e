"""Saving and loading a model with sharded tables, and its optimizers.

An optimizer's state for a table differs from rank to rank under one name, of which
`torch.distributed.checkpoint` would keep a single copy. Here it is cut into shards as the table is.
docs/sharding.md describes the stored names.
"""

import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from demitasse.torch._sharded._group import is_distributed
from demitasse.torch._sharded._layout import Layout
from demitasse.torch._sharded._trainable import TrainableTable

# `torch.distributed.checkpoint` is slow to import, so the functions import it when first called.


def save_checkpoint(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizers: Sequence[Optimizer] = (),
    *,
    extra: Any = None,
    process_group: "dist.ProcessGroup | None" = None,
) -> None:
    """Writes a checkpoint that loads on any number of ranks. Every rank calls it.

    Args:
        path: a folder that all ranks share. It must not hold a checkpoint already, so that a
            failure cannot damage one. The checkpoint is complete once it has a `.metadata` file.
        model: any module. All but its sharded tables must be the same on every rank.
        optimizers: optimizers of the model's parameters.
        extra: a value to pickle, the same on every rank, such as the number of the step.
        process_group: the group of the model's tables.

    Raises:
        OSError: on every rank, if any of them cannot write its part.
        ValueError: if something cannot be pickled.
    """
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.filesystem import FileSystemWriter
    from torch.distributed.checkpoint.state_dict_saver import save

    from demitasse.torch._sharded._storage import SavePlanner

    if Path(path, ".metadata").exists():
        raise FileExistsError(f"{os.fspath(path)!r} already holds a checkpoint")
    names = _Names(model)
    state = {
        "model": {names.stored(key): value for key, value in model.state_dict().items()},
        "optimizers": {str(at): _stored(each, names) for at, each in enumerate(optimizers)},
        # A tuple is stored whole, where a list or a dict would be taken apart.
        "extra": (extra,),
    }
    # The writer copies each shard, and keeps the copies until it closes their file.
    writer = FileSystemWriter(path, single_file_per_rank=False, overwrite=False)
    try:
        save(
            state,
            storage_writer=writer,
            planner=SavePlanner(),
            process_group=process_group,
            no_dist=not is_distributed(),
        )
    except CheckpointException as failure:
        rank, error = _first_failure(failure)
        message = f"rank {rank} cannot save {os.fspath(path)!r}: {error}"
        if isinstance(error, pickle.PicklingError | AttributeError | TypeError):
            raise ValueError(message) from error
        # PyTorch's writer reports a full disk as a RuntimeError, raised while it cleans up.
        cause = error if isinstance(error, OSError) else error.__context__
        errno = cause.errno if isinstance(cause, OSError) else None
        raise (OSError(errno, message) if errno else OSError(message)) from error


def load_checkpoint(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizers: Sequence[Optimizer] = (),
    *,
    process_group: "dist.ProcessGroup | None" = None,
) -> Any:
    """Loads what `save_checkpoint` wrote, in place, and gives its `extra`. Every rank calls it.

    `optimizers` are in the order they were saved in, and may be left out. A checkpoint holds
    pickles, which can run code, so load only one that you trust.
    """
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.state_dict_loader import load

    from demitasse.torch._sharded._storage import Reader

    reader = Reader(path)
    metadata = reader.read_metadata()
    names = _Names(model, (at[1] for at in metadata.planner_data.values() if at[0] == "model"))
    model_state = model.state_dict()
    rooms = [_Room(each, str(at), names, metadata) for at, each in enumerate(optimizers)]
    state: dict[str, Any] = {
        "model": {names.stored(key): value for key, value in model_state.items()},
        "optimizers": {str(at): room.stored for at, room in enumerate(rooms)},
        "extra": None,
    }
    try:
        load(
            state, storage_reader=reader, process_group=process_group, no_dist=not is_distributed()
        )
    except CheckpointException as failure:
        rank, error = _first_failure(failure)
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"rank {rank} cannot load {os.fspath(path)!r}: {error}") from error
    model_state.update({key: state["model"][names.stored(key)] for key in model_state})
    model.load_state_dict(model_state)
    for room in rooms:
        room.install()
    return state["extra"][0]


def _first_failure(failure: Any) -> tuple[int, Exception]:
    """Unwraps a `CheckpointException`, which is no `Exception` and prints every traceback."""
    rank, (error, _) = min(failure.failures.items())
    if not isinstance(error, Exception):
        raise error
    return rank, error


def _uncompiled(name: str) -> str:
    """Drops the level that `torch.compile` adds to the names in a state dict."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


class _Names:
    """The names that a model's tensors are stored under, and the layouts of its tables.

    `saved` are the names in a checkpoint. Version 0.1.0 left a compiled model's level in them.
    """

    def __init__(self, model: torch.nn.Module, saved: Iterable[str] = ()) -> None:
        self._saved = {_uncompiled(name): name for name in saved}
        modules = list(model.named_modules(remove_duplicate=False))
        self._wrappers = [
            _uncompiled(f"{name}.") if name else ""
            for name, module in modules
            if isinstance(module, DistributedDataParallel)
        ]
        self._parameters = {value: self.stored(name) for name, value in model.named_parameters()}
        self.layouts: dict[torch.Tensor, Layout] = {
            module.weight: module._layout
            for _, module in modules
            if isinstance(module, TrainableTable)
        }

    def stored(self, key: str) -> str:
        """Drops the levels that wrappers add, so that a plain model can load it."""
        key = _uncompiled(key)
        for prefix in reversed(self._wrappers):
            if key.startswith(f"{prefix}module."):
                key = prefix + key.removeprefix(f"{prefix}module.")
        return self._saved.get(key, key)

    def of_group(self, group: dict[str, Any]) -> list[str]:
        if any(parameter not in self._parameters for parameter in group["params"]):
            raise ValueError("an optimizer has a parameter that is not in the model")
        return [self._parameters[parameter] for parameter in group["params"]]

    def parameters(self, optimizer: Optimizer) -> Iterator[tuple[str, torch.Tensor]]:
        for group in optimizer.param_groups:
            yield from zip(self.of_group(group), group["params"], strict=True)


def _stored(optimizer: Optimizer, names: _Names) -> dict[str, Any]:
    state: dict[str, dict[str, Any]] = {}
    for name, parameter in names.parameters(optimizer):
        layout = names.layouts.get(parameter)
        for field, value in optimizer.state.get(parameter, {}).items():
            if not isinstance(value, torch.Tensor):
                value = (value,)
            elif layout is None or value.dim() == 0:
                value = value.to_dense()
            elif value.shape == parameter.shape:
                # SGD's momentum is sparse if the gradients are.
                value = layout.stored(value.to_dense())
            else:
                raise ValueError(
                    f"the optimizer's {field!r} for {name!r} has shape {list(value.shape)}, but "
                    "must be a scalar or have a value for each element of the table"
                )
            state.setdefault(name, {})[field] = value
    settings = tuple(
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in optimizer.param_groups
    )
    return {"state": state, "groups": {str(at): (each,) for at, each in enumerate(settings)}}


class _Room:
    """Somewhere to load an optimizer's state.

    Most optimizers have none before their first step, so the checkpoint says what to make.
    """

    def __init__(self, optimizer: Optimizer, number: str, names: _Names, metadata: Any) -> None:
        self._optimizer = optimizer
        self._parameters = dict(names.parameters(optimizer))
        self._tensors: dict[tuple[str, str], torch.Tensor] = {}
        self.stored: dict[str, Any] = {"state": {}, "groups": {}}
        for key, path in metadata.planner_data.items():
            match path:
                case ("optimizers", at, "groups", group) if at == number:
                    self.stored["groups"][group] = None
                case ("optimizers", at, "state", name, field, *shard) if at == number:
                    if name not in self._parameters:
                        raise ValueError(f"optimizer {at} lacks {name!r}, which was saved with it")
                    fields = self.stored["state"].setdefault(name, {})
                    if field not in fields:
                        layout = names.layouts.get(self._parameters[name]) if shard else None
                        entry = metadata.state_dict_metadata[key]
                        fields[field] = self._make(name, field, entry, layout)
        saved, groups = len(self.stored["groups"]), len(optimizer.param_groups)
        if saved != groups:
            raise ValueError(
                f"optimizer {number} has {groups} parameter groups, but {saved} were saved"
            )

    def _make(self, name: str, field: str, entry: Any, layout: Layout | None) -> Any:
        if not hasattr(entry, "size"):
            return None
        parameter, dtype = self._parameters[name], entry.properties.dtype
        shape = entry.size if layout is None else parameter.shape
        tensor = self._optimizer.state.get(parameter, {}).get(field)
        # Loading over the present state spares the memory for a second copy.
        if not isinstance(tensor, torch.Tensor) or tensor.is_sparse or tensor.shape != shape:
            tensor = torch.empty(shape, dtype=dtype)
        self._tensors[name, field] = tensor
        return tensor if layout is None else layout.stored(tensor)

    def install(self) -> None:
        """Hands what was loaded to the optimizer."""
        self._optimizer.state.clear()
        for name, fields in self.stored["state"].items():
            self._optimizer.state[self._parameters[name]] = {
                field: self._tensors[name, field] if (name, field) in self._tensors else value[0]
                for field, value in fields.items()
            }
        for at, group in enumerate(self._optimizer.param_groups):
            group.update(self.stored["groups"][str(at)][0])
