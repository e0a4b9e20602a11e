"""What `torch.distributed.checkpoint` needs to behave alike in every supported PyTorch."""

import gc
import pickle
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemReader
from torch.distributed.checkpoint.metadata import TensorProperties


class SavePlanner(DefaultSavePlanner):
    """Frees the copy of each shard before the next is made."""

    def resolve_data(self, write_item: Any) -> Any:
        # PyTorch 2.9 leaves it in a reference cycle. Collecting only young objects is quick.
        gc.collect(1)
        return super().resolve_data(write_item)


class Reader(FileSystemReader):
    """Also reads what a later PyTorch wrote, which has appended to a tensor's properties."""

    def read_metadata(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().read_metadata(*arguments, **options)
        except ValueError:
            with Path(self.path, ".metadata").open("rb") as file:
                return _Unpickler(file).load()


class _KnownProperties(TensorProperties):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        super().__setstate__(state[: len(TensorProperties().__getstate__())])


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return _KnownProperties if found is TensorProperties else found
