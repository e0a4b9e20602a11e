"""Sharded tables against one `torch.nn` table that sees the batches of all ranks."""

import copy
import itertools
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from sharded_ranks import own_rows, run
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from demitasse.torch import ShardedEmbedding, ShardedEmbeddingBag

ROWS, WIDTH = 503, 6
# For each step: each rank's number of bags, the longest bag, and how skewed the keys are. Long bags
# of spread keys go by sums, and short or skewed ones by rows.
STEPS = [
    ((4, 4, 4), 60, 1),
    ((9, 0, 2), 3, 1),
    ((0, 0, 0), 3, 1),
    ((0, 3, 1), 90, 1),
    ((30, 20, 1), 9, 40),
    ((2, 2, 2), 0, 1),
]

on_1_2_and_3_ranks = pytest.mark.parametrize("ranks", [1, 2, 3])


def whole_table(rows=ROWS, dtype=torch.float64):
    return torch.randn(rows, WIDTH, dtype=dtype, generator=torch.Generator().manual_seed(0))


def batch(step, rank, rows=ROWS, dtype=torch.float64):
    """Keys, offsets, per-sample weights, and a target for each bag."""
    bags, longest, skew = STEPS[step % len(STEPS)]
    bags = bags[rank % 3]
    seeded = {"generator": torch.Generator().manual_seed(100 * step + rank)}
    lengths = torch.randint(longest + 1, (bags,), **seeded)
    keys = (torch.rand(int(lengths.sum()), **seeded) ** skew * rows).long()
    weights = torch.randn(len(keys), dtype=dtype, **seeded).requires_grad_()
    return keys, lengths.cumsum(0) - lengths, weights, torch.randn(bags, WIDTH, **seeded).to(dtype)


def compare_training(rank, ranks, ours, theirs, optimizers, *, weighted=False):
    rows, dtype = theirs.num_embeddings, theirs.weight.dtype
    close = partial(assert_close, rtol=1e-4, atol=1e-4) if dtype == torch.float32 else assert_close

    def forward_and_backward(table, step, rank):
        keys, offsets, weights, target = batch(step, rank, rows, dtype)
        if isinstance(theirs, nn.Embedding):
            out, target = table(keys), weights.detach().unsqueeze(1)
        else:
            out = table(keys, offsets, weights if weighted else None)
        ((out - target) ** 2).sum().div(100).backward()
        return out, weights.grad

    for step in range(len(STEPS)):
        for optimizer in optimizers:
            optimizer.zero_grad()
        expected = [forward_and_backward(theirs, step, each) for each in range(ranks)]
        close(forward_and_backward(ours, step, rank), expected[rank])
        if ours.fused:
            assert ours.weight.grad is None
        else:
            assert ours.weight.grad.is_sparse == ours.sparse
            close(ours.weight.grad.to_dense(), own_rows(theirs.weight.grad.to_dense(), rank, ranks))
        for optimizer in optimizers:
            optimizer.step()
        close(ours.weight, own_rows(theirs.weight, rank, ranks))


def pair(whole, pooling, fused=None, **options):
    """Our table and PyTorch's, with the same rows."""
    ours, theirs = ShardedEmbedding, nn.Embedding
    if pooling != "none":
        ours, theirs = ShardedEmbeddingBag, nn.EmbeddingBag
        options["mode"] = "mean" if pooling == "mean" else "sum"
    return (
        ours.from_pretrained(whole, freeze=False, fused=fused, lr=0.1, **options),
        theirs.from_pretrained(whole.clone(), freeze=False, **options),
    )


POOLINGS = ["sum", "mean", "weighted", "none"]


def check_optimizers(rank, ranks):
    kinds = [
        (partial(optim.SGD, momentum=0.9), False),
        (optim.Adam, False),
        (optim.SGD, True),
        (optim.Adagrad, True),
        (optim.SparseAdam, True),
    ]
    for pooling, (kind, sparse) in itertools.product(POOLINGS, kinds):
        tables = pair(whole_table(), pooling, sparse=sparse)
        optimizers = [kind(table.parameters(), lr=0.1) for table in tables]
        compare_training(rank, ranks, *tables, optimizers, weighted=pooling == "weighted")


def check_fused_steps(rank, ranks):
    kinds = {"sgd": optim.SGD, "adagrad": optim.Adagrad}
    # Several pieces to an update, even with so small a table.
    with mock.patch("demitasse.torch._sharded._lookup._PIECE_BYTES", 1000):
        for pooling, fused in itertools.product(POOLINGS, kinds):
            ours, theirs = pair(whole_table(), pooling, fused)
            optimizers = [kinds[fused](theirs.parameters(), lr=0.1)]
            compare_training(rank, ranks, ours, theirs, optimizers, weighted=pooling == "weighted")


def check_options(rank, ranks):
    cases = [
        (whole_table(dtype=torch.float32), {}),
        (whole_table(), {"padding_idx": 0}),
        (whole_table(), {"padding_idx": -2, "sparse": True}),
        # Only the first rank has a row.
        (whole_table(rows=1), {}),
    ]
    for pooling, (whole, options) in itertools.product(POOLINGS, cases):
        tables = pair(whole, pooling, **options)
        optimizers = [optim.SGD(table.parameters(), lr=0.001) for table in tables]
        compare_training(rank, ranks, *tables, optimizers, weighted=pooling == "weighted")


