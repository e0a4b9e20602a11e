"""Saving and loading a model with sharded tables, and its optimizers.

An optimizer's state for a table differs from rank to rank under one name, of which
`torch.distributed.checkpoint` would keep a single copy. Here it is cut into shards as the table is.
docs/sharding.md describes the stored names.
"""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from demitasse.torch._sharded._agreement import require_agreement
from demitasse.torch._sharded._group import Group, is_distributed
from demitasse.torch._sharded._layout import VERSION, Layout
from demitasse.torch._sharded._replication import guard_optimizer
from demitasse.torch._sharded._table import SETTINGS, ShardedTable
from demitasse.torch._sharded._trainable import TrainableTable

# `torch.distributed.checkpoint` is slow to import, so the functions import it when first called.

_FORMAT = 2
# Ends the name of what a module's `get_extra_state` gives.
_EXTRA_STATE = "_extra_state"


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
        extra: tensors and plain Python values, the same on every rank, such as the step's number.
        process_group: the group of the model's tables.

    Raises:
        OSError: on every rank, if any of them cannot write its part.
        ValueError: on every rank, before anything is written, if `load_checkpoint` would refuse a
            value, or if the ranks differ in one that is stored once.
    """
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.state_dict_saver import save

    from demitasse.torch._sharded._storage import SavePlanner, Writer

    if Path(path, ".metadata").exists():
        raise FileExistsError(f"{os.fspath(path)!r} already holds a checkpoint")
    group, names, refusal = Group(process_group), _Names(model), None
    try:
        for name, table in names.tables.items():
            _check_group(name, table, group)
        # A tuple is stored whole, where a list or a dict would be taken apart.
        state = {
            "version": _FORMAT,
            "model": {
                names.stored(key): (value,) if key.endswith(_EXTRA_STATE) else value
                for key, value in model.state_dict().items()
            },
            "optimizers": {str(at): _stored(each, names) for at, each in enumerate(optimizers)},
            "extra": (extra,),
        }
        shared = _checked_shared_values(state, names)
    except ValueError as reason:
        refusal = ValueError(f"cannot save {os.fspath(path)!r}: {reason}")
    group.raise_any(refusal)
    require_agreement(group, shared)
    try:
        save(
            state,
            storage_writer=Writer(path, overwrite=False),
            planner=SavePlanner(),
            process_group=process_group,
            no_dist=not is_distributed(),
        )
    except CheckpointException as failure:
        rank, error = _first_failure(failure)
        message = f"rank {rank} cannot save {os.fspath(path)!r}: {error}"
        # PyTorch's writer reports a full disk as a RuntimeError, raised while it cleans up.
        cause = error if isinstance(error, OSError) else error.__context__
        errno = cause.errno if isinstance(cause, OSError) else None
        raise (OSError(errno, message) if errno else OSError(message)) from error


def _check_group(name: str, table: ShardedTable, group: Group) -> None:
    table._check_placement()
    if absent := sorted(table._group.members() - group.members()):
        raise ValueError(f"{name} has rows on ranks {absent}, but process_group leaves them out")


def _checked_shared_values(state: dict[str, Any], names: "_Names") -> dict[str, Any]:
    """The entries that every rank must have alike, once it is known that they would load."""
    from torch.distributed.checkpoint import DefaultSavePlanner

    from demitasse.torch._sharded._storage import check_loadable

    planner = DefaultSavePlanner()
    planner.set_up_planner(state)
    shared: dict[str, Any] = {
        f"the group of {name}": table._group.members() for name, table in names.tables.items()
    }
    for key, value in planner.state_dict.items():
        path = planner.mappings[key]
        is_shard = path[-2:-1] == (VERSION,)
        # Such a tensor, a DTensor for one, tells the writer which part each rank has.
        if is_shard or hasattr(value, "__create_write_items__"):
            continue
        if type(value) is not torch.Tensor:
            check_loadable(key, value)
        if not (path[0] == "model" and path[1] in names.wrapped_buffers):
            shared[key] = value
    return shared


def load_checkpoint(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizers: Sequence[Optimizer] = (),
    *,
    strict: bool = True,
    process_group: "dist.ProcessGroup | None" = None,
) -> Any:
    """Loads what `save_checkpoint` wrote, in place, and gives its `extra`. Every rank calls it.

    It unpickles only what `torch.load(weights_only=True)` does, so a checkpoint cannot run code.
    A fused table gets back its `lr` and `eps`, as an optimizer does its settings.

    Args:
        path: the checkpoint's folder.
        model: a module like the one that was saved, whose tables have the same settings.
        optimizers: those that were saved, in the same order. They may be left out.
        strict: False passes over the layers that the model lacks.
        process_group: the group of the model's tables.

    Raises:
        ValueError: on every rank, before anything changes, if the checkpoint does not fit.
    """
    checkpoint = _Checkpoint(path, process_group)
    names = _Names(model, checkpoint.layers)
    model_state = model.state_dict()
    objects = checkpoint.objects(len(optimizers))
    refusal = None
    try:
        _check_model(checkpoint, objects, names, model_state, strict=strict)
        rooms = [_Room(each, str(at), names, checkpoint) for at, each in enumerate(optimizers)]
        for at, optimizer in enumerate(optimizers):
            _check_optimizer(at, optimizer, names, objects)
    except ValueError as error:
        refusal = ValueError(f"cannot load {os.fspath(path)!r}: {error}")
    Group(process_group).raise_any(refusal)

    layers = {names.stored(key): value for key, value in model_state.items()}
    # Version 1 has no settings, and takes a module's extra state apart.
    is_version_1 = "version" not in objects
    whole = [] if is_version_1 else [name for name in layers if name.endswith(_EXTRA_STATE)]
    layers |= dict.fromkeys(whole)
    for name in names.tables if is_version_1 else ():
        del layers[name][SETTINGS]
    stored = {str(at): room.stored for at, room in enumerate(rooms)}
    state: dict[str, Any] = {"model": layers, "optimizers": stored, "extra": None}
    checkpoint.read(state)
    layers |= {name: layers[name][0] for name in whole}
    model_state.update({key: layers[names.stored(key)] for key in model_state})
    model.load_state_dict(model_state, strict=strict)
    for room in rooms:
        room.install()
    return state["extra"][0]


class _Checkpoint:
    """A checkpoint's folder, open for reading on every rank."""

    def __init__(self, path: str | os.PathLike[str], group: "dist.ProcessGroup | None") -> None:
        from demitasse.torch._sharded._storage import Reader

        self._path, self._group, self._reader = os.fspath(path), group, Reader(Path(path))
        # By flat name, each entry's keys in the nested state, and its type and shape.
        self.paths: dict[str, tuple[Any, ...]] = self._reader.metadata.planner_data
        self.entries: dict[str, Any] = self._reader.metadata.state_dict_metadata
        self.layers = list(dict.fromkeys(at[1] for at in self.paths.values() if at[0] == "model"))

    def objects(self, optimizers: int) -> dict[str, Any]:
        """The entries that are not tensors, by flat name. Only the first `optimizers` count."""
        numbers = [str(at) for at in range(optimizers)]
        objects = dict.fromkeys(
            key
            for key, path in self.paths.items()
            if not hasattr(self.entries[key], "size")
            and (path[0] != "optimizers" or path[1] in numbers)
        )
        self.read(objects)
        return objects

    def read(self, state: dict[str, Any]) -> None:
        """Fills `state`'s tensors, and replaces its other values."""
        from torch.distributed.checkpoint.api import CheckpointException
        from torch.distributed.checkpoint.state_dict_loader import load

        from demitasse.torch._sharded._storage import LoadPlanner

        try:
            load(
                state,
                storage_reader=self._reader,
                planner=LoadPlanner(),
                process_group=self._group,
                no_dist=not is_distributed(),
            )
        except CheckpointException as failure:
            rank, error = _first_failure(failure)
            kind = OSError if isinstance(error, OSError) else ValueError
            raise kind(f"rank {rank} cannot load {self._path!r}: {error}") from error


