"""Attention with a cache, rotary embeddings and the norms of decoders, against ONNX Runtime."""

import numpy as np
import pytest
from quantized_models import attention, attention_model, one_node, with_onnxruntime
from versions import needs

import demitasse as dt

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def run(model, inputs, **options):
    return list(dt.load(model.SerializeToString(), **options).run(inputs).values())


def check(model, inputs):
    for result, expected in zip(run(model, inputs), with_onnxruntime(model, inputs), strict=True):
        np.testing.assert_allclose(result, expected, atol=2e-5, strict=True)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"packed": True, "do_rotary": 1, "heads": (3, 1), "width": 80},
        {"do_rotary": 1, "rotary_interleaved": 1, "width": 32, "pairs": 8, "scale": 0.3},
        pytest.param(
            {"local_window_size": 5, "heads": (2, 2), "width": 24},
            marks=needs("onnxruntime", "1.24", "gives other results with a window"),
        ),
        {"softcap": 1.5},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("lengths", "tokens", "past"),
    [([3, 3], 3, 0), ([130], 130, 0), ([21, 9], 1, 20), ([40], 11, 29), ([700, 256], 1, 699)],
    ids=["short prompts", "a long prompt", "next tokens", "a second prompt", "a long cache"],
)
def test_attention(lengths, tokens, past, settings):
    check(*attention_model(*attention(lengths, tokens, past, **settings)))


def test_attention_takes_positions_and_a_bias():
    arrays, attributes = attention([12, 12], 1, 11, do_rotary=1)
    arrays |= {"positions": np.int64([[3], [7]]), "bias": floats(2, 1, 1, 12)}
    check(*attention_model(arrays, attributes))
    arrays, attributes = attention([12], 12, 0)
    check(*attention_model(arrays | {"bias": floats(1, 4, 12, 12)}, attributes))


def test_prompts_may_be_padded_at_their_ends():
    model, inputs = attention_model(*attention([9, 4], 9, 0, do_rotary=1))
    result, expected = run(model, inputs)[0], with_onnxruntime(model, inputs)[0]
    np.testing.assert_allclose(result[0], expected[0], atol=2e-5)
    np.testing.assert_allclose(result[1, :4], expected[1, :4], atol=2e-5)


def test_a_cache_that_grows_gives_what_the_whole_prompt_does():
    arrays, attributes = attention([20], 20, 0, packed=True, do_rotary=1)
    model, inputs = attention_model(arrays, attributes)
    for declared in model.graph.input:
        declared.type.tensor_type.ClearField("shape")
    loaded = dt.load(model.SerializeToString())
    whole, feeds = loaded.run(inputs), dict(inputs)
    for start, end in (0, 7), (7, 8), (8, 9), (9, 20):
        feeds |= {"q": inputs["q"][:, start:end], "total": np.int32(end)}
        part = loaded.run(feeds | {"lengths": np.int32([end - 1])})
        np.testing.assert_allclose(part["y"], whole["y"][:, start:end], atol=1e-5)
        feeds |= {"past_k": part["present_k"], "past_v": part["present_v"]}
    np.testing.assert_array_equal(part["present_k"], whole["present_k"])


def test_a_cache_may_be_longer_than_its_sequence():
    arrays, attributes = attention([6], 1, 10)
    longer = run(*attention_model(arrays, attributes))
    arrays |= {name: arrays[name][:, :, :5] for name in ("past_k", "past_v")}
    exact = run(*attention_model(arrays, attributes))
    np.testing.assert_array_equal(longer[0], exact[0])
    np.testing.assert_array_equal(longer[1], np.pad(exact[1], [(0, 0), (0, 0), (0, 4), (0, 0)]))


def test_no_result_depends_on_the_threads():
    model, inputs = attention_model(*attention([200], 200, 0, do_rotary=1))
    np.testing.assert_array_equal(*(run(model, inputs, threads=count)[0] for count in (1, 5)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"past_k": floats(1, 3, 5, 16)}, r"keys has shape \[1, 3, 5, 16\], but must have \[1, 2,"),
        ({"past_v": floats(1, 2, 4, 16)}, r"values has shape \[1, 2, 4, 16\]"),
        ({"past_k": floats(2, 5, 16)}, "must have rank 4"),
        ({"past_v": None}, "cache of values is missing"),
        ({"total": np.int32(9)}, "9 tokens in all, .* 1 are new and the cache holds 5"),
        ({"total": np.int32(-1)}, r"total_sequence_length is \[-1\]"),
        ({"lengths": np.int32([6])}, r"seqlens_k\[0\] is 6, but must be from 0 to 5"),
        ({"lengths": np.int32([-1])}, r"seqlens_k\[0\] is -1"),
        ({"q": floats(1, 1, 65)}, "65 channels, which cannot be split into 4 heads"),
        ({"cos": floats(5, 8), "sin": floats(5, 8)}, "position 5, but the rotary tables have 5"),
        ({"cos": floats(9, 9), "sin": floats(9, 9)}, "half of a head's 16 channels"),
        ({"kv_num_heads": 3}, "num_heads is 4, but must be a positive multiple"),
        ({"kv_num_heads": 0}, "num_heads is 4, but must be a positive multiple"),
    ],
)
def test_malformed_attention_is_refused(change, message):
    arrays, attributes = attention([6], 1, 5, do_rotary=1)
    for name, value in change.items():
        (arrays if name in arrays else attributes)[name] = value
    with pytest.raises(ValueError, match=message):
        run(*attention_model(arrays, attributes))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("shape", [(2, 3, 32), (2, 2, 3, 16)])
