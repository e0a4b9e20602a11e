"""Saves and loads that would run code, lose state or change results are refused."""

import os
import pickle
import re
from fractions import Fraction

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sharded_ranks import run
from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from demitasse.torch import (
    FrozenShardedEmbeddingBag,
    ShardedEmbedding,
    ShardedEmbeddingBag,
    load_checkpoint,
    save_checkpoint,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class Counter(nn.Module):
    def __init__(self, **counts):
        super().__init__()
        self.counts = counts

    def get_extra_state(self):
        return self.counts

    def set_extra_state(self, state):
        self.counts = state


def assert_refused(path, model, message, optimizers=(), **options):
    before = [tensor.clone() for tensor in (*model.parameters(), *model.buffers())]
    with pytest.raises(ValueError, match=re.escape(message)):
        load_checkpoint(path, model, optimizers, **options)
    torch.testing.assert_close([*model.parameters(), *model.buffers()], before)


@pytest.mark.parametrize("place", ["extra", "optimizer", "index"])
def test_loading_runs_no_code(tmp_path, place):
    table, code = ShardedEmbedding(4, 2), MakesAFolder(tmp_path / "ran")
    state = {
        "model": ShardedEmbedding(4, 2).state_dict(),
        "optimizers": {"0": {"groups": {"0": ({"lr": code if place == "optimizer" else 1},)}}},
        "extra": (code if place == "extra" else None,),
    }
    dcp.save(state, checkpoint_id=tmp_path)
    if place == "index":
        (tmp_path / ".metadata").write_bytes(pickle.dumps(code))
    assert_refused(tmp_path, table, "mkdir", [optim.SGD(table.parameters())])
    assert not (tmp_path / "ran").exists()


def test_a_damaged_checkpoint_changes_nothing(tmp_path):
    save_checkpoint(tmp_path, ShardedEmbedding(4, 2))
    table, index = ShardedEmbedding(4, 2), tmp_path / ".metadata"
    [data] = tmp_path.glob("*.distcp")
    data.write_bytes(data.read_bytes()[:-100])
    assert_refused(tmp_path, table, "is cut short")
    metadata = pickle.loads(index.read_bytes())
    next(iter(metadata.storage_data.values())).relative_path = "../other"
    index.write_bytes(pickle.dumps(metadata))
    assert_refused(tmp_path, table, "only files in its own folder")
    index.write_bytes(b"")
    assert_refused(tmp_path, table, "cannot be read")


def test_what_would_not_load_is_not_saved(tmp_path):
    table, third, path = ShardedEmbedding(4, 2), Fraction(1, 3), tmp_path / "new"
    for model, optimizers, extra in [
        (table, [], [third]),
        (table, [optim.SGD(table.parameters(), lr=third)], None),
        (Counter(share=third), [], None),
    ]:
        with pytest.raises(ValueError, match=r"needs fractions\.Fraction.*safe_globals"):
            save_checkpoint(path, model, optimizers, extra=extra)
        assert not path.exists()
    with torch.serialization.safe_globals([Fraction]):
        save_checkpoint(path, table, extra=third)
        assert load_checkpoint(path, table) == third


@pytest.mark.parametrize(
    "setting",
    [
        {"mode": "sum"},
        {"padding_idx": 1},
        {"include_last_offset": True},
        {"max_norm": 1.0},
        {"norm_type": 1.0},
    ],
    ids=str,
)
def test_a_table_with_other_settings_is_refused(tmp_path, setting):
    def build(**options):
        return nn.Sequential(
            nn.Linear(2, 2), ShardedEmbeddingBag(4, 2, **{"max_norm": 2, **options})
        )

    [(name, value)], saved = setting.items(), build(**setting)
    message = f"1.weight was saved with {name}={value!r}"
    save_checkpoint(tmp_path, saved)
    assert_refused(tmp_path, build(), message)
    assert_refused(tmp_path, build(), message, strict=False)
    with pytest.raises(ValueError, match=message):
        build().load_state_dict(saved.state_dict())
    load_checkpoint(tmp_path, same := build(**setting))
    assert torch.equal(same[1].weight, saved[1].weight)


def test_a_table_that_sums_is_not_served_as_a_mean(tmp_path):
    packed = FrozenShardedEmbeddingBag.from_trained(ShardedEmbeddingBag(4, 2, mode="sum"), 8)
    save_checkpoint(tmp_path / "ours", packed)
    served = FrozenShardedEmbeddingBag(4, 2, 8)
    assert_refused(tmp_path / "ours", served, "saved with mode='sum'")

    dcp.save(packed.state_dict(), checkpoint_id=tmp_path / "torch")
    dcp.load(state := served.state_dict(), checkpoint_id=tmp_path / "torch")
    with pytest.raises(ValueError, match="saved with mode='sum'"):
        served.load_state_dict(state)


def test_a_fused_step_is_restored_or_refused(tmp_path):
    saved = ShardedEmbedding(4, 2, fused="adagrad", eps=0.5)
    saved.lr = 0.25
    save_checkpoint(tmp_path, saved)
    load_checkpoint(tmp_path, resumed := ShardedEmbedding(4, 2, fused="adagrad"))
    assert (resumed.lr, resumed.eps) == (0.25, 0.5)
    for fused in None, "sgd":
        other = ShardedEmbedding(4, 2, fused=fused)
        assert_refused(tmp_path, other, "it has adagrad_sum, which the model lacks")
        load_checkpoint(tmp_path, other, strict=False)
        assert torch.equal(other.weight, saved.weight)
        assert other.lr == 0.01


def test_extra_layers_load_only_on_request(tmp_path):
    saved = nn.Sequential(ShardedEmbedding(4, 2), nn.Linear(2, 2))
    save_checkpoint(tmp_path, saved)
    part = nn.Sequential(ShardedEmbedding(4, 2))
    assert_refused(tmp_path, part, "it has 1.weight, 1.bias, which the model lacks")
    load_checkpoint(tmp_path, part, strict=False)
    assert torch.equal(part[0].weight, saved[0].weight)
    assert_refused(tmp_path, saved.append(nn.PReLU()), "it lacks 2.weight", strict=False)


def test_a_modules_extra_state_comes_back_whole(tmp_path):
    save_checkpoint(tmp_path, Counter(seen=3, lost=[]))
    load_checkpoint(tmp_path, fresh := Counter())
    assert fresh.counts == {"seen": 3, "lost": []}


def test_another_optimizer_is_refused(tmp_path):
    def groups(*parameters):
        return [{"params": [parameter]} for parameter in parameters]

    model = nn.Linear(2, 2)
    save_checkpoint(tmp_path, model, [optim.Adam(groups(model.weight, model.bias))])
    for other in [
        optim.SGD(groups(model.weight, model.bias)),
        optim.Adam(groups(model.bias, model.weight)),
    ]:
        assert_refused(tmp_path, model, "must be as it was saved", [other])


def check_delayed_all_reduce(rank, folder):
    table, head = ShardedEmbedding(4, 2), nn.Linear(2, 1)
    before = table.weight.detach().clone()
    for model in nn.Sequential(table, head), head:
        with pytest.raises(RuntimeError, match="in delay_all_reduce_named_params belongs to a"):
            DistributedDataParallel(
                model,
                delay_all_reduce_named_params=[("0.weight", table.weight)],
                param_to_hook_all_reduce=head.weight,
            )
    assert torch.equal(table.weight, before)


def check_optimizers(rank, folder):
    table = ShardedEmbedding(4, 2)
    table(torch.arange(4)).sum().backward()
    with pytest.raises(RuntimeError, match="ZeroRedundancyOptimizer would overwrite"):
        ZeroRedundancyOptimizer(table.parameters(), optim.Adam).step()

    stateless = optim.SGD(table.parameters())
    stepped, loaded = (optim.Adam(table.parameters()) for _ in range(2))
    stateless.step()
    stepped.step()
    save_checkpoint(folder / "adam", table, [stepped])
    load_checkpoint(folder / "adam", table, [loaded])
    assert stateless.state_dict()["state"] == {}
    for optimizer in stepped, loaded:
        with pytest.raises(RuntimeError, match="only this rank's part"):
            optimizer.state_dict()


def check_ranks_that_differ(rank, folder):
    table, path = ShardedEmbedding(4, 2), folder / "differing"
    alone = [dist.new_group([each]) for each in range(2)][rank]
    torch.manual_seed(rank)
    for model, options, message in [
        (nn.Linear(2, 2), {}, "model.weight differs between rank 0 and rank 1"),
        (table, {"extra": {"seen": rank}}, "extra differs"),
        (table, {"extra": Fraction(1) if rank else None}, "rank 1: cannot save"),
        (table, {"process_group": alone}, "process_group leaves them out"),
        (ShardedEmbedding(4, 2, process_group=alone), {}, "the group of weight differs"),
    ]:
        with pytest.raises(ValueError, match=message):
            save_checkpoint(path, model, **options)
        assert not path.exists()

    # A replica's buffers differ after a step, and rank 0's are the ones that count.
    norm = nn.BatchNorm1d(1, momentum=1.0)
    replica = DistributedDataParallel(norm)
    replica(torch.full((2, 1), rank + 1.0))
    save_checkpoint(path, replica, extra=dict.fromkeys("ba" if rank else "ab", torch.ones(0)))
    load_checkpoint(path, norm)
    assert norm.running_mean == 1


def call(rank, ranks, check, folder):
    check(rank, folder)


@pytest.mark.parametrize(
    "check", [check_delayed_all_reduce, check_optimizers, check_ranks_that_differ]
)
def test_no_rank_loses_its_part(tmp_path, check):
    run(2, call, check, tmp_path)
