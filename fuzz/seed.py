"""Writes each fuzz target's first inputs to fuzz/corpus, from the tests' data and ONNX's own cases.

usage: .venv/bin/python fuzz/seed.py
"""

import hashlib
import io
import itertools
import json
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import safetensors.numpy
import torch
from google.protobuf import text_format
from onnx.backend.test.loader import load_model_tests
from PIL import ExifTags, Image

import demitasse as dt

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from caffe2_nets import NetDef, op  # noqa: E402
from exported_models import CASES, grouped_query, one, quantized_lstm, transposed_codes  # noqa: E402
from gguf_files import llama, write  # noqa: E402
from onnx_models import make_model, node  # noqa: E402
from quantized_models import attention, attention_model, blocks, one_node  # noqa: E402
from random_networks import Network, RandomNetwork  # noqa: E402
from test_language_types import KINDS, random_tensor  # noqa: E402
from test_recurrent import BATCH, FEATURES, quant_lstm  # noqa: E402
from test_torch_exports import FORMS, KEYS, OFFSETS, Function  # noqa: E402

MAX_BYTES = 16384
# In the order in which src/model.rs numbers them.
DTYPES = ["b1", "i1", "u1", "i2", "f4", "u2", "i4", "u4", "i8", "u8", "f2", "f8"]
FILLS = {"f4": "", "f8": "Double", "i4": "Int", "i8": "Int64", "b1": "Bool"}


def caffe2_nets() -> Iterator[Any]:
    """A few recorded cases of each operator. The first input stays one, and the rest are filled."""
    seen: Counter[str] = Counter()
    for suite in sorted(ROOT.glob("tests/data/recorded/*.jsonl")):
        arrays = np.load(suite.with_suffix(".npz"))
        for case in map(json.loads, suite.read_text().splitlines()):
            net = text_format.Parse(case["net"], NetDef(), allow_unknown_field=True)
            form = " ".join([net.op[0].type, *(argument.name for argument in net.op[0].arg)])
            seen[form] += 1
            if seen[form] > 2 or "error" in case:
                continue
            first = []
            for position, name in enumerate(case["inputs"]):
                array = arrays[f"{case['name']}/in/{name}"]
                dtype, values = array.dtype.str[1:], array.ravel().tolist()
                if position > 0 and dtype in FILLS:
                    values = [int(value) for value in values] if dtype == "b1" else values
                    kind = f"GivenTensor{FILLS[dtype]}Fill"
                    first.append(op(kind, "", name, shape=list(array.shape), values=values))
                else:
                    shape = ",".join(map(str, array.shape))
                    first.append(op("Copy", f"{name}:{DTYPES.index(dtype)}:{shape}", name))
            yield NetDef(name="net", op=[*first, *net.op])


