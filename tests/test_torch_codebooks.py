"""Trainable codebooks in a module, their files, and the example that tunes them."""

import io
import re
import runpy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import demitasse as dt
import demitasse.torch as dtt

torch.set_num_threads(1)

ROOT = Path(__file__).resolve().parent.parent


def images():
    return torch.randn(5, 8, 4, 4, generator=torch.Generator().manual_seed(0))


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(8, 32, 3),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(128, 64),
        nn.Dropout(),
        nn.Linear(64, 4),
    )


def tied_network(seed=0):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 100, bias=False))
    net[1].weight = net[0].weight
    return net


def tuned(bits):
    net = network()
    dtt.add_codebooks(net, bits)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    net(images()).square().mean().backward()
    optimizer.step()
    return net


def codebook(layer):
    return layer.parametrizations.weight.original


@pytest.mark.parametrize("bits", [1, 2, 8, 10])
def test_weights_become_what_encode_makes_of_them(bits):
    net, original = network(), network()
    dtt.add_codebooks(net, bits)
    for at in (0, 4, 6):
        entries, codes = dt.encode(original[at].weight.detach().numpy(), bits)
        np.testing.assert_array_equal(codebook(net[at]).detach(), entries)
        np.testing.assert_array_equal(net[at].weight.detach(), entries[codes])
        assert torch.equal(net[at].bias, original[at].bias)
    assert isinstance(net[1].weight, nn.Parameter)


def test_an_entry_gets_the_gradients_of_its_weights():
    net, plain = network().eval(), network().eval()
    dtt.add_codebooks(net, {"4.weight": 2})
    plain[4].weight.data = net[4].weight.detach()
    for module in (net, plain):
        module(images()).square().sum().backward()
    sums = [plain[4].weight.grad[plain[4].weight == entry].sum() for entry in codebook(net[4])]
    assert_close(codebook(net[4]).grad, torch.stack(sums), rtol=1e-4, atol=1e-5)
    assert isinstance(net[0].weight, nn.Parameter)


def test_tied_weights_stay_tied_and_frozen_ones_frozen():
    net, loaded = tied_network().requires_grad_(False), tied_network(seed=1)
    dtt.add_codebooks(net, {"1.weight": 3})
    dtt.load_codebooks(loaded, net.state_dict())
    assert [(len(p), p.requires_grad) for p in net.parameters()] == [(8, False)]
    assert [(len(p), p.requires_grad) for p in loaded.parameters()] == [(8, True)]
    assert torch.equal(loaded[0].weight, net[1].weight)


def test_a_recurrent_layer_sees_its_codebooks_change():
    layer, x = nn.GRU(4, 8), torch.ones(3, 4)
    dtt.add_codebooks(layer, 2)
    layer(x)[0].sum().backward()
    torch.optim.SGD(layer.parameters(), lr=0.1).step()
    plain = nn.GRU(4, 8)
    plain.load_state_dict({name: getattr(layer, name) for name in plain.state_dict()})
    assert_close(layer(x), plain(x))


def test_a_module_with_codebooks_compiles():
    net = tuned(2).eval()
    compiled = torch.compile(net, fullgraph=True, backend="aot_eager")
    actual, expected = (
        torch.autograd.grad(module(images()).sum(), codebook(net[0])) for module in (compiled, net)
    )
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("spoil", "bits", "error", "message"),
    [
        (lambda net: net[6].weight.data.fill_(np.nan), 2, ValueError, r"'6\.weight'.*NaN"),
        (lambda net: net[6].double(), 2, TypeError, r"'6\.weight' is torch\.float64"),
        (lambda net: net[6].to("meta"), 2, TypeError, r"'6\.weight' is on device meta"),
        (lambda net: None, 17, ValueError, "bits is 17"),
        (lambda net: None, {"0.weight": 2, "head": 2}, ValueError, "no parameter 'head'"),
        (lambda net: dtt.add_codebooks(net, 4), 2, ValueError, "no weights to encode"),
    ],
)
def test_a_refused_module_is_left_as_it_was(spoil, bits, error, message):
    net = network()
    spoil(net)
    before = [id(parameter) for parameter in net.parameters()]
    with pytest.raises(error, match=message):
        dtt.add_codebooks(net, bits)
    assert [id(parameter) for parameter in net.parameters()] == before


def test_tied_weights_cannot_have_two_widths():
    with pytest.raises(ValueError, match="has 3 bits, but is tied to weights of 2"):
        dtt.add_codebooks(tied_network(), {"0.weight": 2, "1.weight": 3})


@pytest.mark.parametrize("bits", [2, {"4.weight": 10}])
def test_a_saved_module_loads_into_a_fresh_one(bits):
    net, fresh, file = tuned(bits).eval(), network(seed=1).eval(), io.BytesIO()
    torch.save(net.state_dict(), file)
    file.seek(0)
    dtt.load_codebooks(fresh, torch.load(file))
    assert_close(fresh.state_dict(), net.state_dict(), rtol=0, atol=0)
    assert torch.equal(fresh(images()), net(images()))


