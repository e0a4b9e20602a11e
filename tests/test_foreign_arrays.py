"""PyTorch's tensors as the arguments of the functions on NumPy arrays."""

import numpy as np
import pytest
import torch

import demitasse as dt
import demitasse.torch as dtt


def negated(values):
    """A view with these values, whose memory has their opposites."""
    values = torch.tensor(values, dtype=torch.float32)
    view = torch.complex(torch.zeros_like(values), -values).conj().imag
    assert view.is_neg()
    return view


def test_a_lazily_negated_input_has_its_own_values():
    x = negated([1, -2])
    assert dt.add(x, 1).tolist() == [2, -1]
    assert dt.decode(x, np.uint8([1])).tolist() == [-2]
    assert dt.Workspace({"x": x})["x"].tolist() == [1, -2]
    assert dt.load(b'op { type: "Relu" input: "x" output: "y" }').run({"x": x})["y"][0] == 1
    assert dtt.add(x, x).tolist() == [2, -4]


@pytest.mark.parametrize(
    "make",
    [negated, torch.Tensor, lambda values: torch.Tensor(values).repeat_interleave(2)[::2]],
    ids=["negated", "plain", "strided"],
)
def test_a_tensor_can_be_out(make):
    out = make([1, 2])
    assert dt.add(out, np.float32([10, 20]), out=out) is out
    assert out.tolist() == [11, 22]
    dt.scatter(out, [1], [5], out=out)
    assert out.tolist() == [11, 5]
    with pytest.raises(IndexError):
        dt.scatter(np.float32([0, 0]), [2], [5], out=out)
    assert out.tolist() == [11, 5]


def test_a_lazily_conjugated_tensor_is_refused_as_complex():
    z = torch.tensor([1 + 2j]).conj()
    with pytest.raises(TypeError, match="complex64"):
        dt.negative(z)
    with pytest.raises(TypeError, match="complex64"):
        dt.negative(np.float32([1]), out=z)


def test_a_sharded_table_takes_lazily_negated_weights_and_gradients():
    table = dtt.ShardedEmbeddingBag.from_pretrained(negated([[1], [2]]), freeze=False, mode="sum")
    sums = table(torch.tensor([[1]]), per_sample_weights=negated([[3]]))
    sums.backward(negated([[5]]))
    assert (sums.tolist(), table.weight.grad.tolist()) == ([[6]], [[0], [15]])