def check_forms_of_input(rank, ranks):
    keys = torch.randint(ROWS, (8, 4 + rank), generator=torch.Generator().manual_seed(rank))
    weights = keys.double().cos()
    ours, theirs = pair(whole_table(), "sum")
    for arguments in [(keys,), (keys.int(),), (keys.T, None, weights.T)]:
        assert_close(ours(*arguments), theirs(*arguments))
    assert_close(copy.deepcopy(ours)(keys), theirs(keys))
    ours, theirs = pair(whole_table(), "mean", include_last_offset=True)
    arguments = keys.flatten(), torch.tensor([0, 3, 3, keys.numel()])
    assert_close(ours(*arguments), theirs(*arguments))
    ours, theirs = pair(whole_table(), "none")
    for each in [keys, keys[0, 0], keys.view(2, 4, -1), keys[:, :0]]:
        assert_close(ours(each), theirs(each))
    for pooling in ["sum", "none"]:
        ours, theirs = pair(whole_table(), pooling, max_norm=1.5)
        assert_close(ours(keys), theirs(keys))

    frozen = ShardedEmbeddingBag.from_pretrained(whole_table())
    assert_close(frozen(keys), nn.EmbeddingBag.from_pretrained(whole_table())(keys))
    frozen = ShardedEmbeddingBag.from_pretrained(whole_table(), mode="sum")
    assert not frozen(keys).requires_grad
    frozen(keys, None, weights.requires_grad_()).sum().backward()
    assert_close(weights.grad, whole_table()[keys].sum(-1))


@pytest.mark.parametrize(
    "check", [check_optimizers, check_fused_steps, check_options, check_forms_of_input]
)
@on_1_2_and_3_ranks
def test_matches_one_torch_table(ranks, check):
    run(ranks, check)


def check_fused_sgd(rank, ranks):
    ours, theirs = pair(whole_table(), "sum", "sgd")
    compare_training(rank, ranks, ours, theirs, [optim.SGD(theirs.parameters(), lr=0.1)])


def test_needs_no_process_group():
    check_fused_sgd(0, 1)
    check_forms_of_input(0, 1)


def test_ranks_need_not_divide_the_shards():
    run(7, check_fused_sgd)


def fresh_table():
    torch.manual_seed(5)
    return ShardedEmbedding(2000, 16, padding_idx=7).weight.detach()


def check_fresh_table(rank, ranks, whole):
    assert torch.equal(fresh_table(), own_rows(torch.from_numpy(whole), rank, ranks))


def test_a_seed_gives_one_table_on_any_number_of_ranks():
    whole = fresh_table()
    assert len(whole.unique(dim=0)) == len(whole)
    assert not whole[7].any()
    assert abs(whole.mean()) < 0.03
    assert abs(whole.std() - 1) < 0.03
    run(3, check_fresh_table, whole.numpy())


def check_bytes_sent(rank, ranks):
    table = ShardedEmbeddingBag(10_000, 16, mode="sum", fused="sgd")

    def bytes_sent(keys):
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            table(keys).sum().backward()
        messages = [(call.args[1], call.args[3][1 - rank]) for call in spy.call_args_list]
        return sum(rows[:count].nbytes for rows, count in messages)

    header, row = 104, 16 * 4
    spread = torch.arange(2000).view(50, 40)
    assert bytes_sent(spread) == header + 50 * (4 + 2 * row) + 1000 * 4
    assert bytes_sent(spread % 10) == header + 5 * (4 + 2 * row)


def test_the_route_that_moves_less_is_taken():
    run(2, check_bytes_sent)


def check_data_parallel(rank, ranks):
    ours, theirs = pair(whole_table(), "mean", sparse=True)
    torch.manual_seed(0)
    their_head = nn.Linear(WIDTH, WIDTH).double()
    our_head = DistributedDataParallel(copy.deepcopy(their_head))
    ours.weight.register_hook(lambda grad: grad / ranks)
    modules = nn.ModuleList([ours, theirs, our_head, their_head])
    optimizer = optim.SGD(modules.parameters(), lr=0.1)

    def loss(table, head, step, rank):
        keys, offsets, _, target = batch(step, rank)
        return (head(table(keys, offsets)) - target).square().sum() / 100

    for step in range(len(STEPS)):
        optimizer.zero_grad()
        loss(ours, our_head, step, rank).backward()
        (sum(loss(theirs, their_head, step, each) for each in range(ranks)) / ranks).backward()
        optimizer.step()
    assert_close(ours.weight, own_rows(theirs.weight, rank, ranks))
    assert_close(our_head.module.weight, their_head.weight)

    for freeze in [False, True]:
        table = ShardedEmbedding.from_pretrained(whole_table(), freeze=freeze)
        model = nn.Sequential(nn.Sequential(table), their_head)
        with pytest.raises(RuntimeError, match=r"'0.0.weight' .* inside DistributedDataParallel"):
            DistributedDataParallel(model)
        assert torch.equal(table.weight, own_rows(whole_table(), rank, ranks))

    with pytest.raises(RuntimeError, match=r"'0' .* inside DistributedDataParallel"):
        DistributedDataParallel(nn.ParameterList([table.weight, their_head.weight]))
    assert torch.equal(table.weight, own_rows(whole_table(), rank, ranks))

    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["0.0.weight"])
    assert torch.equal(DistributedDataParallel(model).module[0](torch.arange(ROWS)), whole_table())


def test_trains_beside_distributed_data_parallel():
    run(2, check_data_parallel)


def check_subgroup(rank, ranks):
    group = dist.new_group([0, 2])
    if rank == 1:
        with pytest.raises(ValueError, match="not a member"):
            ShardedEmbedding(4, 2, process_group=group)
    else:
        table = ShardedEmbedding.from_pretrained(whole_table(), process_group=group)
        assert torch.equal(table.weight, own_rows(whole_table(), rank // 2, 2))
        assert torch.equal(table(torch.arange(ROWS)), whole_table())
    dist.barrier()


def test_a_table_can_live_on_some_of_the_ranks():
    run(3, check_subgroup)
