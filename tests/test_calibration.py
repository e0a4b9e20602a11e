"""What `compress` takes for samples, and how it rounds activations by them."""

import itertools
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import make_model, node
from plans import kernels
from quantized_models import with_onnxruntime
from test_compress import normal, relative_error

import demitasse as dt


@pytest.fixture
def compress(tmp_path):
    def compress(model, bits, samples, **options):
        path = tmp_path / "out.onnx"
        report = dt.compress(model.SerializeToString(), path, bits, samples, **options)
        return onnx.load(path), dt.load(path), report

    return compress


def error_on(x, model, small, loaded):
    """The worse of both runtimes."""
    [expected], [theirs] = (with_onnxruntime(each, {"x": x}) for each in (model, small))
    return max(relative_error(y, expected) for y in (theirs, loaded.run({"x": x})["y"]))


def sentences(batch="batch"):
    ports = {"x": ("f4", [batch, "length", 64])}
    return make_model([node("MatMul", ["x", "w"], ["y"])], ports, None, {"w": normal(64, 96)})


def convolutions(*weights, groups=1):
    nodes, value = [], "x"
    for index, _ in enumerate(weights):
        group = groups if index == 1 else 1
        nodes += [node("Conv", [value, f"w{index}"], [f"sums{index}"], group=group)]
        nodes += [node("Relu", [f"sums{index}"], [value := f"relu{index}"])]
    nodes[-2].output[0] = "y"
    constants = {f"w{index}": each for index, each in enumerate(weights)}
    return make_model(
        nodes[:-1], {"x": ("f4", ["n", weights[0].shape[1], 12, 12])}, None, constants
    )


def test_samples_of_any_length_give_one_file_in_every_form(compress, command):
    rows = [normal(length, 64, seed=length) for length in (40, 55, 70)]
    expected, _, _ = compress(sentences(), 4, [{"x": each[None]} for each in rows])
    assert expected != compress(sentences(), 4, None)[0]
    for samples in rows, iter(rows), [each[None] for each in rows], [(x[None],) for x in rows]:
        assert compress(sentences(), 4, samples)[0] == expected
    onnx.save(sentences(), "a.onnx")
    Path("in").mkdir()
    for each in rows:
        np.save(f"in/{len(each)}.npy", each[None])
    command("compress", "a.onnx", "--bits=4", "--calibrate=in", "--output=b.onnx")
    assert onnx.load("b.onnx") == expected


def test_a_generator_may_fill_one_array_again(compress):
    x = normal(5, 30, 64)

    def refill(buffer):
        for row in x:
            buffer[...] = row
            yield buffer

    assert compress(sentences(), 4, refill(x[0].copy()))[0] == compress(sentences(), 4, x)[0]


def test_runs_with_a_state_and_a_scalar(compress, command):
    nodes = [
        node("GRU", ["x", "w", "r", "", "", "state"], ["h"], hidden_size=64),
        node("Mul", ["h", "gain"], ["scaled"]),
        node("MatMul", ["scaled", "head"], ["y"]),
    ]
    ports = {"x": ("f4", ["time", 1, 64]), "state": ("f4", [1, 1, 64]), "gain": ("f4", [])}
    constants = {"w": normal(1, 192, 64) / 8, "r": normal(1, 192, 64, seed=1) / 8}
    model = make_model(nodes, ports, None, constants | {"head": normal(64, 32)})
    runs = [
        {"x": normal(n, 1, 64, seed=n), "state": normal(1, 1, 64, seed=n), "gain": np.float32(n)}
        for n in range(20, 26)
    ]
    small, _, report = compress(model, 4, runs)
    assert report.cosine > 0.97
    onnx.save(model, "a.onnx")
    Path("in").mkdir()
    for index, run in enumerate(runs):
        np.savez(f"in/{index}.npz", **run)
    command("compress", "a.onnx", "--bits=4", "--calibrate=in", "--output=b.onnx")
    assert onnx.load("b.onnx") == small


def test_a_last_batch_may_be_short(compress):
    x = normal(10, 20, 64)
    for samples in x, [x[:4], x[4:8], x[8:]]:
        assert compress(sentences(4), 4, samples)[2].cosine > 0.99


