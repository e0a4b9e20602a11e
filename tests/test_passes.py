"""The passes change how a model runs, and not what it gives."""

import numpy as np
import pytest
from plans import (
    assert_close_with_and_without_passes,
    assert_passes_change_nothing,
    check,
    image,
    kernels,
    operators,
    signs,
    widths,
)
from random_networks import QONNX, Network, RandomNetwork

import demitasse as dt


@pytest.mark.parametrize("seed", range(800))
def test_a_random_network_gives_the_same_bits(seed):
    net = RandomNetwork(seed)
    assert_passes_change_nothing(net.serialize({"x": net.input}, net.outputs), {"x": net.input})


def test_a_residual_block_is_two_steps_on_levels():
    net = Network()
    x = net.quant("x", 0.5, 2)
    for shortcut in (None, x):
        x = net.add("Conv", x, signs(net, 8, 8, 3, 3) / 8, pads=[1] * 4)
        x = net.add("BatchNormalization", x, *[[1] * 7 + [4]] * 4, epsilon=0.0)
        x = net.quant(net.add("Relu", net.add("Add", x, shortcut) if shortcut else x), 1, 2)
    net.add("Conv", x, signs(net, 1, 8, 5, 5))
    _, steps = check(net, image(1, 8, 5, 5))
    assert operators(steps) == ["ToLevels", "Transpose", "Conv", "Conv", "Conv"]
    assert widths(steps) == ["W1A2"] * 3


@pytest.mark.parametrize(("kernel", "stride", "channels"), [(7, 2, 3), (3, 1, 16)])
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_tall_8_bit_layer_is_exact_wherever_threads_cut_it(kernel, stride, channels, threads):
    dt.set_num_threads(threads)
    net = Network()
    weights = net.rng.integers(-127, 128, (20, channels, kernel, kernel)) / 128
    levels = net.quant("x", 1 / 64, 8, signed=1)
    net.add("Conv", levels, weights, pads=[kernel // 2] * 4, strides=[stride] * 2)
    _, steps = check(net, image(3, channels, 37, 55))
    assert kernels(steps) == ["integer"]


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_wide_4_bit_layer_is_exact_wherever_threads_cut_it(threads):
    dt.set_num_threads(threads)
    net = Network()
    weights = net.rng.integers(-4, 5, (130, 128, 3, 3)) / 8
    net.add("Conv", net.quant("x", 1 / 2, 4, signed=1), weights, pads=[1] * 4)
    _, steps = check(net, image(2, 128, 19, 14))
    assert any((step.microkernel or "").startswith("winograd-") for step in steps)


@pytest.mark.parametrize(("bits", "values"), [(2, [-1, 1]), (8, range(-16, 128))])
def test_a_large_dense_layer_gives_a_row_the_same_alone_as_in_a_batch(bits, values):
    net, x = Network(), image(2, 1024)
    net.add("MatMul", net.quant("x", 1 / 64, bits), net.rng.choice(values, (1024, 1030)) / 128)
    (alone, steps), (together, _) = check(net, x[:1]), check(net, x)
    np.testing.assert_array_equal(alone, together[:1])
    assert [kernel.split()[0] for kernel in kernels(steps)] == [
        "low-bit" if bits == 2 else "integer"
    ]


@pytest.mark.parametrize("pad_value", [0, -1, 1])
def test_im2col_and_matmul_are_one_convolution(pad_value):
    net, x = Network(), image(1, 6, 5, 3)
    weights = signs(net, 2 * 3 * 3, 4)
    geometry = {"kernel_size": [2, 3], "stride": [2, 1], "pad_amount": [1, 0, 1, 2]}
    bits = net.add("BipolarQuant", "x", 1, domain=QONNX)
    rows = net.add("Im2Col", bits, domain=QONNX, pad_value=pad_value, **geometry)
    net.add("MatMul", rows, weights)
    result, steps = check(net, x)

    border = [(0, 0), (1, 1), (0, 2), (0, 0)]
    padded = np.pad(np.where(x >= 0, 1, -1), border, constant_values=pad_value)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 3), (1, 2))[:, ::2]
    expected = np.einsum("nhwcij,ijcf->nhwf", windows, weights.reshape(2, 3, 3, 4))
    np.testing.assert_array_equal(result, expected)
    assert (operators(steps), widths(steps)) == (["ToLevels", "MatMul"], ["W1A1"])