def onnx_cases() -> Iterator[bytes]:
    """Those of ONNX's cases that load, with constants for all inputs but the first."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [case for case in load_model_tests(kind="node") if "expanded" not in case.name]
    for case in cases:
        try:
            dt.load(case.model.SerializeToString())
        except (ValueError, TypeError):
            continue
        graph = case.model.graph
        for declared, array in list(zip(graph.input, case.data_sets[0][0], strict=False))[1:]:
            if isinstance(array, np.ndarray | np.generic):
                graph.initializer.append(onnx.numpy_helper.from_array(array, declared.name))
        for output in graph.output:
            output.ClearField("type")
        del graph.input[1:]
        yield case.model.SerializeToString()


def networks() -> Iterator[bytes]:
    """Quantized networks, and float ones in which there is something to compress."""
    for seed in range(200):
        net = RandomNetwork(seed)
        yield net.serialize({"x": net.input}, net.outputs)
    # The random networks are too small for Winograd's method, and for long sums of bytes.
    for bits, channels, kernel, stride in (8, 3, 7, 2), (8, 11, 3, 1), (2, 64, 3, 1):
        layer = Network()
        values = layer.rng.choice(
            range(-127, 128) if bits == 8 else [-1, 1], (2, channels, kernel, kernel)
        )
        levels = layer.quant("x", 1 / 64, bits)
        layer.add("Conv", levels, values / 128, pads=[kernel // 2] * 4, strides=[stride] * 2)
        yield layer.serialize({"x": ("f4", (1, channels, 15 * stride, 7 * stride))})
    yield quant_lstm(np.zeros((2, BATCH, FEATURES), "f4"))[0]
    rng = np.random.default_rng(0)
    for kind, x, w in [
        ("Conv", (1, 2, 3, 3, 3), (4, 2, 2, 2, 2)),
        ("Conv", (1, 4, 4, 4), (4, 4, 3, 3)),
        ("Gemm", (1, 40), (40, 4)),
        ("MatMul", (1, 40), (40, 4)),
    ]:
        constants = {"w": rng.normal(size=w).astype("f4"), "b": np.ones(4, "f4")}
        layer = node(kind, ["x", "w"] if kind == "MatMul" else ["x", "w", "b"], ["y"])
        for opset in 7, 17:
            model = make_model([layer], {"x": ("f4", x)}, constants=constants, opset=opset)
            yield model.SerializeToString()
            compressed = ROOT / "fuzz/corpus/compressed.onnx"
            dt.compress(model.SerializeToString(), compressed, bits=2, min_cosine=0)
            yield compressed.read_bytes()
            compressed.unlink()
        weights = onnx.helper.make_node("Constant", [], ["w"], value=model.graph.initializer[0])
        branch = onnx.helper.make_graph([weights], "branch", [], [])
        model.graph.node.append(node("If", ["x"], ["z"], then_branch=branch, else_branch=branch))
        yield model.SerializeToString()


def runtime_operators() -> Iterator[bytes]:
    """ONNX Runtime's own operators, and branches and loops, which ONNX's cases lack."""
    x, ones = np.ones((2, 48), "f4"), np.ones(48, "f4")
    models = []
    for bits, zeros, level in itertools.product([2, 4, 8], [None, "packed", "floats"], [0, 4]):
        groups = np.arange(48, dtype="i4") % 2 if zeros == "packed" and level == 0 else None
        tensors, sizes, _ = blocks(3, 48, bits, 32, zeros, groups)
        models.append(
            one_node("MatMulNBits", {"x": x, **tensors}, "x", accuracy_level=level, **sizes)
        )
        arrays = {"codes": tensors["codes"].reshape(3, -1), "x": np.zeros(2, "i8")}
        arrays |= {"scales": tensors["scales"], "zeros": tensors["zeros"]}
        models.append(one_node("GatherBlockQuantized", arrays, "x", bits=bits, block_size=32))
    arrays = {"x": x, "codes": np.arange(72, dtype="u1"), "scales": ones[:9]}
    models.append(one_node("MatMulBnb4", arrays, "x", N=3, K=48, block_size=16, quant_type=1))
    arrays = {"x": x, "w": np.ones((48, 3), "i1"), "scales": ones[:3]}
    models.append(one_node("DynamicQuantizeMatMul", arrays, "x"))
    for kind in "SkipLayerNormalization", "SkipSimplifiedLayerNormalization":
        models.append(one_node(kind, {"x": x, "skip": x, "scale": ones}, "x", ["y", "", "", "sum"]))
    arrays = {"x": x[None], "positions": np.zeros(1, "i8"), "cos": x[:, :8], "sin": x[:, :8]}
    models.append(one_node("RotaryEmbedding", arrays, "x"))
    for tokens, packed in itertools.product([1, 5], [False, True]):
        arrays, settings = attention([7], tokens, 7 - tokens, packed=packed, do_rotary=1)
        models.append(attention_model(arrays, settings | {"local_window_size": 3}, ["q"]))
    models += [*CASES.values(), quantized_lstm(), transposed_codes()]
    models.append(grouped_query(3, 4, 9, local_window_size=4, sliding_window_cache=1))
    models += [one(kind, {}, shape=[2, 3], seed=1.0) for kind in ("RandomNormal", "RandomUniform")]
    models.append(one("RandomNormalLike", {"x": x}, dtype=11))
    for model, feeds in models:
        yield model.SerializeToString()
        # The fuzzer's own integers are 0 and 1, with which a node refuses its lengths.
        integers = {name: array for name, array in feeds.items() if array.dtype.kind == "i"}
        yield with_constants(model, integers)


def with_constants(model: onnx.ModelProto, arrays: dict[str, Any]) -> bytes:
    """Makes those of a model's inputs constants."""
    for declared in [declared for declared in model.graph.input if declared.name in arrays]:
        model.graph.input.remove(declared)
        array = np.asarray(arrays[declared.name])
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, declared.name))
    return model.SerializeToString()


