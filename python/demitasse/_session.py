"""`InferenceSession`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from demitasse._loading import load
from demitasse._native import Port

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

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


class InferenceSession:
    """A model behind the interface of `onnxruntime.InferenceSession`.

    Of `sess_options`, only `intra_op_num_threads` has an effect. The model runs on the CPU whatever
    `providers` says. Any other keywords go to `load`, and errors are those of `load` and `Model`.

    Weights given to `add_initializer` or `add_external_initializers` cannot be read back from
    `sess_options`, so the file's own are used, without a warning. Put such weights in the model.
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
        self._model = load(path_or_bytes, **options)
        self._output_names = [port.name for port in self._model.outputs]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        run_options: Any = None,
    ) -> list[NDArray[Any]]:
        """Return the outputs with these names, or else all of them. `run_options` is ignored."""
        if isinstance(output_names, str):
            raise TypeError(f"output_names is the str {output_names!r}, but must be a list or None")
        names = list(output_names or self._output_names)
        is_usual = set(names) == set(self._output_names)
        outputs = self._model.run(input_feed, None if is_usual else names)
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

    def get_providers(self) -> list[str]:
        """ONNX Runtime's name for the CPU, where the model runs."""
        return ["CPUExecutionProvider"]

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        """Do nothing: the model runs on the CPU whatever `providers` says."""
