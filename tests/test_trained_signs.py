"""Signs as they are written for training, and the blocks of binary networks around them."""

import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from plans import assert_passes_change_nothing, image, kernels, operators, widths
from random_networks import Network
from torch import nn

import demitasse as dt

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def polynomial(x):
    inner = x.clamp(-1, 1)
    negative = (x < 0).float()
    soft = (inner * inner + 2 * inner) * negative + (2 * inner - inner * inner) * (1 - negative)
    return x.sign().detach() - soft.detach() + soft


SIGNS = {
    "plain": lambda x: x + (x.sign() - x).detach(),
    "clipped": lambda x: x.sign().detach() - x.clamp(-1, 1).detach() + x.clamp(-1, 1),
    "polynomial": polynomial,
    "tanh": lambda x: x.tanh() - (x.tanh() - x.sign()).detach(),
    "two_terms": lambda x: (x.sign() - x - x.sin()).detach() + x.sin() + x,
    "never_zero": lambda x: (2 * (x >= 0).float() - 1 + -x).detach() + x,
}


def exported(net, x, **options):
    torch.onnx.export(net, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False, **options)
    return dt.load(file.getvalue())


class Binary(nn.Module):
    """A shifted sign, a convolution with scaled signs, and batch norm."""

    def __init__(self, sign, size):
        super().__init__()
        self.sign, self.norm = sign, nn.BatchNorm2d(32)
        self.weight = nn.Parameter(torch.randn(32, 32, size, size) ** 5 / 100)
        self.shift = nn.Parameter(torch.randint(-2, 3, (1, 32, 1, 1)) / 4)
        self.norm.running_mean.normal_()

    def forward(self, x):
        w = self.weight
        scaled = w.abs().mean((1, 2, 3), keepdim=True) * w.sign()
        w = scaled.detach() - w.clamp(-1, 1).detach() + w.clamp(-1, 1)
        return self.norm(F.conv2d(self.sign(x + self.shift.expand_as(x)), w, padding="same"))


class ShiftedPRelu(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.before, self.after = (nn.Parameter(torch.randn(1, channels, 1, 1)) for _ in range(2))
        self.slopes = nn.Parameter(torch.randn(channels))

    def forward(self, x):
        return F.prelu(x + self.before.expand_as(x), self.slopes) + self.after.expand_as(x)


class Block(nn.Module):
    """ReActNet's block that doubles the channels, after one whose shortcut follows its PReLU."""

    def __init__(self, sign):
        super().__init__()
        self.stem = nn.Conv2d(32, 32, 1, bias=False)
        nn.init.dirac_(self.stem.weight)
        self.layers = nn.ModuleList(Binary(sign, size) for size in (3, 3, 1, 1))
        self.bends = nn.ModuleList(ShiftedPRelu(channels) for channels in (32, 32, 64))

    def forward(self, x):
        x = self.stem(x)
        x = self.bends[0](self.layers[0](x)) + x
        x = self.bends[1](self.layers[1](x) + x)
        return self.bends[2](torch.cat([layer(x) + x for layer in self.layers[2:]], 1))


@pytest.mark.parametrize("name", SIGNS)
@pytest.mark.parametrize("axes", [None, {"x": {0: "batch"}}])
def test_a_block_is_only_its_layers_and_their_signs(name, axes):
    torch.manual_seed(0)
    # The input has zeros, and values that a shift makes zero.
    net, x = Block(SIGNS[name]).eval(), torch.from_numpy(image(2, 32, 5, 6))
    model, feeds = exported(net, x, dynamic_axes=axes), {"x": x.numpy()}
    (y,) = model.run(feeds).values()
    np.testing.assert_allclose(y, net(x).detach(), rtol=1e-4, atol=1e-4)
    steps = model.steps(feeds)
    assert widths(steps) == ["W1A1" if name == "never_zero" else "W1A2"] * 4
    assert set(operators(steps)) <= {"Transpose", "ToLevels", "Conv", "Concat"}


def test_the_sign_is_taken_even_where_floats_would_lose_it():
    net, x = Network(), np.float32([-1e9, -0.3, 0, 1e-9, 1e9])
    net.add("Add", "x", net.add("Sub", net.add("Sign", "x"), "x"))
    (y,) = dt.load(net.serialize({"x": x})).run({"x": x}).values()
    assert y.tolist() == [-1, -1, 0, 1, 1]


@pytest.mark.parametrize("case", ["no step", "other bounds", "other value", "constant", "twice"])
def test_other_sums_stay_as_they_are(case):
    net, feeds = Network(), {"x": image(64) * 1.1, "z": image(64)[::-1] * 1e8}
    sign, clip = net.add("Sign", "x"), net.add("Clip", "x", -1, 1)
    first, less, more = {
        "no step": (net.add("Sin", "x"), "x", "x"),
        "other bounds": (sign, clip, net.add("Clip", "x", -1, 2)),
        "other value": (sign, "z", "z"),
        "constant": (sign, 1e9, 1e9),
        "twice": (net.add("Sub", sign, clip), clip, clip),
    }[case]
    net.add("Add", net.add("Sub", first, less), more)
    assert_passes_change_nothing(net.serialize(feeds), feeds)


@pytest.mark.parametrize(("error", "kernel_is_float"), [(4e-6, False), (1e-3, True)])
def test_stored_weights_may_be_a_rounding_away_from_signs(error, kernel_is_float):
    net, x = Network(), image(3, 64)
    weights = net.rng.choice([-0.02, 0.02], (64, 64)) * (
        1 + net.rng.uniform(-error, error, (64, 64))
    )
    net.add("MatMul", net.add("Sign", "x"), weights)
    model = dt.load(net.serialize({"x": x}))
    np.testing.assert_allclose(*model.run({"x": x}).values(), np.sign(x) @ weights, atol=1e-5)
    assert (kernels(model.steps()) == ["float"]) == kernel_is_float


def test_a_leaky_relu_and_the_scale_after_it_join_the_layer():
    net, x = Network(), image(7, 9)
    weights, scales = net.rng.normal(size=(9, 21)), net.rng.normal(size=21)
    net.add("Mul", net.add("LeakyRelu", net.add("MatMul", "x", weights), alpha=0.2), scales)
    model, sums = dt.load(net.serialize({"x": x})), x @ weights
    expected = np.where(sums < 0, 0.2 * sums, sums) * scales
    np.testing.assert_allclose(*model.run({"x": x}).values(), expected, atol=1e-5)
    assert operators(model.steps()) == ["MatMul"]
