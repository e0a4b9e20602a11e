"""The one way in which every benchmark opens ONNX Runtime and OpenVINO."""

import importlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

Arrays = dict[str, np.ndarray]
# The model's first output comes first.
Engine = Callable[[Arrays], Arrays]


@cache
def optional(module: str) -> Any:
    """The module, or None with a note if it does not load."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        print(f"note: {module} is skipped: {error}")
        return None


def onnxruntime_session(
    model: bytes | Path, threads: int, *, keeps_spinning: bool = False, optimized_file: str = ""
) -> Any:
    """Its threads rest after a run unless `keeps_spinning`, or they would slow the next engine."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.optimized_model_filepath = optimized_file
    if not keeps_spinning:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def with_onnxruntime(model: bytes | Path, threads: int) -> Engine:
    session = onnxruntime_session(model, threads)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def with_openvino(
    model: object, threads: int, *, may_round: bool = True, copies_outputs: bool = False
) -> Engine | None:
    """None if OpenVINO is not installed or cannot load the model.

    `may_round` lets it round the activations that meet quantized weights. Without `copies_outputs`,
    each run writes over the outputs of the last.
    """
    if not (openvino := optional("openvino")):
        return None
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    if not may_round:
        config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0
    try:
        compiled = openvino.Core().compile_model(model, "CPU", config)
    except RuntimeError:
        print("note: OpenVINO cannot load the next model")
        return None
    request = compiled.create_infer_request()
    names = [port.any_name if port.names else "" for port in compiled.outputs]

    def run(feeds: Arrays) -> Arrays:
        outputs = request.infer(feeds, share_inputs=True, share_outputs=not copies_outputs)
        return dict(zip(names, outputs.values(), strict=True))

    return run


def with_both(path: Path, threads: int, **openvino_options: bool) -> dict[str, Engine]:
    engines = {"onnxruntime": with_onnxruntime(path, threads)}
    if engine := with_openvino(path, threads, **openvino_options):
        engines["openvino"] = engine
    return engines