@pytest.mark.parametrize("count", [32, 64])
@pytest.mark.parametrize("bad", [16, 23])
def test_a_nan_is_traced_to_its_sample(compress, count, bad):
    x = normal(count, 5, 64)
    x[bad, 2, 7] = np.nan
    for samples in x, iter(x):
        with pytest.raises(ValueError, match=rf'sample {bad}, input "x" has NaN at \[0, 2, 7\]'):
            compress(sentences(), 4, samples)


def test_samples_that_tell_nothing_are_refused(compress):
    for value in 0, 1:
        flat = [np.full((length, 64), value, "f4") for length in range(3, 9)]
        with pytest.raises(ValueError, match=f'every value of input "x" is {value}'):
            compress(sentences(), 4, flat, activations=8 if value else None)
    with pytest.warns(UserWarning, match="not calibrated"):
        assert compress(sentences(), 4, flat)[0] == compress(sentences(), 4, None)[0]
    with pytest.raises(ValueError, match="no samples"):
        compress(sentences(), 4, iter([]))
    with pytest.raises(MemoryError, match="the samples up to sample"):
        compress(sentences(), 4, itertools.repeat(normal(5, 64)), max_memory=10**7)
    with pytest.raises(ValueError, match="fewer than 8 bits need samples"):
        compress(sentences(), 4, None, activations=6)
    with pytest.raises(ValueError, match="activations is 1, but must be from 2 to 8"):
        compress(sentences(), 4, normal(8, 5, 64), activations=1)


@pytest.mark.parametrize(("count", "is_held_out"), [(4, False), (8, True), (64, True)])
def test_the_result_is_judged_on_samples_that_it_has_not_seen(compress, count, is_held_out):
    assert ("held-out" in compress(sentences(), 4, normal(count, 50, 64))[2].remark) == is_held_out


def test_a_cosine_near_1_does_not_hide_changed_classes(compress):
    """Half of the classes are ruled out, which is most of what a cosine sees."""
    constants = {"w": normal(64, 2000), "b": np.arange(2000, dtype="f4") % 2 * -1000}
    ports = {"x": ("f4", ["n", 64])}
    model = make_model([node("Gemm", ["x", "w", "b"], ["y"])], ports, None, constants)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, ["n", 2000]))
    with pytest.raises(ValueError, match="keeps its top class in"):
        compress(model, 1, normal(200, 64))
    assert compress(model, 1, normal(200, 64), min_cosine=0)[2].cosine > 0.999
    assert compress(model, 6, normal(200, 64))[2].cosine > 0.999


@pytest.mark.filterwarnings("ignore:the weights are not fitted")
def test_one_outlier_does_not_set_the_range(compress):
    model, x = convolutions(normal(16, 8, 3, 3), normal(16, 16, 3, 3)), normal(32, 8, 12, 12)
    x[20, 0, 0, 0] = 999
    small, loaded, _ = compress(model, 8, x, activations=8)
    assert error_on(normal(4, 8, 12, 12, seed=1), model, small, loaded) < 0.05


