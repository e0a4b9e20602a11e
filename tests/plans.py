"""Comparing a model with and without the passes, and reading its steps."""

import numpy as np

import demitasse as dt


def assert_passes_change_nothing(model, inputs):
    plain, fast = (dt.load(model, optimize=optimize).run(inputs) for optimize in (False, True))
    for name in plain:
        np.testing.assert_array_equal(fast[name], plain[name], strict=True)
    return next(reversed(fast.values()))


def assert_close_with_and_without_passes(model, x):
    plain, fast = (dt.load(model, optimize=optimize).run({"x": x}) for optimize in (False, True))
    for name in plain:
        np.testing.assert_allclose(fast[name], plain[name], atol=1e-5, strict=True)


def check(net, x):
    """Compare both plans on `x`, and give the result and the optimized plan's steps."""
    model = net.serialize({"x": x})
    return assert_passes_change_nothing(model, {"x": x}), dt.load(model).steps()


def widths(steps):
    """Of the layers that run on levels. Which kernel does so for a small one depends on the CPU."""
    layers = (step for step in steps if step.kernel not in (None, "float"))
    return [f"W{step.weight_bits}A{step.activation_bits}" for step in layers]


def kernels(steps):
    return [step.kernel for step in steps if step.kernel]


def operators(steps):
    return [step.operator for step in steps]


def signs(net, *shape):
    return net.rng.choice([-1.0, 1.0], shape)


def image(*shape):
    return (np.random.default_rng(1).integers(-16, 17, shape) / 4).astype(np.float32)
