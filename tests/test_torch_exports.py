"""Attention and embedding bags as PyTorch exports them, and the export of sharded tables."""

import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend

import demitasse as dt
from demitasse.torch import FrozenShardedEmbeddingBag, ShardedEmbeddingBag

pytestmark = pytest.mark.filterwarnings("ignore")
KEYS, OFFSETS = torch.arange(20) * 7 % 50, torch.tensor([0, 3, 3, 14])


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported_steps(module, *inputs, dynamo=False):
    """Checks that the exported module gives the module's own result."""
    if dynamo:
        program = torch.onnx.export(module.eval(), inputs, dynamo=True, verbose=False)
        model = dt.load(program.model_proto.SerializeToString())
    else:
        torch.onnx.export(
            module.eval(), inputs, file := io.BytesIO(), dynamo=False, opset_version=17
        )
        model = dt.load(file.getvalue())
    feeds = {port.name: x.numpy() for port, x in zip(model.inputs, inputs, strict=True)}
    [result] = model.run(feeds).values()
    np.testing.assert_allclose(result, module(*inputs).detach(), atol=1e-4)
    return [step.operator for step in model.steps(feeds)]


def scores(q, k):
    return q @ k.transpose(-1, -2) / 4


def repeated(x):
    return x[:, :2, None].expand(2, 2, 3, 9, 8).reshape(2, 6, 9, 8)


FORMS = {
    "guarded": attend,
    "weak fill": lambda q, k, v, m: scores(q, k).masked_fill(~m, -1e4).softmax(-1) @ v,
    "bias and fill": lambda q, k, v, m: (
        torch.where(m, scores(q, k) + torch.arange(9), -3e38).softmax(-1, dtype=torch.float32) @ v
    ),
    "repeated": lambda q, k, v, m: attend(q, repeated(k), repeated(v), m),
    "repeated keys": lambda q, k, v, m: attend(q, repeated(k), v, m),
}


@pytest.mark.parametrize(
    ("form", "dynamo"), [*((form, False) for form in FORMS), ("repeated", True)]
)
def test_attention_is_one_step(form, dynamo):
    torch.manual_seed(0)
    mask = torch.rand(2, 1, 9, 9) > 0.3
    # The default exporter masks with a finite number, so its file differs on such a row.
    mask[0, 0, 4] = dynamo
    steps = exported_steps(Function(FORMS[form]), *torch.randn(3, 2, 6, 9, 8), mask, dynamo=dynamo)
    assert "Attention" in steps
    assert not {"Softmax", "Expand", "Transpose"} & set(steps)
    assert steps.count("Mul") <= 1, "only the queries are scaled"


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(
    ("mode", "inputs"),
    [("mean", [KEYS, OFFSETS]), ("sum", [KEYS, OFFSETS, KEYS / 9]), ("sum", [KEYS.view(4, 5)])],
)
def test_an_embedding_bag_is_one_lookup(mode, inputs, dynamo):
    steps = exported_steps(nn.EmbeddingBag(50, 8, mode=mode), *inputs, dynamo=dynamo)
    assert "PooledGather" in steps
    assert "Loop" not in steps


def test_other_bags_run_as_loops():
    bag = nn.EmbeddingBag(50, 8, mode="max", padding_idx=7)
    assert "Loop" in exported_steps(bag, KEYS, OFFSETS, dynamo=True)


def test_a_masked_sum_is_one_lookup():
    module = Function(None)
    module.table = nn.Embedding(50, 8)
    module.function = lambda keys: (module.table(keys) * (keys > 9).unsqueeze(-1)).sum(1)
    assert exported_steps(module, KEYS.view(4, 5))[-1] == "PooledGather"


@pytest.mark.parametrize(
    ("bits", "settings", "inputs"),
    [
        (4, {"mode": "mean", "padding_idx": 7}, [KEYS.view(4, 5)]),
        (8, {"mode": "sum", "include_last_offset": True}, [KEYS, OFFSETS, KEYS / 9]),
        (2, {"mode": "mean"}, [KEYS, OFFSETS]),
    ],
)
def test_a_packed_table_exports(bits, settings, inputs):
    table = FrozenShardedEmbeddingBag.from_trained(ShardedEmbeddingBag(50, 24, **settings), bits)
    steps = exported_steps(table, *inputs, dynamo=True)
    assert len(inputs) > 1 or "DecodeRows" not in steps


def test_a_trained_table_exports():
    table = ShardedEmbeddingBag(50, 8, max_norm=2.5, padding_idx=7)
    assert "Loop" not in exported_steps(table, KEYS, OFFSETS, dynamo=True)
