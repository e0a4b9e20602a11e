"""The operators that exporters and optimizers write, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from exported_models import (
    CASES,
    assert_agrees,
    grouped_query,
    normal,
    one,
    op,
    quantized_lstm,
    transposed_codes,
)
from onnx import helper
from onnx_models import make_model
from quantized_models import with_onnxruntime
from versions import needs

import demitasse as dt


def run(model, feeds, **options):
    return dt.load(model.SerializeToString(), **options).run(feeds)


LATE = needs("onnxruntime", "1.24", "refuses this form of the operator, or gets it wrong")
LATE_CASES = {"grouped", "scores 0", "scores 2", "scores 3", "first convolution", "convolution"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=LATE) if name in LATE_CASES else name for name in CASES]
)
def test_agrees_with_onnxruntime(name):
    assert_agrees(*CASES[name])


@pytest.mark.parametrize("mask", [normal(5, 1), normal(2, 1, 5, 1) > -1])
def test_a_mask_of_one_key_broadcasts_until_opset_24(mask):
    feeds = {"q": normal(2, 4, 5, 8), "k": normal(2, 4, 7, 8), "v": normal(2, 4, 7, 6)}
    settings = {"outputs": "y,a,b,scores", "qk_matmul_output_mode": 3}
    hidden = np.full_like(mask, mask.dtype != bool and -np.inf)
    for opset, others in (23, mask), (24, hidden):
        whole = {"m": np.concatenate([mask, *[others] * 6], -1)}
        got = run(*one("Attention", feeds | {"m": mask}, opset=opset, **settings))
        want = run(*one("Attention", feeds | whole, opset=opset, **settings))
        np.testing.assert_allclose(got["y"], want["y"], atol=1e-6)
        np.testing.assert_allclose(got["scores"], want["scores"], atol=1e-6)


@LATE
@pytest.mark.parametrize("room", [4, 7])
def test_a_windowed_cache_gives_what_a_whole_one_does(room):
    caches, total = {0: np.zeros((2, 1, 2, 0, 8), "f4"), 1: np.zeros((2, 1, 2, room, 8), "f4")}, 0
    for new in 9, 1, 1, 3, 1, 1, 8:
        total, results = total + new, []
        for is_windowed, (keys, values) in caches.items():
            settings = {"local_window_size": 4, "sliding_window_cache": is_windowed}
            model, feeds = grouped_query(new, keys.shape[2], total, **settings)
            feeds |= {"k": normal(1, new, 16, seed=total), "old_k": keys, "old_v": values}
            result, *caches[is_windowed] = run(model, feeds).values()
            results.append(result)
        np.testing.assert_allclose(*results, atol=1e-5)
        np.testing.assert_array_equal(
            caches[1][0][:, :, :4], with_onnxruntime(model, feeds)[1][:, :, :4]
        )


def test_a_quantized_lstm_is_close():
    assert_agrees(*quantized_lstm(), atol=0.02)


def test_four_bit_codes_in_a_constant_behind_a_transpose():
    model, feeds = transposed_codes()
    x, y = feeds["x"], run(model, feeds)["y"]
    np.testing.assert_allclose(y, x @ np.arange(-8, 8).reshape(2, 8).T / 2, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "settings", "mean", "deviation"),
    [
        ("RandomNormalLike", {"mean": 2.0, "scale": 0.5}, 2, 0.5),
        ("RandomNormal", {"shape": [30001]}, 0, 1),
        ("RandomUniform", {"shape": [30001], "low": -1.0, "high": 3.0}, 1, 4 / 12**0.5),
    ],
)
def test_random_numbers_are_new_on_each_run(kind, settings, mean, deviation):
    def draws(threads, **seed):
        nodes = [op(kind, "" if "shape" in settings else "p", **settings, **seed)]
        model = make_model(nodes, {}, None, {"p": np.full(30001, 0.2, "f4")})
        loaded = dt.load(model.SerializeToString(), threads=threads)
        return [loaded.run({})["y"] for _ in range(2)]

    first, second = draws(1, seed=1.0)
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], atol=0.03)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03
    np.testing.assert_array_equal(draws(2, seed=1.0), [first, second])
    assert not np.array_equal(draws(1), draws(1))


@pytest.mark.parametrize(
    ("name", "changed", "message"),
    [
        ("grouped", {"k": normal(2, 3, 7, 8)}, "multiple of the 3 heads"),
        ("grouped", {"v": normal(2, 2, 6, 6)}, "tokens of the keys"),
        ("grouped", {"m": normal(4, 7)}, r"mask has shape \[4, 7\]"),
        ("causal", {"q": normal(2, 5, 30)}, "4 whole heads"),
        ("multi-head", {"m": np.int32([1, 2, 3])}, r"mask has shape \[3\]"),
        ("convolution", {"old": normal(2, 6, 3)}, "the state"),
        ("boxes 0", {"boxes": normal(2, 29, 4)}, "tensor of boxes"),
        ("linear zeros 0", {"grid": normal(2, 3, 6, 3)}, "2 coordinates"),
        ("regions avg 0 16", {"boxes": normal(6, 5)}, "tensor of boxes"),
        ("regions avg 0 16", {"boxes": np.float32([[0, 0, 1e9, 1e9]] * 6)}, "points in a cell"),
        ("spectrum", {"x": normal(2, 10, 1)}, "a frame has 11 samples"),
        ("if True", {"flag": np.array([True, False])}, "must have one element"),
    ],
)
def test_a_bad_shape_is_named(name, changed, message):
    model, feeds = CASES[name]
    model = onnx.load_from_string(model.SerializeToString())
    for declared in model.graph.input:
        declared.ClearField("type")
    with pytest.raises(ValueError, match=message):
        run(model, feeds | changed)


def test_a_box_must_name_an_image():
    model, feeds = CASES["regions avg 0 16"]
    with pytest.raises(IndexError, match=r"batch_indices\[2\] is 2, but there are 2 images"):
        run(model, feeds | {"images": np.arange(6)})


def test_the_session_has_the_files_metadata_and_takes_one_element_for_a_scalar():
    model, _ = one("Neg", {"x": np.array(0, "i8")})
    model.producer_name, model.doc_string = "maker", "négatif"
    helper.set_model_props(model, {"names": "{0: 'cup'}"})
    ours, theirs = (own.InferenceSession(model.SerializeToString()) for own in (dt, onnxruntime))
    for name, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), name), name
    assert ours.run(None, {"x": np.int64([8])}) == ours.run(None, {"x": [8]}) == [-8]