def test_xnor_popcount_counts_agreements():
    net, x = Network(), image(3, 20)
    weights = signs(net, 20, 6) > 0
    bits = net.add("MultiThreshold", "x", [[0]], domain=QONNX, out_dtype="BINARY")
    net.add("XnorPopcountMatMul", bits, weights * 1.0, domain=QONNX)
    result, steps = check(net, x)
    np.testing.assert_array_equal(result, ((x >= 0)[:, :, None] == weights).sum(axis=1))
    assert (operators(steps), widths(steps)) == (["ToLevels", "XnorPopcountMatMul"], ["W1A1"])


def test_the_channels_last_domain_needs_no_transpose():
    net, x = Network(), image(1, 4, 4, 3)
    weights = signs(net, 5, 4, 4, 3)
    net.add("Conv", net.quant("x", 1, 2), weights, domain="qonnx.custom_op.channels_last")
    result, steps = check(net, x)
    expected = (x.round().clip(0, 3) * weights).sum(axis=(1, 2, 3))
    np.testing.assert_array_equal(result, expected.reshape(1, 1, 1, 5))
    assert operators(steps) == ["ToLevels", "Conv"]


@pytest.mark.parametrize(("mode", "pads"), [("constant", []), ("reflect", ["Pad"])])
def test_a_pad_between_layers_stays_on_levels(mode, pads):
    net = Network()
    x = net.quant(net.add("Conv", net.quant("x", 1, 2), signs(net, 4, 1, 1, 1)), 1, 2)
    x = net.add("Pad", x, np.int64([0, 0, 0, 1, 0, 0, 2, 1]), mode=mode)
    net.add("Conv", x, signs(net, 1, 4, 3, 3), pads=[1, 0, 0, 0])
    steps = [name for name in operators(check(net, image(1, 1, 5, 5))[1]) if name != "ReshapeTo"]
    assert steps == ["ToLevels", "Conv", *pads, "Conv"]


def test_a_diagonal_matrix_after_im2col_is_a_depthwise_layer():
    net = Network()
    rows = net.add("Im2Col", net.quant("x", 1, 4), domain=QONNX, kernel_size=[2, 2], stride=[1, 1])
    net.add("MatMul", rows, (net.rng.integers(-7, 8, (4, 1, 5)) * np.eye(5)).reshape(20, 5))
    assert kernels(check(net, image(1, 4, 4, 5))[1]) == ["depthwise"]


@pytest.mark.parametrize("scale", [0.1, 0.137, 0.0421])
def test_a_sum_that_cancels_stays_on_its_grid(scale):
    net = Network()
    sides = [net.quant(x, scale, 6, signed=1) for x in ("x", net.add("Abs", "x"))]
    net.add("MatMul", net.add("Add", *sides), signs(net, 8, 3))
    model, x = net.serialize({"x": (np.float32, [4, 8])}), image(4, 8)
    assert_close_with_and_without_passes(model, x)
    assert kernels(dt.load(model).steps()) == ["integer"]


def test_levels_survive_a_pad_a_sum_and_a_concatenation():
    net = Network()
    a, b = net.quant("x", 0.5, 2), net.quant(net.add("Neg", "x"), 0.5, 2)
    joined = net.add("Concat", net.add("Add", a, b), a, axis=1)
    net.add("Conv", net.add("Pad", joined, np.int64([0, 0, 1, 0] * 2)), signs(net, 4, 6, 3, 3))
    assert widths(check(net, image(1, 3, 5, 5))[1]) == ["W1A3"]


