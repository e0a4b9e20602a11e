"""The files of a checkpoint: `torch.distributed.checkpoint`'s format, read without running code."""

import gc
import io
import pickle
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import torch
from torch.distributed.checkpoint import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    FileSystemReader,
    FileSystemWriter,
)
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.metadata import _MEM_FORMAT_ENCODING, Metadata, TensorProperties
from torch.futures import Future

# A file is closed once it has this many bytes, and this share of what its rank writes.
_FILE_BYTES, _FILE_SHARE = 4 << 20, 1 / 32


class SavePlanner(DefaultSavePlanner):
    """Takes rank 0's copy of what all ranks have, and lets go of each shard that is written."""

    def __init__(self) -> None:
        super().__init__(dedup_save_to_lowest_rank=True)

    def resolve_data(self, write_item: Any) -> Any:
        # PyTorch 2.9 leaves it in a reference cycle. Collecting only young objects is quick.
        gc.collect(1)
        return super().resolve_data(write_item)


class Writer(FileSystemWriter):
    """Writes a few files for each rank.

    PyTorch keeps a copy of each shard until it closes the shard's file. So its choices are one
    file, with a second copy of the rank's rows in memory, or a file for every shard.
    """

    def write_data(self, plan: Any, planner: Any) -> Future[Any]:
        results = []
        for number, items in enumerate(_files(plan.items)):
            place = replace(plan.storage_data, prefix=f"{plan.storage_data.prefix}{number}_")
            part = replace(plan, items=items, storage_data=place)
            results += super().write_data(part, planner).wait()
        done: Future[Any] = Future()
        done.set_result(results)
        return done


def _files(items: list[Any]) -> Iterator[list[Any]]:
    sizes = [item.tensor_storage_size() or 0 for item in items]
    limit = max(_FILE_BYTES, sum(sizes) * _FILE_SHARE)
    start = filled = 0
    for stop, size in enumerate(sizes, 1):
        filled += size
        if filled >= limit or stop == len(items):
            yield items[start:stop]
            start, filled = stop, 0


def check_loadable(name: str, value: object) -> None:
    """Refuses a value that `LoadPlanner` would refuse to load."""
    file = io.BytesIO()
    try:
        torch.save(value, file)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(f"{name} cannot be pickled: {error}") from error
    _unpickle(name, file)


def _unpickle(name: str, file: io.BytesIO) -> Any:
    try:
        file.seek(0)
        return torch.load(file, weights_only=True)
    except pickle.UnpicklingError as error:
        file.seek(0)
        found = ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file)))
        raise ValueError(
            f"{name} needs {found or 'a type that is not allowed'}, but may hold only tensors and "
            "plain Python values, since loading others can run code; allow a type that you trust "
            "with torch.serialization.safe_globals"
        ) from error


class LoadPlanner(DefaultLoadPlanner):
    """Unpickles only what `torch.load` does by default, as PyTorch's reader does for tensors."""

    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        name = read_item.dest_index.fqn
        set_element(self.original_state_dict, self.mappings[name], _unpickle(name, value))


class Reader(FileSystemReader):
    """Reads `.metadata` at once, and refuses one that is damaged or could run code."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with (path / ".metadata").open("rb") as file:
            try:
                self.metadata = _MetadataUnpickler(file).load()
                _check_metadata(self.metadata, path)
            except OSError:
                raise
            # A damaged pickle can raise almost anything.
            except Exception as error:
                raise ValueError(f"{file.name!r} cannot be read: {error}") from error

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        return self.metadata


def _check_metadata(metadata: object, folder: Path) -> None:
    if not isinstance(metadata, Metadata) or not isinstance(metadata.planner_data, dict):
        raise ValueError("it has no list of entries")
    for place in metadata.storage_data.values():
        if PurePath(name := place.relative_path).name != name:
            raise ValueError(f"it names {name!r}, but may name only files in its own folder")
        # Rows load in place, so finding this out halfway would leave a mixture of two models.
        if (folder / name).stat().st_size < place.offset + place.length:
            raise ValueError(f"its file {name!r} is cut short")


class _KnownProperties(TensorProperties):
    """Also reads what a later PyTorch wrote, which has appended to a tensor's properties."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        super().__setstate__(state[: len(TensorProperties().__getstate__())])


class _MetadataUnpickler(pickle.Unpickler):
    """`torch.load` cannot read `.metadata`, which is a bare pickle of a later protocol."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "torch.distributed.checkpoint.metadata", "TensorProperties":
                return _KnownProperties
            case (
                ("torch.distributed.checkpoint.filesystem", "_StorageInfo")
                | ("torch.serialization", "_get_layout")
                | ("torch", "Size")
                | (
                    "torch.distributed.checkpoint.metadata",
                    "Metadata"
                    | "MetadataIndex"
                    | "StorageMeta"
                    | "BytesStorageMetadata"
                    | "ChunkStorageMetadata"
                    | "TensorStorageMetadata"
                    | "_MEM_FORMAT_ENCODING",
                )
            ):
                return super().find_class(module, name)
            case "torch", _ if isinstance(vars(torch).get(name), torch.dtype):
                return vars(torch)[name]
            case "pathlib" | "pathlib._local", "PosixPath" | "WindowsPath":
                return PurePath
            # Early releases of Python 3.11 pickle a member of an enum as a call of `getattr`.
            case "builtins", "getattr":
                return lambda _, member: _MEM_FORMAT_ENCODING[member]
        raise pickle.UnpicklingError(f"it needs {module}.{name}, which could run code")
