"""The weights that ONNX Runtime's `SessionOptions` and `RunOptions` hold.

Neither has a way to read them. So ONNX Runtime is given a probe: a model without nodes, whose
outputs are empty initializers with the names of the real ones. Each that the options replace comes
out whole.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnxruntime
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from demitasse._loading import _path_or_bytes
from demitasse._native import Port
from demitasse._onnx_outline import TYPE_CODES, Model, replace_weights, weight_names

_Weights = dict[str, NDArray[Any]]

# The shape of a probe's own initializers. It has no elements, and no real weight has it.
_UNTOUCHED = (0, 7919)
# Under a caller's own settings, a probe would write over their optimized model, and log its errors.
_QUIET = {"optimized_model_filepath": "", "enable_profiling": False, "log_severity_level": 4}
_quiet_lock = threading.Lock()


def _renew_lock() -> None:
    """A forked child may inherit the lock held, but not the thread that would release it."""
    global _quiet_lock
    _quiet_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def with_added_weights(path_or_bytes: Any, options: Any) -> Any:
    """What to load so that the model has the weights that `SessionOptions` were given."""
    source = _path_or_bytes(path_or_bytes)
    if isinstance(source, str | os.PathLike):
        path = Path(os.fsdecode(source))
        # A pipe can be read only once.
        source = path.read_bytes() if path.is_fifo() else os.fsdecode(source)
    try:
        model = Model.FromString(source if isinstance(source, bytes) else Path(source).read_bytes())
    except (DecodeError, OSError, TypeError):
        return source  # The load will say what is wrong with it.
    try:
        weights = _added_weights(model.graph, options)
    except Exception as error:  # ONNX Runtime's errors have no base class of their own.
        raise ValueError(
            f"cannot read the weights that sess_options may hold; put them in the model: {error}"
        ) from error
    if not weights:
        return source
    for tensor in model.graph.initializer:
        array = weights.get(tensor.name)
        if array is not None and TYPE_CODES.get(array.dtype.name) != tensor.data_type:
            raise TypeError(
                f"sess_options give {array.dtype} for the initializer {tensor.name!r}, "
                "but must give its type in the model"
            )
    replace_weights(model.graph, weights)
    for tensor in model.graph.initializer:
        if tensor.data_location:
            raise ValueError(
                f"sess_options replace the weights {list(weights)}, but not {tensor.name!r}, which "
                "is external data; replace that too, or put the new weights in the model"
            )
    return model.SerializeToString()


class AdapterReader:
    """Reads the active adapters of `RunOptions`, whose parameters are inputs of a model."""

    def __init__(self, ports: Sequence[Port]) -> None:
        probe = _probe([])
        for port in ports:
            code = TYPE_CODES["float32" if port.dtype is None else port.dtype.name]
            probe.graph.input.add(name=port.name).type.tensor_type.elem_type = code
            probe.graph.initializer.add(name=port.name, dims=_UNTOUCHED, data_type=code)
            probe.graph.output.add(name=port.name)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = _open(probe.SerializeToString(), options)

    def read(self, run_options: Any) -> _Weights:
        try:
            return _replaced(self._session, run_options)
        except Exception as error:  # As above.
            raise ValueError(f"cannot apply run_options to the model: {error}") from error


def _added_weights(graph: Any, options: Any) -> _Weights:
    names = weight_names(graph)
    external = [tensor for tensor in graph.initializer if tensor.data_location]

    def read(external: Sequence[Any]) -> _Weights:
        """Fails unless the options hold the data of each of these, as their files are not there."""
        probe = _probe(set(names) - {tensor.name for tensor in external})
        probe.graph.initializer.extend(external)
        for tensor in external:
            probe.graph.output.add(name=tensor.name)
        if not external:
            return _replaced(_open(probe.SerializeToString(), options))
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "probe.onnx")).write_bytes(probe.SerializeToString())
            return _replaced(_open(path, options))

    try:
        weights = read([])
    except Exception:
        # What `add_external_initializers` gives can replace only external data.
        return read(external)
    files: dict[str, list[Any]] = {}
    for tensor in external:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        files.setdefault(entries.get("location", ""), []).append(tensor)
    for tensors in files.values():
        # The options may hold the contents of this file. If not, the one on disk is meant.
        with contextlib.suppress(Exception):
            weights.update(read(tensors))
    return weights


def _probe(names: Iterable[str]) -> Any:
    probe = Model(ir_version=8, opset_import=[{"version": 13}], graph={"name": "probe"})
    # A model needs an output, even if there is nothing to ask about.
    for name in {*names, "demitasse.probe"}:
        probe.graph.initializer.add(name=name, dims=_UNTOUCHED, data_type=TYPE_CODES["float32"])
        probe.graph.output.add(name=name)
    return probe


def _open(probe: bytes | Path, options: Any) -> Any:
    with _quiet(options):
        providers = ["CPUExecutionProvider"]
        return onnxruntime.InferenceSession(probe, options, providers, enable_fallback=0)


@contextlib.contextmanager
def _quiet(options: Any) -> Iterator[None]:
    with _quiet_lock:
        saved = {name: getattr(options, name) for name in _QUIET}
        try:
            for name, value in _QUIET.items():
                setattr(options, name, value)
            yield
        finally:
            for name, value in saved.items():
                setattr(options, name, value)


def _replaced(session: Any, run_options: Any = None) -> _Weights:
    names = [output.name for output in session.get_outputs()]
    arrays = zip(names, session.run(names, {}, run_options), strict=True)
    return {name: array for name, array in arrays if array.shape != _UNTOUCHED}
