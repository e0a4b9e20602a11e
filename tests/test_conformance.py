"""The digit classifier in each of its forms, against the outputs of the qonnx executor."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import demitasse as dt

DATA = Path(__file__).parent / "data/digits"
FORMS = {
    "brevitas": (DATA.parents[2] / "examples/digits/model.onnx", DATA / "expected.npz"),
    "qcdq": (DATA / "qcdq.onnx", DATA / "expected.npz"),
    "thresholds": (DATA / "thresholds.onnx", DATA / "thresholds_expected.npz"),
}
every_form = pytest.mark.parametrize(("path", "expected"), FORMS.values(), ids=FORMS)


def arrays(path):
    with np.load(path) as archive:
        return dict(archive)


def assert_agrees(outputs, expected):
    """The reference sums in float32, so a rare activation near a boundary rounds the other way."""
    assert outputs.keys() == expected.keys()
    for name, want in expected.items():
        assert (outputs[name].dtype, outputs[name].shape) == (want.dtype, want.shape)
        assert np.isclose(outputs[name], want, rtol=1e-4, atol=1e-4).all(axis=1).mean() >= 0.99


@every_form
def test_the_package_agrees_with_the_reference(path, expected):
    outputs = dt.load(path).run(arrays(DATA / "inputs.npz"))
    assert_agrees(outputs, arrays(expected))
    [scores] = outputs.values()
    assert (scores.argmax(axis=1) == np.load(DATA / "labels.npy")).mean() >= 0.96


@every_form
def test_the_command_agrees_with_the_reference(cli, tmp_path, path, expected):
    output = tmp_path / "out.npz"
    subprocess.run(
        [cli, "run", path, "--input", DATA / "inputs.npz", "--output", output], check=True
    )
    assert_agrees(arrays(output), arrays(expected))


@pytest.mark.parametrize("form", FORMS)
def test_a_sample_gives_the_same_bits_in_any_batch_on_any_threads(form):
    model, [(name, x)] = dt.load(FORMS[form][0]), arrays(DATA / "inputs.npz").items()
    dt.set_num_threads(1)
    alone = [model.run({name: x[index : index + 1]}) for index in range(7)]
    for threads in (1, 2, 3):
        dt.set_num_threads(threads)
        for output, together in model.run({name: x[:7]}).items():
            assert together.tobytes() == b"".join(each[output].tobytes() for each in alone)