@pytest.mark.parametrize(("groups", "kernel"), [(2, "depthwise"), (1, "float")])
def test_per_channel_input_scales_fold_only_within_a_group(groups, kernel):
    net, x = Network(), image(1, 2, 4, 4)
    scale = np.reshape([0.731, np.pi / 4], (2, 1, 1))
    levels = net.quant(net.add("MaxPool", "x", kernel_shape=[1, 1]), scale, 2)
    net.add("Conv", levels, signs(net, 2, 2 // groups, 3, 3), group=groups)
    model = net.serialize({"x": x})
    assert_close_with_and_without_passes(model, x)
    assert kernels(dt.load(model).steps()) == [kernel]


@pytest.mark.parametrize(
    ("bits", "weights", "reason"),
    [(16, [[1], [-1]], "its input is not"), (2, [[1], [np.e]], "its weights are not")],
)
def test_a_float_layer_says_why(bits, weights, reason):
    net = Network()
    net.add("MatMul", net.quant("x", 0.25, bits), weights)
    layer = check(net, image(3, 2))[1][-1]
    assert layer.kernel == "float"
    assert layer.note.startswith(reason)


@pytest.mark.parametrize("bits", [2, 8])
def test_nan_reaches_the_outputs_of_its_own_sample(bits):
    net, x = Network(), image(3, 4)
    x[1, 2] = np.nan
    net.add("MatMul", net.quant("x", 0.5, bits), signs(net, 4, 2))
    result = assert_passes_change_nothing(net.serialize({"x": x[:1]}), {"x": x})
    assert np.isnan(result).tolist() == [[False] * 2, [True] * 2, [False] * 2]


def test_a_bipolar_quantizer_takes_nan_and_both_zeros():
    net = Network()
    net.add("MatMul", net.add("BipolarQuant", "x", 1, domain=QONNX), np.eye(4))
    result, steps = check(net, np.float32([[np.nan, -0.0, 0.0, -1e-45]]))
    assert (result.tolist(), widths(steps)) == ([[-1, 1, 1, -1]], ["W1A1"])


def test_a_fetched_value_is_the_one_in_the_file():
    net = RandomNetwork(3)
    model = net.serialize({"x": net.input}, net.outputs)
    names = [each.output[0] for each in net.nodes if each.op_type in ("Conv", "Flatten", "Relu")]
    plain, fast = (dt.load(model, optimize=on).run({"x": net.input}, names) for on in (False, True))
    assert list(fast) == names
    for name in names:
        np.testing.assert_allclose(fast[name], plain[name], atol=1e-5, strict=True)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_colour_image_is_quantized_and_transposed_in_one_step(batch):
    net = Network()
    net.add("Conv", net.quant("x", 0.25, 4), signs(net, 4, 3, 3, 3))
    steps = operators(check(net, image(batch, 3, 9, 7))[1])
    assert steps[:2] == ["ImageToLevels", "Conv"]


def test_a_step_shows_its_widths_and_kernel():
    net = Network()
    net.add("MatMul", net.quant("x", 1, 2), signs(net, 256, 128))
    model = dt.load(net.serialize({"x": (np.float32, ["batch", "rows", 256])}))
    step = model.steps({"x": image(2, 5, 256)})[-1]
    assert step.kernel in ("low-bit lookup", "low-bit popcount")
    assert step.microkernel.startswith(step.kernel.removeprefix("low-bit "))
    assert repr(step) == f'<demitasse.Step MatMul "v1": W1A2, {step.kernel}>'
    assert (step.shape, step.weight_bits, step.activation_bits) == ((2, 5, 128), 1, 2)
    with pytest.raises(ValueError, match=r'input "x" is missing.*give an example'):
        model.steps()


def test_weights_outlive_packing_while_something_else_reads_them():
    net, x = Network(), image(2, 3)
    weights = net.add("Mul", signs(net, 3, 3), 0.5)
    twice = net.add("MatMul", net.add("MatMul", "x", weights), weights)
    total = net.add("Add", twice, net.add("ReduceSum", weights))
    assert_passes_change_nothing(net.serialize({"x": x}, [weights, total]), {"x": x})
    with pytest.raises(ValueError, match="packed into a layer's weights"):
        dt.load(net.serialize({"x": x})).run({"x": x}, fetch=weights)
