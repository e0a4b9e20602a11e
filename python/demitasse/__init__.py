"""A CPU engine for compressed and sparse neural networks.

`load` reads an ONNX, QONNX or Caffe2 file, and `Model.run` runs it on NumPy arrays. A `Workspace`
keeps arrays from one run to the next. `QConv` is a single low-bit convolution.
`LanguageModel` reads a GGUF file, and generates text.
`InferenceSession` and `demitasse.qonnx` stand in for ONNX Runtime's and qonnx's executors.

Arrays may have any layout. Those that are C-contiguous, aligned and in the machine's byte order are
read in place; others are copied first. Long calls release the GIL.

A bad index raises IndexError, a bad type TypeError, a bad shape or model ValueError, and a file
that cannot be read OSError.
"""

import typing as _typing

from demitasse import bits as bits
from demitasse._native import *  # noqa: F403
from demitasse._native import __version__ as __version__
from demitasse._report import CompressionReport as CompressionReport
from demitasse._session import InferenceSession as InferenceSession
from demitasse._workspace import Workspace as Workspace

# The stub of the native `load` describes this wrapper.
if not _typing.TYPE_CHECKING:
    from demitasse._loading import load as load

# Without a list, `import *` would also take the submodule `torch`, once that has been imported.
# Type checkers cannot read a computed one, and find the same names in the imports above.
if not _typing.TYPE_CHECKING:
    __all__ = [name for name in dir() if not name.startswith("_")]
