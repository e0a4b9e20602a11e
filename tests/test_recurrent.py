"""RNN, GRU and LSTM against ONNX Runtime, and Brevitas's quantized LSTM against NumPy."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx_models import make_model, node
from plans import assert_passes_change_nothing, widths
from versions import is_older

import demitasse as dt

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, BATCH, FEATURES, UNITS = 6, 5, 7, 19


def operands(operator, directions=1, units=UNITS, batch=BATCH):
    """Every input of a layer, in ONNX's order."""
    rng, rows = np.random.default_rng(0), GATES[operator] * units
    shapes = {
        "x": (STEPS, batch, FEATURES),
        "w": (directions, rows, FEATURES),
        "r": (directions, rows, units),
        "b": (directions, 2 * rows),
        "lengths": (batch,),
        "h": (directions, batch, units),
    }
    if operator == "LSTM":
        shapes |= {"c": shapes["h"], "p": (directions, 3 * units)}
    arrays = {name: rng.normal(0, 0.3, shape).astype("f4") for name, shape in shapes.items()}
    return arrays | {"lengths": np.resize(np.int32([3, STEPS, 0, 1, 5]), batch)}


def layer(operator, arrays, given=None, **attributes):
    """A file whose inputs are those `given`, by default `x`. An array of None is left out."""
    names = [name if array is not None else "" for name, array in arrays.items()]
    outputs = ["y", "last_h", "last_c"][: 3 if operator == "LSTM" else 2]
    present = {name: arrays[name] for name in names if name}
    inputs = {name: present.pop(name) for name in given or ["x"]}
    model = make_model([node(operator, names, outputs, **attributes)], inputs, constants=present)
    return model.SerializeToString(), inputs


def check(operator, arrays, **options):
    if operator == "RNN" and arrays["lengths"] is not None and is_older("onnxruntime", "1.24"):
        # In reverse, it gives an empty sequence a last state that is not zero.
        arrays = arrays | {"lengths": np.maximum(arrays["lengths"], 1)}
    file, inputs = layer(operator, arrays, hidden_size=arrays["r"].shape[2], **options)
    expected = ort.InferenceSession(file).run(None, inputs)
    for actual, wanted in zip(dt.load(file).run(inputs).values(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=2e-5, strict=True)


@pytest.mark.parametrize("operator", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_optional_inputs(operator, direction):
    arrays = operands(operator, 2 if direction == "bidirectional" else 1)
    check(operator, arrays, direction=direction)
    check(operator, arrays, given=list(arrays), direction=direction)
    for name in list(arrays)[3:]:
        arrays[name] = None
        check(operator, arrays, direction=direction)


CELLS = [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})]


def plain_operands(operator, units, **options):
    """Without peepholes, and with weights that keep a wide layer from amplifying its roundings."""
    arrays = operands(operator, units=units, **options)
    arrays.pop("p", None)
    return arrays | {"r": arrays["r"] / np.float32(units**0.5)}


@pytest.mark.parametrize(("operator", "attributes"), CELLS)
@pytest.mark.parametrize("units", [1, 15, 16, 17, 32, 41, 64, 65])
def test_widths_around_those_of_the_narrow_loop(operator, attributes, units):
    for batch in [1, 7]:
        arrays = plain_operands(operator, units, directions=2, batch=batch)
        check(operator, arrays, direction="bidirectional", **attributes)
    check(operator, arrays, given=list(arrays), direction="bidirectional", **attributes)


def test_threads_share_the_product_of_a_lone_sequence():
    file, inputs = layer("LSTM", plain_operands("LSTM", 400, batch=1))
    one, three = (dt.load(file, threads=threads).run(inputs)["y"] for threads in [1, 3])
    np.testing.assert_array_equal(one, three)


@pytest.mark.parametrize(("operator", "attributes"), CELLS)
def test_quantized_weights_keep_their_codes(operator, attributes):
    arrays = plain_operands(operator, 192)
    codes = np.random.default_rng(2).integers(-8, 8, arrays.pop("r").shape).astype("i1")
    x = {"x": arrays.pop("x")}
    nodes = [
        node("DequantizeLinear", ["codes", "scale"], ["r"]),
        node(operator, ["x", "w", "r", "b", "lengths"], ["y"], hidden_size=192, **attributes),
    ]
    constants = arrays | {"codes": codes, "scale": np.float32(0.01)}
    file = make_model(nodes, x, constants=constants).SerializeToString()
    model = dt.load(file)
    expected = ort.InferenceSession(file).run(None, x)[0]
    np.testing.assert_allclose(model.run(x)["y"], expected, atol=2e-5)
    assert [step.weight_bits for step in model.steps() if step.kernel] == [None, 4]