def _check_model(
    checkpoint: _Checkpoint,
    objects: dict[str, Any],
    names: "_Names",
    keys: Iterable[str],
    *,
    strict: bool,
) -> None:
    if (version := objects.get("version", 1)) not in (1, _FORMAT):
        raise ValueError(f"it is of version {version}, but must be of version 1 or {_FORMAT}")
    own = {names.stored(key) for key in keys}
    if missing := sorted(own.difference(checkpoint.layers)):
        raise ValueError(f"it lacks {', '.join(missing)}, which the model has")
    for name, table in names.tables.items():
        saved = json.loads(objects.get(f"model.{name}.{SETTINGS}", "{}"))
        table._check_settings(name, saved)
    unused = [name for name in checkpoint.layers if name not in own]
    if strict and unused:
        raise ValueError(
            f"it has {', '.join(unused)}, which the model lacks; pass strict=False to load the rest"
        )


def _check_optimizer(
    number: int, optimizer: Optimizer, names: "_Names", objects: dict[str, Any]
) -> None:
    """Refuses to give one optimizer's state and settings to another. Version 1 does not say."""
    own = _description(optimizer, names)
    saved = objects.get(f"optimizers.{number}.description", own)
    if saved != own:
        raise ValueError(f"optimizer {number} is {own}, but must be as it was saved: {saved}")


