"""Random models of ONNX Runtime's quantized operators, each with what a test needs to know."""

import numpy as np
import onnxruntime
from onnx_models import make_model, node

MICROSOFT = "com.microsoft"


def with_onnxruntime(model, inputs):
    """The outputs, from the file's own operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def one_node(kind, arrays, variables, outputs=("y",), opset=21, **attributes):
    """A model of one node, and its inputs. `arrays` has None for an input that is left out."""
    names = [name if array is not None else "" for name, array in arrays.items()]
    given = {name: np.asarray(array) for name, array in arrays.items() if array is not None}
    inputs = {name: given.pop(name) for name in variables if name in given}
    nodes = [node(kind, names, outputs, **{"domain": MICROSOFT} | attributes)]
    return make_model(nodes, inputs, [name for name in outputs if name], given, opset), inputs


def pack(codes, bits):
    """Along the last axis, from the lowest bits of a byte."""
    in_byte = 8 // bits
    padding = [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % in_byte)]
    groups = np.pad(codes, padding).reshape(*codes.shape[:-1], -1, in_byte)
    return (groups << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)


def blocks(rows, columns, bits=4, block=32, zero_points=None, groups=None):
    """The tensors of MatMulNBits after its first input, its attributes, and its weights."""
    rng, count = np.random.default_rng(0), -(-columns // block)
    codes = rng.integers(2**bits, size=(rows, count * block))
    scales = np.float32(rng.normal(size=(rows, count)) / 2**bits)
    zeros, stored = np.full((rows, count), 2 ** (bits - 1)), None
    if zero_points == "packed":
        zeros = rng.integers(2**bits, size=zeros.shape)
        stored = pack(zeros, bits)
    elif zero_points == "floats":
        zeros = stored = np.float32(rng.uniform(0, 2**bits, zeros.shape))
    of_column = np.arange(columns) // block if groups is None else groups
    weights = (codes[:, :columns] - zeros[:, of_column]) * np.float64(scales[:, of_column])
    packed = pack(codes, bits).reshape(rows, count, -1)
    tensors = {"codes": packed, "scales": scales, "zeros": stored, "groups": groups}
    return tensors, {"N": rows, "K": columns, "bits": bits, "block_size": block}, weights


def attention(lengths, tokens, past, heads=(4, 2), width=16, packed=False, **attributes):
    """The inputs of GroupQueryAttention and its attributes, for sequences of these `lengths`."""
    rng, batch = np.random.default_rng(0), len(lengths)

    def floats(*shape):
        return rng.standard_normal(shape, np.float32)

    parts = [floats(batch, tokens, count * width) for count in (heads[0], heads[1], heads[1])]
    if packed:
        parts = [np.concatenate(parts, -1), None, None]
    angles = floats(max(lengths) + 1, attributes.pop("pairs", width // 2))
    arrays = dict(zip(["q", "k", "v"], parts, strict=True)) | {
        "past_k": floats(batch, heads[1], past, width),
        "past_v": floats(batch, heads[1], past, width),
        "lengths": np.int32(lengths) - 1,
        "total": np.int32(max(lengths)),
        "cos": np.cos(angles) if attributes.get("do_rotary") else None,
        "sin": np.sin(angles) if attributes.get("do_rotary") else None,
        "positions": None,
        "bias": None,
    }
    return arrays, {"num_heads": heads[0], "kv_num_heads": heads[1]} | attributes


def attention_model(arrays, attributes, variables=None):
    variables = variables or set(arrays) - {"cos", "sin"}
    outputs = ["y", "present_k", "present_v"]
    return one_node("GroupQueryAttention", arrays, sorted(variables), outputs, **attributes)