def test_a_dynamically_quantized_lstm_runs_on_integers():
    rng, units = np.random.default_rng(3), 96
    x = {"x": rng.normal(size=(STEPS, BATCH, units)).astype("f4")}
    constants = {name: rng.integers(-63, 64, (1, units, 4 * units)).astype("i1") for name in "wr"}
    constants |= {"s": np.float32([0.002]), "z": np.int8([0])}
    names = ["x", "w", "r", *[""] * 5, *"szsz"]
    lstm = node("DynamicQuantizeLSTM", names, ["y"], domain="com.microsoft", hidden_size=units)
    file = make_model([lstm], x, constants=constants).SerializeToString()
    model = dt.load(file)
    expected = ort.InferenceSession(file).run(None, x)[0]
    np.testing.assert_allclose(model.run(x)["y"], expected, atol=0.03)
    assert widths(model.steps()) == ["W7A8", "W7A8"]


def test_a_layer_that_the_file_excepts_rounds_neither_its_input_nor_its_state():
    rng, units = np.random.default_rng(0), 128
    x = {"x": rng.standard_normal((STEPS, 1, units), np.float32)}
    weights = {name: np.float32(rng.integers(-7, 8, (1, units, units)) / 64) for name in "wr"}
    rnn = node("RNN", ["x", "w", "r"], ["y"], name="rnn", hidden_size=units)
    model = make_model([rnn], x, constants=weights)
    exact = dt.load(model.SerializeToString()).run(x)["y"]
    for name in "rnn", "another":
        rounding = {"demitasse.activations": "8", "demitasse.activations.except": name}
        onnx.helper.set_model_props(model, rounding)
        result = dt.load(model.SerializeToString()).run(x)["y"]
        assert np.array_equal(result, exact) == (name == "rnn")


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"clip": 0.3}),
        ("LSTM", {"clip": 0.3}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Relu", "Softsign"]}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Tanh", "Elu", "Sigmoid", "ScaledTanh", "Affine"],
                "activation_alpha": [0.3, 0.7, 1.2, 0.9],
                "activation_beta": [0.4, 0.8, 0.1],
            },
        ),
    ],
)
def test_attributes(operator, attributes):
    check(operator, operands(operator, 2), direction="bidirectional", **attributes)


