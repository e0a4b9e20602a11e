"""`Workspace`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

from demitasse._native import Model, _Blobs

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


class Workspace(MutableMapping[str, "NDArray[Any]"]):
    """Named arrays that nets read and write, as in Caffe2. It is used like a dict.

    Arrays are copied in and out, so only a net or an assignment changes what is stored. A net that
    scatters into a table under the table's own name does not copy it.

    >>> double = dt.load(b'op { type: "Sum" input: ["x", "x"] output: "x" }')
    >>> workspace = dt.Workspace({"x": [1, 5]})
    >>> workspace.run(double)
    >>> workspace.run(double)
    >>> workspace["x"].tolist()
    [4, 20]
    """

    __module__ = "demitasse"

    def __init__(self, arrays: Mapping[str, ArrayLike] | None = None) -> None:
        self._blobs = _Blobs()
        if arrays is not None:
            # The base class has one type for values, but more goes in than comes out.
            self.update(arrays)  # type: ignore[arg-type]

    def run(self, model: Model, *, timeout: float | None = None) -> None:
        """Run a model, from `load`, on the arrays that have the names of its inputs.

        Every blob that a Caffe2 net writes is stored, or the outputs of an ONNX model. A blob that
        the workspace lacks comes from the model's init net. After an error or an interruption, the
        workspace is as it was.

        The run uses the model's threads, and raises TimeoutError if it takes more than `timeout`
        seconds. Waiting for another thread's run of this workspace does not count.
        """
        self._blobs.run(model, timeout)

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._blobs.get(name)

    def __setitem__(self, name: str, array: ArrayLike) -> None:
        self._blobs.insert(name, array)

    def __delitem__(self, name: str) -> None:
        self._blobs.remove(name)

    def __contains__(self, name: object) -> bool:
        return name in self._blobs.names()

    def __iter__(self) -> Iterator[str]:
        return iter(self._blobs.names())

    def __len__(self) -> int:
        return len(self._blobs.names())

    def __reduce__(self) -> tuple[type[Workspace], tuple[dict[str, NDArray[Any]]]]:
        return type(self), (dict(self),)

    def __repr__(self) -> str:
        return f"<demitasse.Workspace {list(self)}>"