def torch_exports() -> Iterator[bytes]:
    """Attention that is spelled out, and the loops of embedding bags, from both exporters."""
    attended = (*torch.randn(3, 2, 6, 9, 8), torch.rand(2, 1, 9, 9) > 0.3)
    cases: list[tuple[Any, Any]] = [(Function(form), attended) for form in FORMS.values()]
    for mode, weights in ("sum", [KEYS / 9]), ("mean", []), ("max", []):
        cases.append((torch.nn.EmbeddingBag(50, 4, mode=mode), (KEYS, OFFSETS, *weights)))
    for module, inputs in cases:
        torch.onnx.export(module.eval(), inputs, file := io.BytesIO(), dynamo=False)
        program = torch.onnx.export(module, inputs, dynamo=True, verbose=False)
        for model in onnx.load_from_string(file.getvalue()), program.model_proto:
            # Stack traces would make the file too long.
            graphs = [model.graph]
            for graph in graphs:
                del graph.value_info[:], graph.metadata_props[:]
                for each in graph.node:
                    del each.metadata_props[:]
                    graphs += [own.g for own in each.attribute if own.HasField("g")]
            yield with_constants(model, {"offsets": OFFSETS})


def local_functions() -> Iterator[bytes]:
    """Nested calls that pass an attribute on, in floats of each width."""
    leak, call = node("LeakyRelu", ["x"], ["y"]), node("Leak", ["x"], ["t"], domain="local")
    for each in leak, call:
        each.attribute.add(name="alpha", ref_attr_name="alpha", type=onnx.AttributeProto.FLOAT)
    bodies = {"Leak": [leak], "Block": [call, node("Add", ["t", "x"], ["y"])]}
    for dtype in "f2", "f4":
        block = node("Block", ["x"], ["y"], domain="local", alpha=0.5)
        model = make_model([block], {"x": (dtype, (2, 3))})
        for name, body in bodies.items():
            parts = ["x"], ["y"], body, model.opset_import, ["alpha"]
            model.functions.append(onnx.helper.make_function("local", name, *parts))
        yield model.SerializeToString()


def array_files() -> Iterator[bytes]:
    for dtype, order in itertools.product(DTYPES, "<>"):
        array = np.arange(6).reshape(2, 3).astype(order + dtype, order="F" if order == ">" else "C")
        yield safetensors.numpy.save({"x": np.ascontiguousarray(array)})
        for save in np.save, np.savez, np.savez_compressed:
            save(file := io.BytesIO(), array)
            yield file.getvalue()


