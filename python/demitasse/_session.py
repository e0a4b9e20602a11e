"""`InferenceSession`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from demitasse._loading import load
from demitasse._native import Port

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    from demitasse._ort_options import AdapterReader

# Keywords of ONNX Runtime's constructor that steer only its own machinery.
_IGNORED = ("disabled_optimizers", "enable_fallback", "read_config_from_model")
_ONNX_TYPE_NAMES = {"float32": "float", "float64": "double"}


@dataclass
class NodeArg:
    """An input or an output, as ONNX Runtime describes it."""

    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, port: Port) -> NodeArg:
        dtype = "undefined" if port.dtype is None else port.dtype.name
        axes = zip(port.shape or (), port.size_names, strict=True)
        shape: list[int | str | None] = [name if size is None else size for size, name in axes]
        return cls(port.name, f"tensor({_ONNX_TYPE_NAMES.get(dtype, dtype)})", shape)


@dataclass
class ModelMetadata:
    """What a file says about itself, as ONNX Runtime describes it."""

    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    # ONNX Runtime's number for a file that has no version.
    version: int = 2**63 - 1
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


class InferenceSession:
    """A model behind the interface of `onnxruntime.InferenceSession`.

    It honours `intra_op_num_threads`, and the weights that were added to `sess_options`. ONNX
    Runtime's other settings choose how it computes the model, and do not apply. The model runs on
    the CPU whatever `providers` says. Any other keywords go to `load`, and errors are those of
    `load` and `Model`.
    """

    __module__ = "demitasse"

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        options = {name: value for name, value in kwargs.items() if name not in _IGNORED}
        if threads := getattr(sess_options, "intra_op_num_threads", 0):
            options.setdefault("threads", threads)
        if _is_from_onnxruntime(sess_options, "SessionOptions"):
            from demitasse._ort_options import with_added_weights

            path_or_bytes = with_added_weights(path_or_bytes, sess_options)
        self._model = load(path_or_bytes, **options)
        self._output_names = [port.name for port in self._model.outputs]
        ports = [*self._model.inputs, *self._model.optional_inputs]
        self._scalars = [port.name for port in ports if port.shape is not None and not port.shape]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        run_options: Any = None,
    ) -> list[NDArray[Any]]:
        """Return the outputs with these names, or else all of them.

        The active adapters of `run_options` are applied. If its `terminate` is set, before the run
        or during it, this raises RuntimeError. A scalar input takes any array of one element.
        """
        if isinstance(output_names, str):
            raise TypeError(f"output_names is the str {output_names!r}, but must be a list or None")
        names = list(output_names or self._output_names)
        fetch = None if set(names) == set(self._output_names) else names
        for name in self._scalars:
            if name in input_feed and np.ndim(given := input_feed[name]) and np.size(given) == 1:
                # A list stays untyped, and so takes the input's type.
                scalar = np.reshape(given, ())
                input_feed = {
                    **input_feed,
                    name: scalar.item() if isinstance(given, list) else scalar,
                }
        if run_options is None:
            outputs = self._model.run(input_feed, fetch)
        else:
            check = functools.partial(_check_terminate, run_options)
            check()
            outputs = self._model._run_checked(self._adapted(input_feed, run_options), fetch, check)
        return [outputs[name] for name in names]

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a run needs, each with a `name`, a `type` and a `shape`."""
        return [NodeArg.of(port) for port in self._model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, each with a `name`, a `type` and a `shape`."""
        return [NodeArg.of(port) for port in self._model.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a run may give or leave out."""
        return [NodeArg.of(port) for port in self._model.optional_inputs]

    def get_modelmeta(self) -> ModelMetadata:
        """What the file says about itself, such as its `custom_metadata_map`."""
        return ModelMetadata(**self._model._description())

    def get_providers(self) -> list[str]:
        """ONNX Runtime's name for the CPU, where the model runs."""
        return ["CPUExecutionProvider"]

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        """Do nothing: the model runs on the CPU whatever `providers` says."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_adapter_reader"}

    @functools.cached_property
    def _adapter_reader(self) -> AdapterReader:
        from demitasse._ort_options import AdapterReader

        return AdapterReader([*self._model.inputs, *self._model.optional_inputs])

    def _adapted(self, feed: Mapping[str, ArrayLike], run_options: Any) -> Mapping[str, ArrayLike]:
        """The feed, with the parameters of the active adapters."""
        if not _is_from_onnxruntime(run_options, "RunOptions"):
            return feed
        try:
            parameters = self._adapter_reader.read(run_options)
        except ValueError:
            _check_terminate(run_options)  # That fails the reading too.
            raise
        if twice := [name for name in parameters if name in feed]:
            raise ValueError(f"the inputs {twice} are given both by input_feed and by an adapter")
        return {**feed, **parameters} if parameters else feed


def _is_from_onnxruntime(options: Any, class_name: str) -> bool:
    """Whoever has made such an object has imported the package."""
    return isinstance(options, getattr(sys.modules.get("onnxruntime"), class_name, ()))


def _check_terminate(run_options: Any) -> None:
    if getattr(run_options, "terminate", False):
        raise RuntimeError("the run was ended, since run_options.terminate is set")
