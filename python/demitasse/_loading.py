"""`load`, which remembers its arguments so that the `Model` can be pickled."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import hashlib
import os
import pickle
import stat
import weakref
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from demitasse import _native
from demitasse._native import Model

# The key under which an ONNX tensor names its external file, as protobuf encodes it.
_EXTERNAL_DATA = b"\x0a\x08location"


@dataclass(frozen=True)
class _File:
    """A file that a model was loaded from. It is read again only if the model is pickled."""

    path: str
    stamp: tuple[int, int] | None

    def read(self) -> bytes:
        if self.stamp is None or _stamp(self.path) != self.stamp:
            raise pickle.PicklingError(
                f"cannot pickle the model: {self.path!r} has changed or gone since it was loaded, "
                "or is not a regular file; load the model from bytes instead"
            )
        return Path(self.path).read_bytes()


_Source = _File | bytes | None

_calls: weakref.WeakKeyDictionary[Model, tuple[_Source, _Source, dict[str, Any]]]
_calls = weakref.WeakKeyDictionary()


@functools.wraps(_native.load, assigned=["__doc__"])
def load(path_or_bytes: Any, init: Any = None, **options: Any) -> Model:
    path_or_bytes, init = _path_or_bytes(path_or_bytes), _path_or_bytes(init)
    # An iterator would be used up, and a list could be edited later.
    options = {
        name: list(value) if isinstance(value, Iterator | Set | list) else value
        for name, value in options.items()
    }
    call = _source(path_or_bytes), _source(init), options
    model = _native.load(path_or_bytes, init, **options)
    _calls[model] = call
    return model


def _path_or_bytes(source: Any) -> Any:
    """Protos are known by their methods, so that neither onnx nor qonnx is imported."""
    proto = getattr(source, "model", source)
    if hasattr(proto, "SerializeToString"):
        return proto.SerializeToString()
    return bytes(source) if isinstance(source, bytearray | memoryview) else source


def _source(path_or_bytes: Any) -> _Source:
    if isinstance(path_or_bytes, str | os.PathLike):
        path = os.fsdecode(path_or_bytes)
        # Unlike `abspath`, this keeps a `..`, which may follow a link.
        with contextlib.suppress(OSError):
            path = str(Path(path).absolute())
        return _File(path, _stamp(path))
    return path_or_bytes if isinstance(path_or_bytes, bytes) else None


def _stamp(path: str) -> tuple[int, int] | None:
    """What changes when a regular file does. Any error is left for the load to report."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


def _reduce(model: Model) -> tuple[Callable[..., Model], tuple[Any, ...]]:
    source, init, options = _calls[model]
    contents, init = (each.read() if isinstance(each, _File) else each for each in (source, init))
    if isinstance(source, _File) and contents and _needs_path(contents, init, options):
        digest = hashlib.sha256(contents).digest()
        return functools.partial(_load_unchanged, **options), (source.path, init, digest)
    return functools.partial(load, **options), (contents, init)


def _needs_path(contents: bytes, init: bytes | None, options: dict[str, Any]) -> bool:
    """Whether the model has external data.

    The key's bytes may also occur by chance in a name or a weight, so a match is confirmed by
    trying to load the model without its path.
    """
    if _EXTERNAL_DATA not in contents:
        return False
    try:
        _native.load(contents, init, **options)
    except ValueError:
        return True
    return False


def _load_unchanged(path: str, init: bytes | None, digest: bytes, **options: Any) -> Model:
    """A model with external data can be loaded only by its path."""
    if hashlib.sha256(Path(path).read_bytes()).digest() != digest:
        raise pickle.UnpicklingError(f"{path!r} has changed since the model was pickled")
    return load(path, init, **options)


copyreg.pickle(Model, _reduce)
