"""Small models with the operators that exporters write. The fuzzer starts from them too."""

import itertools

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx_models import make_model, node
from quantized_models import with_onnxruntime

import demitasse as dt


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("f4")


def op(kind, inputs, outputs="y", **attributes):
    """A node with commas between its names. A kind that starts with a dot is ONNX Runtime's."""
    domain = "com.microsoft" if kind[0] == "." else ""
    names = inputs.split(",") if inputs else []
    return node(kind.lstrip("."), names, outputs.split(","), domain=domain, **attributes)


def body(nodes, outputs, inputs="", **constants):
    """A nested graph. All but a loop's counter and conditions are floats."""
    info, names = helper.make_tensor_value_info, inputs.split(",") if inputs else []
    counters = [(TensorProto.INT64, []), (TensorProto.BOOL, [])] if inputs else []

    def declared(names, types):
        types = types + [(TensorProto.FLOAT, None)] * len(names)
        return [info(name, *own) for name, own in zip(names, types, strict=False)]

    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    results = declared(outputs.split(","), counters[1:])
    return helper.make_graph(nodes, "body", declared(names, counters), results, stored)


def assert_agrees(model, *feeds, atol=1e-4):
    """Compares a model with ONNX Runtime on each of the feeds, with and without the passes."""
    loaded = [dt.load(model.SerializeToString(), optimize=optimize) for optimize in (False, True)]
    for inputs in feeds:
        wanted = with_onnxruntime(model, inputs)
        for each in loaded:
            for got, want in zip(each.run(inputs).values(), wanted, strict=True):
                assert (got.dtype, got.shape) == (want.dtype, want.shape)
                np.testing.assert_allclose(got.astype("f8"), want, rtol=1e-4, atol=atol)
    return [step.operator for step in loaded[1].steps(feeds[0])]


def one(kind, feeds, constants=None, names=None, outputs="y", opset=20, **attributes):
    """A model of one node, whose inputs are by default the feeds and then the constants."""
    names = names or ",".join([*feeds, *(constants or {})])
    nodes = [op(kind, names, outputs, **attributes)]
    return make_model(nodes, feeds, None, constants, opset), feeds


def attentions():
    qkv = {name: normal(2, 5, 32, seed=seed) for seed, name in enumerate("qkv")}
    past = {"old_k": normal(2, 4, 3, 8), "old_v": normal(2, 4, 3, 8, seed=1)}
    mask = np.array([[1] * 5, [1, 1, 1, 0, 0]], "i4")
    grouped = {"q": normal(2, 4, 5, 8), "k": normal(2, 2, 7, 8), "v": normal(2, 2, 7, 6)}
    heads = {"opset": 23, "q_num_heads": 4, "kv_num_heads": 4}
    yield "grouped", one("Attention", grouped | {"m": normal(5, 7) > -1}, opset=23, softcap=2.0)
    yield "biased", one("Attention", grouped | {"m": normal(2, 1, 5, 7)}, opset=23, scale=0.1)
    for stage in 0, 2, 3:
        scores = {"outputs": "y,a,b,scores", "qk_matmul_output_mode": stage}
        yield f"scores {stage}", one("Attention", qkv | {"m": normal(5, 5)}, **scores, **heads)
    yield "causal", one("Attention", qkv, is_causal=1, **heads)
    yield "cached", one("Attention", qkv | past, None, "q,k,v,,old_k,old_v", "y,a,b", **heads)
    kind, bias = ".MultiHeadAttention", {"b": normal(96)}
    yield "multi-head", one(kind, qkv | {"m": mask}, bias, "q,k,v,b,m", num_heads=4)
    cross = {"q": qkv["q"], "k": past["old_k"], "v": past["old_v"]}
    yield "cross", one(kind, cross, bias, num_heads=4)
    lone = cross | {"q": normal(2, 1, 32)}
    yield "lone query", one(kind, lone, num_heads=4, unidirectional=1)
    names, causal = "q,k,v,b,,,old_k,old_v", {"num_heads": 4, "unidirectional": 1}
    yield "multi-head cached", one(kind, qkv | past, bias, names, "y,a,c", **causal)
    x, weights = {"x": qkv["q"]}, {"w": normal(32, 96) / 6} | bias
    masks = [mask, np.int32([5, 2]), np.int32([5, 4, 1, 2]), (normal(2, 5, 5) > -1).astype("i4")]
    for own in masks:
        yield f"mask {own.shape}", one(".Attention", x, weights | {"m": own}, num_heads=4)
    sizes = {"num_heads": 4, "qkv_hidden_sizes": [24, 24, 48]}
    yield "uneven", one(".Attention", x | {"a": normal(1, 4, 5, 5)}, weights, "x,w,b,,,a", **sizes)
    both = {"old": np.stack(list(past.values()))}
    yield "self cached", one(".Attention", x | both, weights, "x,w,b,,old", "y,new", **causal)
    codes = {"w": (normal(32, 96) * 15).astype("i1"), **bias, "s": np.float32(0.02)}
    codes |= {"t": np.full(96, 0.01, "f4"), "m": mask, "z": np.uint8(60)}
    bytes_ = {"x": (qkv["q"] * 15 + 60).astype("u1")}
    yield "quantized", one(".QAttention", bytes_, codes, num_heads=4)
    yield "sinks", grouped_query(6, 3, 9, ",,,,,sinks", {"sinks": normal(4)})
    yield "smooth", grouped_query(1, 300, 301, smooth_softmax=1)