@pytest.mark.parametrize("groups", [1, 2, 32])
def test_uneven_channels_are_evened_out_and_stay_on_integers(compress, groups):
    sizes = np.where(np.arange(32) % 8 == 0, 100, 1).astype("f4")
    read = np.broadcast_to(sizes.reshape(groups, 1, -1), (groups, 32 // groups, 32 // groups))
    first = normal(32, 16, 3, 3) * sizes[:, None, None, None]
    model = convolutions(
        first, normal(32, 32 // groups, 3, 3, seed=1) / read.reshape(32, -1, 1, 1), groups=groups
    )
    small, loaded, _ = compress(model, 8, normal(16, 16, 12, 12), activations=8)
    x = normal(4, 16, 12, 12, seed=2)
    assert error_on(x, model, small, loaded) < 0.04
    assert "float" not in kernels(loaded.steps({"x": x}))


@pytest.mark.parametrize("is_dense", [False, True])
def test_an_input_that_bytes_would_spoil_stays_float(compress, is_dense):
    """The layer reads small differences between large values, so only the outputs show the harm."""
    weights, x = normal(64, 64), normal(16, 64, 12, 12) + 3000 * normal(16, 1, 12, 12, seed=1)
    weights = np.sign(np.concatenate([weights[:, :32], -weights[:, :32]], 1))
    model = convolutions(weights[..., None, None])
    if is_dense:
        model, x = sentences(), x.reshape(16, 64, -1).swapaxes(1, 2).copy()
        model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights.T, "w"))
    small, loaded, _ = compress(model, 8, x, activations=8)
    assert error_on(x, model, small, loaded) < 0.01


@pytest.mark.parametrize("activations", [2, 3, 4, 5, 6, 7])
def test_narrow_activations_reach_the_layers_with_many_channels(compress, activations):
    model = convolutions(normal(32, 3, 3, 3), normal(32, 32, 3, 3), normal(32, 32, 3, 3, seed=1))
    x = normal(16, 3, 12, 12)
    small, loaded, _ = compress(model, 5, x, activations=activations, min_cosine=0)
    steps = [step for step in loaded.steps({"x": x[:1]}) if step.kernel]
    assert [step.activation_bits for step in steps] == [8, activations, activations]
    assert error_on(x, model, small, loaded) < 0.1 + 2 / 2**activations
    assert relative_error(loaded.run({"x": x})["y"], *with_onnxruntime(small, {"x": x})) < 0.01


@pytest.mark.parametrize(("bits", "activations", "reach"), [(1, 4, 1), (2, 4, 3), (4, 6, 14)])
def test_weights_suit_the_fastest_kernel(compress, bits, activations, reach):
    model, x = convolutions(normal(64, 64, 3, 3)), normal(8, 64, 12, 12)
    small, _, _ = compress(model, bits, x, activations=activations, min_cosine=0)
    [codebook] = (each for each in small.graph.initializer if each.name == "w0.codebook")
    entries = onnx.numpy_helper.to_array(codebook)
    multiples = entries / np.abs(entries).max()
    assert any(
        np.allclose(multiples * n, (multiples * n).round(), atol=1e-4) for n in range(1, reach + 1)
    )


@pytest.mark.parametrize("bits", [4, 5, 6, 7, 8])
def test_winograds_sums_of_the_weights_fit_bytes(compress, bits):
    """Smooth filters have the largest sums."""
    weights = normal(64, 64, 1, 1) + normal(64, 64, 3, 3, seed=1) / 4
    small, _, _ = compress(convolutions(weights), bits, normal(8, 64, 12, 12), activations=6)
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in small.graph.initializer}
    small.graph.output.append(onnx.helper.make_empty_tensor_value_info("w0"))
    entries = with_onnxruntime(small, {"x": normal(1, 64, 12, 12)})[1] / stored["w0.scales"]
    whole = entries * (14 if bits <= 5 else min(2 ** (bits - 1) - 1, 118))
    np.testing.assert_allclose(whole, whole.round(), atol=1e-3)
    along = np.array([[1, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 1]])
    assert np.abs(along @ whole.round() @ along.T).max() <= 127


def test_a_sample_in_the_wrong_range_does_not_bias_the_result(compress):
    model = convolutions(normal(16, 8, 3, 3), normal(16, 16, 3, 3))
    x, fresh = np.abs(normal(16, 8, 12, 12)), np.abs(normal(4, 8, 12, 12, seed=1))
    alone = error_on(fresh, model, *compress(model, 4, None)[:2])
    x[5] *= 255
    with pytest.warns(UserWarning, match="not fitted to sample 5"):
        assert error_on(fresh, model, *compress(model, 4, x)[:2]) < 1.1 * alone


def test_flat_images_are_refused_and_copies_count_once(compress):
    model = convolutions(normal(16, 3, 3, 3))
    with pytest.raises(ValueError, match="all but flat"):
        compress(model, 8, np.ones((9, 3, 12, 12), "f4") * normal(3, 1, 1), activations=8)
    x = normal(2, 3, 12, 12)
    copies, _, report = compress(model, 8, x.repeat(8, 0), activations=8)
    assert (copies, "held-out" in report.remark) == (compress(model, 8, x, activations=8)[0], False)


def test_one_sample_gets_a_range_with_room(compress):
    model = convolutions(normal(16, 8, 3, 3), normal(16, 16, 3, 3))
    small, loaded, _ = compress(model, 8, normal(1, 8, 12, 12) / 2, activations=8)
    assert error_on(normal(4, 8, 12, 12, seed=1), model, small, loaded) < 0.05


def test_options_that_change_nothing_say_so(compress):
    model, x = convolutions(normal(16, 8, 3, 3)), normal(4, 8, 12, 12)
    with pytest.warns(UserWarning, match="codes already"):
        compress(compress(model, 8, None)[0], 4, x, activations=6)
    with pytest.warns(UserWarning, match="12 bits stay in float"):
        compress(model, 12, x, activations=6)
