"""Files that an earlier version wrote load as they always did."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, optim

import demitasse as dt
from demitasse.torch import (
    FrozenShardedEmbeddingBag,
    ShardedEmbedding,
    ShardedEmbeddingBag,
    load_checkpoint,
)

FROZEN = Path(__file__).resolve().parent / "data/frozen"


@pytest.mark.parametrize("name", ["exact", "clustered", "quantized", "blocks", "parts"])
@pytest.mark.parametrize("options", [{}, {"optimize": False}], ids=str)
def test_a_compressed_model(name, options):
    with np.load(FROZEN / f"{name}.npz") as expected:
        y = dt.load(FROZEN / f"{name}.onnx", **options).run({"x": expected["x"]})["y"]
        np.testing.assert_allclose(y, expected["y"], rtol=1e-5, atol=1e-5, strict=True)


def test_a_compressed_model_of_float16():
    with np.load(FROZEN / "halves.npz") as expected:
        y = dt.load(FROZEN / "halves.onnx").run({"x": expected["x"]})["y"]
        assert np.linalg.norm(y - expected["y"]) < 2**-11 * np.linalg.norm(y)


@pytest.mark.parametrize("name", ["spans", "levels"])
def test_a_compressed_model_that_rounds_its_inputs(name):
    """The outputs were recorded in another runtime, which rounds only where a node says so."""
    with np.load(FROZEN / f"{name}.npz") as expected:
        model, inputs = dt.load(FROZEN / f"{name}.onnx"), {"x": expected["x"]}
        error = model.run(inputs)["y"] - expected["y"]
        assert np.linalg.norm(error) < 0.02 * np.linalg.norm(expected["y"])
        assert [step.kernel != "float" for step in model.steps(inputs) if step.kernel] == list(
            expected["rounds"]
        )


def unpack(name, folder):
    with tarfile.open(FROZEN / name) as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_of_version_1(tmp_path):
    unpack("checkpoint.tar.xz", tmp_path)
    bags, rows = ShardedEmbeddingBag(250, 2, fused="adagrad"), ShardedEmbedding(11, 2)
    model = nn.ModuleDict({"bags": bags, "rows": rows, "head": nn.Linear(2, 1)})
    optimizer = optim.Adagrad([rows.weight, *model["head"].parameters()])

    assert load_checkpoint(tmp_path, model, [optimizer]) == {"step": 3}
    assert optimizer.param_groups[0]["lr"] == 0.25
    loaded = dict([*model.named_parameters(), *model.named_buffers()])
    for name in "rows.weight", "head.weight", "head.bias":
        loaded[f"{name}.sum"] = optimizer.state[loaded[name]]["sum"]
    with np.load(FROZEN / "checkpoint.npz") as expected:
        assert loaded.keys() == set(expected)
        for name, tensor in loaded.items():
            np.testing.assert_allclose(tensor.detach(), expected[name], 1e-5, 1e-5, err_msg=name)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_of_version_2(tmp_path):
    """Two ranks saved it, after a step in which each had a gradient of 1 for every element."""
    unpack("checkpoint-2.tar.xz", tmp_path)
    bags = ShardedEmbeddingBag(250, 2, mode="sum", padding_idx=3, fused="sgd")
    rows, packed = ShardedEmbedding(11, 2), FrozenShardedEmbeddingBag(11, 2, 8, mode="sum")
    model = nn.ModuleDict({"bags": bags, "rows": rows, "packed": packed})
    optimizer = optim.Adagrad([rows.weight])

    assert load_checkpoint(tmp_path, model, [optimizer]) == {"step": 1}
    numbered = torch.arange(500.0).view(250, 2)
    torch.testing.assert_close(bags.weight, numbered)
    torch.testing.assert_close(rows.weight, numbered[:11] - 0.25)
    torch.testing.assert_close(optimizer.state[rows.weight]["sum"], torch.full((11, 2), 4.0))
    torch.testing.assert_close(packed(torch.tensor([[1, 10]])), torch.tensor([[22.0, 24.0]]))
    assert (bags.lr, optimizer.param_groups[0]["lr"]) == (0.5, 0.25)
    packed.mode = "mean"
    with pytest.raises(ValueError, match="saved with mode='sum'"):
        load_checkpoint(tmp_path, model)