@pytest.mark.parametrize(
    ("part", "value", "error", "message"),
    [
        ("original", None, ValueError, r"has codes for '0\.weight', but lacks"),
        ("original", torch.zeros(2), IndexError, "codebook has 2 entries"),
        (
            "0.codes",
            torch.zeros(3, dtype=torch.uint8),
            RuntimeError,
            r"size mismatch for 0\.weight",
        ),
        ("0.codes", None, ValueError, "state_dict has no codebooks"),
    ],
)
def test_a_damaged_state_is_refused(part, value, error, message):
    state = tuned({"0.weight": 2}).state_dict() | {f"0.parametrizations.weight.{part}": value}
    with pytest.raises(error, match=message):
        dtt.load_codebooks(network(), {key: x for key, x in state.items() if x is not None})


def weights_and_output(path, x):
    """What onnxruntime gives to each layer as its weights, and the model's output."""
    model = onnx.load(path)
    onnx.checker.check_model(model)
    layers = [node for node in model.graph.node if node.op_type in ("Conv", "Gemm")]
    model.graph.output.extend(onnx.ValueInfoProto(name=node.input[1]) for node in layers)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    y, *weights = session.run(None, {"x": x.numpy()})
    return weights, y


def test_the_exported_file_holds_the_tuned_values_exactly(tmp_path):
    net, path = tuned({"0.weight": 4, "4.weight": 2}), tmp_path / "net.onnx"
    net[1].eval()
    modes, keys = [layer.training for layer in net.modules()], list(net.state_dict())
    dtt.export_onnx(net, (images(),), path, input_names=["x"], output_names=["y"])
    assert [layer.training for layer in net.modules()] == modes
    assert list(net.state_dict()) == keys
    assert net[0].weight.grad_fn is not None

    weights, y = weights_and_output(path, images())
    for actual, at in zip(weights, (0, 4, 6), strict=True):
        np.testing.assert_array_equal(actual, net[at].weight.detach())
    expected = net.eval()(images()).detach()
    np.testing.assert_allclose(y, expected, atol=1e-5)
    np.testing.assert_allclose(dt.load(path).run({"x": images().numpy()})["y"], expected, atol=1e-5)
    stored = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    code_bits = 8 * sum(array.size for array in stored if array.dtype == np.uint8)
    assert code_bits == 4 * net[0].weight.numel() + 2 * net[4].weight.numel()


def test_tied_weights_are_exported_once(tmp_path):
    net, path, x = tied_network(), tmp_path / "net.onnx", torch.tensor([[3, 99, 0], [1, 1, 2]])
    dtt.add_codebooks(net, 8)
    dtt.export_onnx(net, (x,), path, input_names=["x"], output_names=["y"])
    y = dt.load(path).run({"x": x.numpy()})["y"]
    np.testing.assert_allclose(y, net(x).detach(), atol=1e-4)
    assert path.stat().st_size < 2 * net[0].weight.numel()


def test_a_failed_export_leaves_the_module_as_it_was(tmp_path):
    net = tuned(2)
    before = net.state_dict()
    with pytest.raises(torch.onnx.OnnxExporterError):
        dtt.export_onnx(net, (torch.zeros(3),), tmp_path / "net.onnx")
    assert net.training
    assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert list(tmp_path.iterdir()) == []


def test_a_module_without_codebooks_is_not_exported(tmp_path):
    with pytest.raises(ValueError, match="the module has no codebooks"):
        dtt.export_onnx(network(), (images(),), tmp_path / "net.onnx")


def test_the_example_wins_back_half_of_what_compressing_lost(tmp_path, capsys):
    runpy.run_path(ROOT / "examples/finetune/finetune.py")["main"](tmp_path / "net.onnx", seed=0)
    figures = re.findall(r"([\d.]+)%", capsys.readouterr().out)
    before, compressed, tuned, exported = map(float, figures)
    assert before > 95
    assert compressed < before
    assert tuned - compressed >= (before - compressed) / 2
    assert exported == pytest.approx(tuned, abs=0.15)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_blocks_are_tuned_saved_and_exported_for_the_integer_kernels(tmp_path, bits):
    def make():
        return nn.Sequential(nn.Linear(128, 48), nn.ReLU(), nn.Linear(48, 70))

    net, fresh, x = make(), make(), torch.randn(5, 128)
    original = net[0].weight.detach().clone()
    dtt.add_codebooks(net, bits, blocks=True)
    assert (net[0].weight - original).norm() < 1.7 / 2**bits * original.norm()
    before, optimizer = net[0].weight.detach(), torch.optim.Adam(net.parameters(), 0.02)
    for _ in range(3):
        net(x).square().sum().backward()
        optimizer.step()
    assert not torch.equal(net[0].weight, before)
    dtt.load_codebooks(fresh, net.state_dict())
    assert torch.equal(fresh(x), net(x))
    for activations, tolerance in (None, 1e-5), (8, 0.02):
        dtt.export_onnx(
            net, (x,), tmp_path / "net.onnx", activations=activations, input_names=["x"]
        )
        model = dt.load(tmp_path / "net.onnx")
        (y,) = model.run({"x": x.numpy()}).values()
        np.testing.assert_allclose(y, net(x).detach(), atol=tolerance)
    assert model.steps()[0].weight_bits == bits
    assert bits == 8 or model.steps()[0].kernel == "integer"
