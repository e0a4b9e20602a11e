"""Sharded tables of packed rows, against PyTorch's lookup in the whole table."""

import pytest
import torch
from sharded_ranks import run
from torch.nn.functional import embedding_bag

from demitasse.torch import (
    FrozenShardedEmbeddingBag,
    ShardedEmbeddingBag,
    load_checkpoint,
    save_checkpoint,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

ROWS, WIDTH = 13, 8


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def whole():
    return torch.randn(ROWS, WIDTH, generator=seeded(0))


def rounded(table):
    operators = torch.ops.quantized
    return operators.embedding_bag_4bit_unpack(operators.embedding_bag_4bit_prepack(table))


def check_lookups(frozen, values, rank):
    # Long bags go by sums, and short ones by rows.
    for shape in [(1, 40), (30 + rank, 1)]:
        keys = torch.randint(ROWS, shape, generator=seeded(rank))
        weights = torch.rand(shape, generator=seeded(rank)) if frozen.mode == "sum" else None
        options = {"mode": frozen.mode, "padding_idx": frozen.padding_idx}
        expected = embedding_bag(keys, values, per_sample_weights=weights, **options)
        torch.testing.assert_close(frozen(keys, None, weights), expected, atol=1e-4, rtol=1e-4)


def freeze_and_save(rank, ranks, folder):
    for options in [{"mode": "mean", "padding_idx": 3}, {"mode": "sum"}]:
        trained = ShardedEmbeddingBag.from_pretrained(whole(), freeze=False, **options)
        frozen = FrozenShardedEmbeddingBag.from_trained(trained, 4)
        check_lookups(frozen, rounded(whole()), rank)
    save_checkpoint(folder, frozen)

    with pytest.raises(IndexError, match=r"rank 1: input\[0, 0\] is 13"):
        frozen(torch.tensor([[ROWS * rank]]))
    if rank == 1:
        trained.weight.detach()[2, 0] = torch.nan
    with pytest.raises(ValueError, match="rank 1: row 2 of the table has NaN"):
        FrozenShardedEmbeddingBag.from_trained(trained, 4)
    check_lookups(frozen, rounded(whole()), rank)


def test_a_table_is_frozen_on_two_ranks_and_served_on_one(tmp_path):
    run(2, freeze_and_save, tmp_path)
    frozen = FrozenShardedEmbeddingBag(ROWS, WIDTH, 4, mode="sum")
    load_checkpoint(tmp_path, frozen)
    assert torch.equal(frozen.weight_4bit, torch.ops.quantized.embedding_bag_4bit_prepack(whole()))
    check_lookups(frozen, rounded(whole()), 0)
    # Its rows have as many bytes.
    with pytest.raises(ValueError, match="weight_2bit"):
        load_checkpoint(tmp_path, FrozenShardedEmbeddingBag(ROWS, 2 * WIDTH, 2))


def test_max_norm_is_applied_to_a_copy():
    trained = ShardedEmbeddingBag.from_pretrained(whole().double(), max_norm=2.0)
    frozen, keys = FrozenShardedEmbeddingBag.from_trained(trained, 8), torch.arange(ROWS)[:, None]
    assert torch.equal(trained.weight, whole().double())
    torch.testing.assert_close(frozen(keys), trained(keys).float(), atol=0.01, rtol=0)


def test_a_whole_packed_table_is_loaded():
    frozen = FrozenShardedEmbeddingBag(ROWS, WIDTH, 4)
    frozen.load_state_dict({"weight_4bit": torch.ops.quantized.embedding_bag_4bit_prepack(whole())})
    check_lookups(frozen, rounded(whole()), 0)
    with pytest.raises(ValueError, match=r"the type of weight_4bit is torch\.float32"):
        frozen.load_state_dict({"weight_4bit": whole()})


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="bits is 3, but must be 8, 4 or 2"):
        FrozenShardedEmbeddingBag(ROWS, WIDTH, 3)
    with pytest.raises(ValueError, match="embedding_dim is 6, but must be a multiple of 4"):
        FrozenShardedEmbeddingBag(ROWS, 6, 2)
    with pytest.raises(TypeError, match="table is of type EmbeddingBag"):
        FrozenShardedEmbeddingBag.from_trained(torch.nn.EmbeddingBag(2, 2), 8)
    frozen = FrozenShardedEmbeddingBag(ROWS, WIDTH, 8, mode="sum")
    keys, weights = torch.tensor([[0]]), torch.ones(1, 1, requires_grad=True)
    with pytest.raises(ValueError, match="a frozen table gives none"):
        frozen(keys, None, weights)
    with torch.no_grad():
        assert not frozen(keys, None, weights).any()