def _description(optimizer: Optimizer, names: "_Names") -> str:
    groups = [sorted(names.of_group(group)) for group in optimizer.param_groups]
    return json.dumps({"type": type(optimizer).__name__, "parameters": groups})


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
        # By the name of the tensor that has the settings beside it.
        self.tables: dict[str, ShardedTable] = {
            self.stored(f"{name}.{next(iter(module._row_tensors()))}".removeprefix(".")): module
            for name, module in modules
            if isinstance(module, ShardedTable)
        }
        # The ranks may differ in these until the next forward pass, which copies rank 0's.
        self.wrapped_buffers = {
            self.stored(key)
            for name, module in modules
            if isinstance(module, DistributedDataParallel)
            for key, _ in module.named_buffers(name, remove_duplicate=False)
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
    groups = {str(at): (each,) for at, each in enumerate(settings)}
    return {"description": _description(optimizer, names), "state": state, "groups": groups}


class _Room:
    """Somewhere to load an optimizer's state.

    Most optimizers have none before their first step, so the checkpoint says what to make.
    """

    def __init__(
        self, optimizer: Optimizer, number: str, names: _Names, checkpoint: _Checkpoint
    ) -> None:
        self._optimizer = optimizer
        self._parameters = dict(names.parameters(optimizer))
        self._tensors: dict[tuple[str, str], torch.Tensor] = {}
        self.stored: dict[str, Any] = {"state": {}, "groups": {}}
        for key, path in checkpoint.paths.items():
            match path:
                case ("optimizers", at, "groups", group) if at == number:
                    self.stored["groups"][group] = None
                case ("optimizers", at, "state", name, field, *shard) if at == number:
                    if name not in self._parameters:
                        raise ValueError(f"optimizer {at} lacks {name!r}, which was saved with it")
                    fields = self.stored["state"].setdefault(name, {})
                    if field not in fields:
                        layout = names.layouts.get(self._parameters[name]) if shard else None
                        entry = checkpoint.entries[key]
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
        guard_optimizer(self._optimizer)
        self._optimizer.state.clear()
        for name, fields in self.stored["state"].items():
            self._optimizer.state[self._parameters[name]] = {
                field: self._tensors[name, field] if (name, field) in self._tensors else value[0]
                for field, value in fields.items()
            }
        for at, group in enumerate(self._optimizer.param_groups):
            group.update(self.stored["groups"][str(at)][0])