@pytest.mark.parametrize("positions", [[4], [[0, 8, 2], [1, 1, 5]]])
@pytest.mark.parametrize("channels", [0, 8])
def test_onnxruntimes_rotary_embedding(channels, positions, shape, interleaved):
    tables = {name: floats(9, channels // 2 or 8) for name in ("cos", "sin")}
    arrays = {"x": floats(*shape), "positions": np.int64(positions), **tables}
    attributes = {"num_heads": 2, "rotary_embedding_dim": channels} if channels else {}
    check(
        *one_node(
            "RotaryEmbedding", arrays, ["x", "positions"], interleaved=interleaved, **attributes
        )
    )


@pytest.mark.parametrize("has_positions", [False, True])
def test_onnxs_rotary_embedding(has_positions):
    tables = {name: floats(9, 8) if has_positions else floats(2, 3, 8) for name in ("cos", "sin")}
    positions = RNG.integers(9, size=(2, 3)) if has_positions else None
    arrays = {"x": floats(2, 4, 3, 16), **tables, "positions": positions}
    check(*one_node("RotaryEmbedding", arrays, "x", opset=23, domain=""))


@pytest.mark.parametrize("kind", ["RMSNormalization", "SimplifiedLayerNormalization"])
def test_rms_normalization(kind):
    arrays = {"x": floats(2, 3, 40), "scale": floats(3, 40)}
    check(*one_node(kind, arrays, "x", opset=23, domain="", axis=1, epsilon=0.1))


@pytest.mark.parametrize("kind", ["SkipSimplifiedLayerNormalization", "SkipLayerNormalization"])
def test_a_norm_after_a_skip_gives_their_sum_too(kind):
    arrays = {"x": floats(2, 3, 40), "skip": floats(2, 3, 40), "scale": floats(40)}
    arrays |= {name: floats(40) for name in ["beta", "bias"]["Simplified" in kind :]}
    check(*one_node(kind, arrays, ["x", "skip"], ["y", "", "", "sum"], epsilon=0.1))
    with pytest.raises(ValueError, match='output 1, "mean", is not supported'):
        run(*one_node(kind, arrays, ["x", "skip"], ["y", "mean"]))


@pytest.mark.parametrize("kind", ["Gelu", "BiasGelu", "FastGelu"])
def test_onnxruntimes_gelus(kind):
    arrays = {"x": floats(2, 3, 40)} | ({} if kind == "Gelu" else {"bias": floats(40)})
    check(*one_node(kind, arrays, "x"))


@needs("onnxruntime", "1.24", "lacks the attributes of a quantized cache")
def test_a_token_that_sees_nothing_gives_zeros():
    arrays, attributes = attention([6], 6, 0, k_quant_type="NONE", kv_cache_bit_width=0)
    bias = np.zeros((1, 1, 6, 6), np.float32)
    bias[..., :2] = -np.inf
    model, inputs = attention_model(arrays | {"bias": bias}, attributes)
    result = run(model, inputs)[0]
    assert not result[:, :2].any()
    np.testing.assert_allclose(result[:, 2:], with_onnxruntime(model, inputs)[0][:, 2:], atol=2e-5)


@pytest.mark.parametrize(
    ("kind", "shapes", "message"),
    [
        ("RMSNormalization", [(3, 1), (5,)], "the scale"),
        ("RMSNormalization", [(5,), (1, 5)], "the scale"),
        ("SkipSimplifiedLayerNormalization", [(1, 1, 4), (2, 3, 4), (4,)], "the skip"),
        ("SkipSimplifiedLayerNormalization", [(1, 2, 1), (1, 2, 1), (4,)], "the scale"),
        ("SkipLayerNormalization", [(1, 1, 4), (1, 1, 4), (4,), (4,), (3, 4)], "the bias"),
        ("BiasGelu", [(4, 1), (3,)], "the bias"),
        ("FastGelu", [(4, 1), (3,)], "the bias"),
    ],
)
def test_no_other_input_enlarges_the_first(kind, shapes, message):
    arrays = {name: floats(*shape) for name, shape in zip("xabcd", shapes, strict=False)}
    domain = {"domain": ""} if kind == "RMSNormalization" else {}
    with pytest.raises(ValueError, match=f"{message} has shape .* must broadcast to the input's"):
        run(*one_node(kind, arrays, "x", opset=23, **domain))


@pytest.mark.parametrize(
    ("positions", "channels", "message"),
    [([1], 8, r"are for \[1\] tokens"), ([[0, 1, 2]], 4, "have 4 pairs, but must have 2")],
)
def test_onnxs_rotary_embedding_needs_exact_shapes(positions, channels, message):
    arrays = {"x": floats(1, 2, 3, 8), "cos": floats(9, 4), "sin": floats(9, 4)}
    settings = {"opset": 23, "domain": "", "rotary_embedding_dim": channels}
    with pytest.raises(ValueError, match=message):
        run(*one_node("RotaryEmbedding", arrays | {"at": np.int64(positions)}, "x", **settings))