def grouped_query(new, room, total, more="", constants=None, **attributes):
    feeds = {"q": normal(1, new, 32), "k": normal(1, new, 16), "v": normal(1, new, 16, seed=1)}
    feeds |= {"old_k": normal(1, 2, room, 8), "old_v": normal(1, 2, room, 8, seed=1)}
    feeds |= {"last": np.int32([total - 1]), "total": np.array(total, "i4")}
    names, heads = ",".join(feeds) + more, {"num_heads": 4, "kv_num_heads": 2}
    return one(".GroupQueryAttention", feeds, constants, names, "y,a,b", **heads, **attributes)


def quantized_lstm():
    weights = {"w": (normal(2, 6, 16) * 15).astype("i1"), "r": (normal(2, 4, 16) * 15).astype("i1")}
    weights |= {"s": np.float32([0.01, 0.02]), "z": np.int8([0, 0])}
    weights |= {"t": abs(normal(2, 16)) / 50, "u": np.zeros((2, 16), "i1")}
    names, settings = "x,w,r,,,,,,s,z,t,u", {"hidden_size": 4, "direction": "bidirectional"}
    return one(".DynamicQuantizeLSTM", {"x": normal(5, 2, 6)}, weights, names, "y,h,c", **settings)


def transposed_codes():
    codes = helper.make_tensor("w", TensorProto.INT4, [2, 8], range(-8, 8))
    nodes = [op("Constant", "", "w", value=codes), op("Transpose", "w", "t")]
    nodes += [op("DequantizeLinear", "t,s", "d"), op("MatMul", "x,d")]
    feeds = {"x": normal(3, 8)}
    return make_model(nodes, feeds, None, {"s": np.float32(0.5)}, 21), feeds


def fused():
    ids = {"ids": np.int32([[1, 5, 2], [0, 9, 9]]), "kinds": np.int32([[0, 0, 1], [0, 1, 1]])}
    tables = {"w": normal(10, 8), "p": normal(4, 8), "s": normal(2, 8), "g": normal(8)}
    tables |= {"b": normal(8, seed=1)}
    mask = {"m": np.int32([[1, 1, 1], [1, 0, 0]])}
    yield "embedding", one(".EmbedLayerNormalization", ids, tables | mask, outputs="y,n,sum")
    codes = {name: (table * 30 + 128).astype("u1") for name, table in tables.items()} | mask
    codes |= {f"scale {name}": np.float32(0.03) for name in tables}
    codes |= {f"zero {name}": np.uint8(120) for name in tables}
    yield "quantized embedding", one(".QEmbedLayerNormalization", ids, codes, outputs="y,n")
    operands = {"a": normal(4, 2, 3), "b": normal(2, 5, 4)}
    yield "product", one(".FusedMatMul", operands, transBatchA=1, transA=1, transB=1, alpha=0.5)
    taps, x = {"w": normal(6, 1, 3), "b": normal(6)}, {"x": normal(2, 6, 1)}
    kind, old = ".CausalConvWithState", {"old": normal(2, 6, 4)}
    yield "first convolution", one(kind, x, taps, outputs="y,new", activation="silu")
    yield "convolution", one(kind, x | old, taps, "x,w,b,old", "y,new", dilation=2)
    volume, filters = (normal(1, 2, 3, 4, 4) * 20 + 90).astype("u1"), normal(3, 2, 2, 3, 3)
    weights = {"w": (filters * 20 + 90).astype("u1"), "z": np.uint8(80), "v": np.uint8(95)}
    yield "volume", one("ConvInteger", {"x": volume}, weights, pads=[1] * 6)