@pytest.mark.parametrize("operator", GATES)
def test_the_batch_may_come_first(operator):
    arrays = operands(operator, 2)
    file, inputs = layer(operator, arrays, direction="bidirectional")
    y, *states = dt.load(file).run(inputs).values()
    swapped = {name: arrays[name].swapaxes(0, 1) for name in "xhc" if name in arrays}
    file, inputs = layer(operator, arrays | swapped, direction="bidirectional", layout=1)
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    for actual, wanted in zip(dt.load(file).run(inputs).values(), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


def test_one_model_takes_any_sizes_on_any_threads():
    arrays = operands("LSTM", 2, units=64)
    constants = {name: arrays[name] for name in "wrb"}
    nodes = [node("LSTM", ["x", *constants], ["y"], direction="bidirectional", hidden_size=64)]
    model = make_model(nodes, {"x": ("f4", ["steps", "batch", FEATURES])}, constants=constants)
    file = model.SerializeToString()
    alone, shared, peer = (
        dt.load(file, threads=1),
        dt.load(file, threads=3),
        ort.InferenceSession(file),
    )
    for steps, batch in [(1, 1), (9, 1), (4, 4), (12, 7)]:
        x = {"x": np.random.default_rng(0).normal(size=(steps, batch, FEATURES)).astype("f4")}
        np.testing.assert_allclose(alone.run(x)["y"], peer.run(None, x)[0], atol=1e-4, strict=True)
        np.testing.assert_array_equal(shared.run(x)["y"], alone.run(x)["y"])
    for steps, batch in [(0, 2), (2, 0)]:
        y = alone.run({"x": np.zeros((steps, batch, FEATURES), "f4")})["y"]
        assert y.shape == (steps, 2, batch, 64)


@pytest.mark.parametrize(
    ("changes", "attributes", "message"),
    [
        ({"x": (STEPS, FEATURES)}, {}, r"the input has shape \[6, 7\], but must have rank 3"),
        ({"x": (STEPS, BATCH, 8)}, {}, "8 channels, but the weights take 7"),
        ({"w": (1, 4, FEATURES), "b": (1, 8)}, {}, "the input's weights have 4 rows"),
        ({"r": (1, 76, 18)}, {}, r"R has shape \[1, 76, 18\]"),
        ({"b": (1, 2)}, {}, r"B has shape \[1, 2\]"),
        ({"h": (1, 0, UNITS)}, {}, r"hidden state has shape \[0, 19\], but must have \[5, 19\]"),
        ({"c": (BATCH, UNITS)}, {}, r"initial_c has shape \[5, 19\]"),
        ({"p": (1, UNITS)}, {}, r"peephole weights have shape \[19\]"),
        ({"lengths": (2,)}, {}, r"lengths has shape \[2\]"),
        ({}, {"hidden_size": 3}, "must have 3 columns"),
        ({}, {"direction": "bidirectional"}, "size 2 on axis 0 for the directions"),
        ({}, {"direction": "sideways"}, "sideways"),
        ({}, {"clip": -1.0}, "must be positive"),
        ({}, {"activations": ["Tanh"]}, "has 1 names, but must have 3"),
        ({}, {"activations": ["Tanh", "Tanh", "Cos"]}, 'activation "Cos"'),
        ({}, {"activations": ["Affine"] * 3}, "needs an alpha and a beta"),
    ],
)
def test_a_bad_layer_is_refused(changes, attributes, message):
    arrays = operands("LSTM")
    arrays |= {name: np.zeros(shape, arrays[name].dtype) for name, shape in changes.items()}
    with pytest.raises(ValueError, match=message):
        dt.load(layer("LSTM", arrays, **attributes)[0])


@pytest.mark.parametrize("length", [-1, STEPS + 1])
def test_a_length_must_fit_the_sequence(length):
    file, inputs = layer("GRU", operands("GRU"), given=["x", "lengths"])
    inputs["lengths"][3] = length
    with pytest.raises(ValueError, match=f"sequence 3 has length {length}, but .* from 0 to 6"):
        dt.load(file).run(inputs)


# The scale, the bit width, and whether it is signed, for each quantizer of a QuantLSTMCell.
QUANTIZERS = {
    "output": (1 / 32, 6, 1),
    "cell_state": (1 / 16, 5, 1),
    "input_acc": (1 / 8, 5, 1),
    "forget_acc": (1 / 4, 4, 1),
    "cell_acc": (1 / 16, 6, 1),
    "output_acc": (1 / 2, 3, 1),
    "input_sigmoid": (1 / 16, 4, 0),
    "forget_sigmoid": (1 / 32, 5, 0),
    "cell_tanh": (1 / 8, 4, 1),
    "output_sigmoid": (np.resize([1 / 8, 1 / 16], UNITS), 3, 0),
    "hidden_state_tanh": (1 / 64, 7, 1),
}


def quantize(name, values):
    scale, bits, signed = QUANTIZERS[name]
    low = -signed * 2 ** (bits - 1)
    high = low + 2**bits - 1 - (name == "output_sigmoid")
    return (np.floor if name == "cell_acc" else np.round)(
        np.clip(values / scale, low, high)
    ) * scale


def quant_lstm(x, replaced=None, **attributes):
    """A file, and its constants. Their values are short binary fractions, so every sum is exact."""
    rng = np.random.default_rng(0)
    shapes = {"h": (BATCH, UNITS), "c": (BATCH, UNITS)}
    for kind, shape in {"w": (UNITS, FEATURES), "r": (UNITS, UNITS), "b": (UNITS,)}.items():
        shapes |= {kind + gate: shape for gate in "ifco"}
    constants = {name: rng.integers(-3, 4, shape) / 8 for name, shape in shapes.items()}
    constants["bf"] = 0
    for name, (scale, bits, signed) in QUANTIZERS.items():
        constants |= {f"{name}_scale": scale, f"{name}_zero": 0, f"{name}_bits": bits}
        attributes[f"{name}_signed"] = signed
    attributes |= {"output_sigmoid_narrow_range": 1, "cell_acc_rounding_mode": "FLOOR"}
    constants = {name: np.float32(value) for name, value in (constants | (replaced or {})).items()}
    domain, outputs = "qonnx.custom_op.general", ["y", "last_h", "last_c"]
    nodes = [
        node(
            "Quant", ["x", "cell_tanh_scale", "output_zero", "cell_tanh_bits"], ["q"], domain=domain
        ),
        node("QuantLSTMCell", ["q", *constants], outputs, domain=domain, **attributes),
    ]
    return make_model(nodes, {"x": x}, constants=constants).SerializeToString(), constants


@pytest.mark.parametrize("flag", [None, "batch_first", "reverse_input", "cifg"])
def test_quant_lstm(flag):
    x = np.random.default_rng(1).integers(-8, 8, (STEPS, BATCH, FEATURES)).astype("f4") / 8
    arranged = (lambda array: array.swapaxes(0, 1)) if flag == "batch_first" else np.asarray
    file, given = quant_lstm(arranged(x), **({flag: 1} if flag else {}))

    def gate(name, x, h):
        w, r, b = (given[kind + name[0]] for kind in "wrb")
        total = quantize(f"{name}_acc", x @ w.T + h @ r.T + b)
        if name == "cell":
            return quantize("cell_tanh", np.tanh(total))
        return quantize(f"{name}_sigmoid", 1 / (1 + np.exp(-total)))

    y, h, c = np.zeros((STEPS, BATCH, UNITS)), given["h"], given["c"]
    for time in range(STEPS)[:: -1 if flag == "reverse_input" else 1]:
        i, f, g, o = (gate(name, x[time], h) for name in ["input", "forget", "cell", "output"])
        if flag == "cifg":
            f = quantize("input_sigmoid", 1.0) - i
        c = quantize("cell_state", quantize("cell_state", f * c) + quantize("cell_state", i * g))
        y[time] = h = quantize("output", o * quantize("hidden_state_tanh", np.tanh(c)))

    model = dt.load(file)
    outputs = model.run({"x": arranged(x)}).values()
    for actual, expected in zip(outputs, [arranged(y), h, c], strict=True):
        np.testing.assert_array_equal(actual, np.float32(expected), strict=True)
    assert widths(model.steps()) == ["W3A4", "W3A6"]


def test_a_quant_lstm_for_one_step_refuses_several():
    x = np.zeros((STEPS, BATCH, FEATURES), "f4")
    with pytest.raises(ValueError, match=r"time steps of .*QuantLSTMCell"):
        dt.load(quant_lstm(x[:1])[0]).run({"x": x})


@pytest.mark.parametrize("output", ["y", "last_h"])
def test_the_layer_after_a_quant_lstm_takes_levels(output):
    x = np.random.default_rng(1).normal(size=(STEPS, BATCH, FEATURES)).astype("f4")
    model = onnx.load_from_string(quant_lstm(x)[0])
    model.graph.node.append(node("MatMul", [output, "ri"], ["z"]))
    model.graph.output.add().name = "z"
    assert assert_passes_change_nothing(model.SerializeToString(), {"x": x}).any()
    assert widths(dt.load(model.SerializeToString()).steps()) == ["W3A4", "W3A6", "W3A6"]


@pytest.mark.parametrize(
    "replaced",
    [
        {"h": np.full((BATCH, UNITS), 1 / 256)},
        {"output_bits": 1},
        {"output_zero": 2},
        {"output_scale": np.resize([1 / 32, 1 / 16], UNITS)},
    ],
    ids=["first state off the grid", "signs", "zero point", "scale for each unit"],
)
def test_levels_of_the_hidden_state_change_nothing(replaced):
    x = np.random.default_rng(1).integers(-8, 8, (STEPS, BATCH, FEATURES)).astype("f4") / 8
    file, _ = quant_lstm(x, replaced)
    plain = dt.load(file, optimize=False).run({"x": x})
    for name, actual in dt.load(file).run({"x": x}).items():
        np.testing.assert_array_equal(actual, plain[name], strict=True)


@pytest.mark.parametrize(
    ("replaced", "message"),
    [
        ({"wf": np.ones((3, FEATURES))}, r"input 4 has shape \[3, 7\], but input 3 has \[19, 7\]"),
        ({"cell_state_scale": np.ones((UNITS, 1))}, r"scale of cell_state has shape \[19, 1\]"),
        ({"input_acc_bits": 0}, "input_acc: the bit width is 0"),
    ],
)
def test_a_bad_quant_lstm_is_refused(replaced, message):
    x = np.zeros((STEPS, BATCH, FEATURES), "f4")
    with pytest.raises(ValueError, match=message):
        dt.load(quant_lstm(x, replaced)[0]).run({"x": x})
