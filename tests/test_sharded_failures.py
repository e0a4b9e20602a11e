"""Bad arguments, bad batches on one rank, and ranks that die."""

import os
import re
import signal
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from sharded_ranks import meet, run
from torch import tensor

from demitasse.torch import ShardedEmbedding, ShardedEmbeddingBag, load_checkpoint, save_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WHOLE = torch.arange(20.0).view(10, 2)
KEYS = tensor([1, 2, 3])
BAD_BATCHES = [
    ((tensor([[1, 2], [3, 10]]),), IndexError, "input[1, 1] is 10, but the table has 10 rows"),
    ((tensor([[-1]]),), IndexError, "input[0, 0] is -1"),
    ((tensor([[2**32 + 1]]),), IndexError, "input[0, 0] is 4294967297"),
    ((tensor([[1.0]]),), TypeError, "input is torch.float32"),
    (([[1]],), TypeError, "input is of type list"),
    ((KEYS,), ValueError, "input has shape [3], but must be 1-d with offsets"),
    ((KEYS, tensor([1])), ValueError, "offsets[0] is 1"),
    ((KEYS, tensor([0, 2, 1])), ValueError, "offsets[2] is 1, but must be from 2 to 3"),
    ((KEYS, tensor([0, 4])), ValueError, "offsets[1] is 4"),
    ((KEYS, KEYS[:0]), ValueError, "offsets is empty"),
    ((KEYS, tensor([0]), torch.ones(2)), ValueError, "per_sample_weights has shape [2]"),
    ((KEYS, tensor([0]), torch.ones(3).double()), TypeError, "per_sample_weights is torch.float64"),
]


def check_bad_batches(rank, ranks):
    table = ShardedEmbeddingBag.from_pretrained(WHOLE, freeze=False, mode="sum", fused="sgd")
    rows, good = table.weight.detach().clone(), (KEYS, tensor([0]))
    for at, (bad, kind, message) in enumerate(BAD_BATCHES):
        culprit = at % ranks
        place = f"rank {culprit}: " if ranks > 1 else ""
        with pytest.raises(kind, match="^" + re.escape(place + message)):
            table(*(bad if rank == culprit else good)).sum().backward()
    with pytest.raises(IndexError, match=r"input\[0\] is 10"):
        ShardedEmbedding(10, 2)(tensor([10 if rank == 0 else 9]))
    assert torch.equal(table.weight, rows)
    assert table(*good).tolist() == [[12, 15]]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_bad_batch_on_one_rank_raises_on_all_and_changes_nothing(ranks):
    run(ranks, check_bad_batches)


def check_disagreements(rank, ranks):
    with pytest.raises(ValueError, match="embedding_dim is 2 on rank 0 and 3 on rank 1"):
        ShardedEmbedding(10, 2 + rank)(KEYS)
    with pytest.raises(ValueError, match="num_embeddings is 10 on rank 0 and 11 on rank 1"):
        ShardedEmbedding(10 + rank, 2)(KEYS)
    table = ShardedEmbeddingBag(10, 2, mode="sum")
    with pytest.raises(ValueError, match="per_sample_weights is False on rank 0 and True"):
        table(KEYS, tensor([0]), torch.ones(3) if rank else None)
    with torch.set_grad_enabled(rank == 0), pytest.raises(ValueError, match="needs a gradient"):
        table(KEYS, tensor([0]))


def test_ranks_that_disagree_all_raise():
    run(2, check_disagreements)


def check_early_table(rank, ranks, table):
    with pytest.raises(RuntimeError, match="build it after init_process_group"):
        table(KEYS)


def test_a_table_built_before_the_group_is_refused():
    run(2, check_early_table, ShardedEmbedding(10, 2))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"num_embeddings": -1}, ValueError, "num_embeddings is -1"),
        ({"embedding_dim": 0}, ValueError, "embedding_dim is 0"),
        ({"mode": "max"}, ValueError, "mode is 'max'"),
        ({"padding_idx": 10}, ValueError, "padding_idx is 10, but must be from -10 to 9"),
        ({"scale_grad_by_freq": True}, ValueError, "scale_grad_by_freq is True"),
        ({"device": "meta"}, ValueError, "device is 'meta'"),
        ({"dtype": torch.float16}, TypeError, "the table is torch.float16"),
        ({"fused": "adam"}, ValueError, "fused is 'adam'"),
        ({"lr": -1}, ValueError, "lr is -1"),
        ({"_weight": WHOLE[:9]}, ValueError, "the shape of _weight is [9, 2]"),
    ],
)
def test_bad_arguments(options, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        ShardedEmbeddingBag(**{"num_embeddings": 10, "embedding_dim": 2, **options})


def test_a_mean_takes_no_weights():
    with pytest.raises(ValueError, match="must be 'sum' with per_sample_weights"):
        ShardedEmbeddingBag(10, 2)(KEYS, tensor([0]), torch.ones(3))


def die(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)


def check_death(rank, ranks, folder, moment):
    table = ShardedEmbeddingBag.from_pretrained(WHOLE, freeze=False, fused="sgd")
    save_checkpoint(folder / "first", table)
    table(KEYS[None]).sum().backward()
    loss = table(KEYS[None]).sum()
    meet(folder, rank, ranks)
    action = {
        "forward": lambda: table(KEYS[None]),
        "backward": loss.backward,
        "save": lambda: save_checkpoint(folder / "second", table),
    }[moment]
    if rank == 1:
        # In a save, it dies after writing its first file.
        with mock.patch("os.fsync", die):
            action() if moment == "save" else die()
    with pytest.raises(RuntimeError):
        action()


@pytest.mark.parametrize("moment", ["forward", "backward", "save"])
def test_a_dead_rank_fails_the_others_and_spares_the_last_checkpoint(tmp_path, moment):
    run(3, check_death, tmp_path, moment, exit_codes=[0, -signal.SIGKILL, 0])
    assert not (tmp_path / "second/.metadata").exists()
    table = ShardedEmbeddingBag(10, 2)
    load_checkpoint(tmp_path / "first", table)
    assert torch.equal(table.weight, WHOLE)


def check_silence(rank, ranks):
    group = dist.new_group()
    table = ShardedEmbedding(10, 2, process_group=group)
    if rank == 0:
        # Set after connecting, which a busy machine may be slow to do.
        group.set_timeout(timedelta(seconds=0.5))
        start = time.monotonic()
        with pytest.raises(RuntimeError, match=r"(?i)timed out"):
            table(KEYS)
        assert time.monotonic() - start < 30
    dist.barrier()


def test_a_silent_rank_fails_the_others_within_the_timeout():
    run(2, check_silence)