def sampling():
    for dtype in "f4", "i8", "?":
        yield f"non-zero {dtype}", one("NonZero", {"x": normal(3, 4, 2).round().astype(dtype)})
    boxes = {"boxes": abs(normal(2, 30, 4)), "scores": normal(2, 3, 30).round(1)}
    limits = {"most": np.int64([8]), "overlap": np.float32([0.3]), "least": np.float32([0.1])}
    for centres in 0, 1:
        yield f"boxes {centres}", one("NonMaxSuppression", boxes, limits, center_point_box=centres)
    grid = {"x": normal(2, 3, 4, 5), "grid": normal(2, 3, 6, 2)}
    for mode in "nearest", "linear", "cubic":
        for outside, corners in ("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1):
            # ONNX Runtime moves a point to the border before it takes its neighbours.
            points = (
                grid["grid"].clip(-1, 1) if (mode, outside) == ("cubic", "border") else grid["grid"]
            )
            settings = {"mode": mode, "padding_mode": outside, "align_corners": corners}
            yield (
                f"{mode} {outside} {corners}",
                one("GridSample", grid | {"grid": points}, **settings),
            )
    yield "3-D grid", one("GridSample", {"x": normal(1, 2, 3, 4, 5), "grid": normal(1, 2, 2, 3, 3)})
    corners = np.sort(normal(6, 2, 2) * 8 + 5, axis=1).reshape(6, 4)
    regions = {"x": grid["x"], "boxes": corners, "images": np.int64([0, 1, 1, 0, 1, 0])}
    for mode, points, opset in itertools.product(["avg", "max"], [0, 2], [15, 16]):
        settings = {"mode": mode, "sampling_ratio": points, "opset": opset, "spatial_scale": 0.5}
        cells = {"output_height": 2, "output_width": 3}
        yield f"regions {mode} {points} {opset}", one("RoiAlign", regions, **settings, **cells)
    frames = {"step": np.int64(3), "window": normal(11), "length": np.int64(11)}
    yield "spectrum", one("STFT", {"x": normal(2, 40, 1)}, frames)
    image = {"x": (normal(1, 2, 3, 4) * 30 + 128).astype("u1")}
    yield "resize", one("Resize", image, {"s": np.float32([1, 1, 2, 2])}, "x,,s", mode="linear")


def control():
    feeds, weights = {"x": normal(2, 8), "flag": np.array([True])}, {"w": normal(8, 8)}
    layer = body([op("MatMul", "x,w", "h"), op("Add", "h,b", "out")], "out", b=normal(8))
    inner = op(
        "If", "other", "out", then_branch=layer, else_branch=body([op("Neg", "x", "h")], "h")
    )
    nested = body([op("Not", "flag", "other"), inner], "out")
    nested.node[1].output[0] = nested.output[0].name = "chosen"
    nodes = [op("If", "flag", "z", then_branch=layer, else_branch=nested), op("MatMul", "z,w")]
    for flag in True, False:
        yield (
            f"if {flag}",
            (make_model(nodes, feeds, None, weights), feeds | {"flag": np.array([flag])}),
        )
    steps = [
        op("MatMul", "old,w", "h"),
        op("Tanh", "h", "new"),
        op("Concat", "all,new", "more", axis=0),
    ]
    steps += [op("Less", "i,last", "on"), op("Neg", "h", "part")]
    turn = body(steps, "on,new,more,part", "i,go,old,all", last=np.int64(3))
    for turns in 2, 9:
        counted = {"x": feeds["x"], "turns": np.array(turns)}
        nodes = [op("Loop", "turns,yes,x,x", "y,z,parts", body=turn)]
        yield f"loop {turns}", (make_model(nodes, counted, None, weights | {"yes": True}), counted)


CASES = {name: case for kind in (attentions, fused, sampling, control) for name, case in kind()}
