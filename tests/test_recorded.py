"""The cases and the nets that were recorded from Caffe2 and Paddle. See data/README.md."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest

import demitasse as dt

# No attribute in these nets is unknown.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DATA = Path(__file__).parent / "data"
CASES = [
    pytest.param(suite.stem, case, id=f"{suite.stem}/{case['name']}")
    for suite in sorted(DATA.glob("recorded/*.jsonl"))
    for case in map(json.loads, suite.read_text().splitlines())
]
MODELS = sorted(path.parent for path in DATA.glob("caffe2/*/predict_net.pb"))


@functools.cache
def arrays(path):
    with np.load(path) as archive:
        return dict(archive)


def assert_matches(got, want, rtol, atol):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind != "f":
        np.testing.assert_array_equal(got, want)
        return
    np.testing.assert_allclose(got, want, rtol, atol)
    if rtol == atol == 0:
        assert np.all(np.isnan(want) | (np.signbit(got) == np.signbit(want)))


def test_no_case_has_gone_missing():
    assert (len(CASES), len(MODELS)) == (2283, 5)


@pytest.mark.parametrize(("suite", "case"), CASES)
def test_case(suite, case):
    recorded, net = arrays(DATA / f"recorded/{suite}.npz"), case["net"].encode()
    inputs = {blob: recorded[f"{case['name']}/in/{blob}"] for blob in case["inputs"]}
    if "error" in case:
        with pytest.raises((IndexError, TypeError, ValueError)) as refusal:
            dt.load(net).run(inputs)
        assert "operators that are not supported" not in str(refusal.value)
        return
    outputs = dt.load(net).run(inputs)
    for blob in case["outputs"]:
        want = recorded[f"{case['name']}/out/{blob}"]
        assert_matches(outputs[blob], want, case["rtol"], case["atol"])


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("folder", MODELS, ids=lambda folder: folder.name)
def test_model(folder, optimize):
    model = dt.load(folder / "predict_net.pb", init=folder / "init_net.pb", optimize=optimize)
    outputs = model.run(arrays(folder / "inputs.npz"))
    for name, want in arrays(folder / "expected.npz").items():
        assert_matches(outputs[name], want, 1e-3, 1e-4)
