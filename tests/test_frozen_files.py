"""Files that an earlier version wrote load as they always did."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
from torch import nn, optim

import demitasse as dt
from demitasse.torch import ShardedEmbedding, ShardedEmbeddingBag, load_checkpoint

FROZEN = Path(__file__).resolve().parent / "data/frozen"


@pytest.mark.parametrize("name", ["exact", "clustered", "quantized", "blocks"])
@pytest.mark.parametrize("options", [{}, {"optimize": False}], ids=str)
def test_a_compressed_model(name, options):
    with np.load(FROZEN / f"{name}.npz") as expected:
        y = dt.load(FROZEN / f"{name}.onnx", **options).run({"x": expected["x"]})["y"]
        np.testing.assert_allclose(y, expected["y"], rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint(tmp_path):
    with tarfile.open(FROZEN / "checkpoint.tar.xz") as archive:
        for member in archive:
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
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