def image_files() -> Iterator[bytes]:
    pixels = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 11, 3), np.uint8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    forms = [("PNG", mode) for mode in ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"]]
    forms += [("JPEG", mode) for mode in ["L", "RGB", "CMYK"]]
    for kind in "BMP", "TIFF", "WEBP":
        for mode in "L", "RGB", "RGBA":
            pixels.convert(mode).save(file := io.BytesIO(), kind)
            yield file.getvalue()
    for kind, mode in forms:
        for options in {}, {"exif": exif, "progressive": True}, {"restart_marker_blocks": 1}:
            image = pixels.convert("L").convert(mode) if mode == "I;16" else pixels.convert(mode)
            image.save(file := io.BytesIO(), kind, **options)
            yield file.getvalue()


def gguf_models() -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Each architecture, and each type in the one matrix whose rows are long enough for it."""
    settings, tensors = llama(width=8, layers=1, vocabulary=4)

    def with_ones(**shapes: Any) -> dict[str, Any]:
        return tensors | {f"blk.0.{k}.weight": np.ones(shape, "f4") for k, shape in shapes.items()}

    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.freq_base": 1e6}
    heads = {"attn_q_norm": 2, "attn_k_norm": 2}
    yield "llama", settings, tensors | {"rope_freqs.weight": np.ones(1, "f4")}
    yield "qwen2", settings, tensors | {"blk.0.attn_q.bias": np.ones(8, "f4")}
    yield "qwen3", settings | yarn | {"tokenizer.ggml.tokens": list("abcd")}, with_ones(**heads)
    yield "bitnet-b1.58", settings, with_ones(attn_sub_norm=8, ffn_sub_norm=8)
    gemma = with_ones(post_attention_norm=8, post_ffw_norm=8, **heads)
    yield "gemma3", settings | {"attention.sliding_window": 2}, gemma

    ssm = {
        "conv_kernel": 4,
        "state_size": 2,
        "group_count": 1,
        "time_step_rank": 2,
        "inner_size": 4,
    }
    delta = with_ones(attn_qkv_gate=(12, 8), ssm_beta_alpha=(4, 8), ssm_conv1d=(8, 4), ssm_norm=2)
    delta |= with_ones(ssm_out=(8, 4), post_attention_norm=8)
    delta |= {"blk.0.ssm_a": -np.ones(2, "f4"), "blk.0.ssm_dt.bias": np.ones(2, "f4")}
    for name in "attn_q", "attn_k", "attn_v", "attn_output", "ffn_norm":
        del delta[f"blk.0.{name}.weight"]
    yield "qwen35", settings | {f"ssm.{name}": size for name, size in ssm.items()}, delta

    settings, tensors = llama(width=8, layers=1, vocabulary=4, hidden=256)
    tensors = {name: array.astype("f2") for name, array in tensors.items()}
    for kind in KINDS:
        down = random_tensor(kind, (8, 256), np.random.default_rng(0))[0]
        yield "llama", settings, tensors | {"blk.0.ffn_down.weight": down}


def gguf_files() -> Iterator[bytes]:
    with tempfile.TemporaryDirectory() as folder:
        for model in gguf_models():
            path = write(Path(folder) / "model.gguf", *model)
            dt.LanguageModel(path).session().feed([0])  # a seed that is refused reaches little
            yield path.read_bytes()


def main() -> None:
    (ROOT / "fuzz/corpus").mkdir(exist_ok=True)
    nets, models = list(caffe2_nets()), [*networks(), *local_functions()]
    texts = (
        text_format.MessageToBytes(net, pointy_brackets=at % 2, use_short_repeated_primitives=True)
        for at, net in enumerate(nets)
    )
    corpora = {
        "arrays": array_files(),
        "compress": models,
        "gguf": gguf_files(),
        "images": image_files(),
        "load_and_run": [
            *models,
            *runtime_operators(),
            *torch_exports(),
            *onnx_cases(),
            *(net.SerializeToString() for net in nets),
        ],
        "text_net": texts,
    }
    for target, files in corpora.items():
        folder = ROOT / "fuzz/corpus" / target
        folder.mkdir(exist_ok=True)
        for file in files:
            if len(file) <= MAX_BYTES:
                (folder / hashlib.sha1(file).hexdigest()).write_bytes(file)


if __name__ == "__main__":
    main()
