"""Time a training step of a sharded table beside TorchRec's row-wise sharding and plain PyTorch.

Usage: torchrun --nproc-per-node 2 benchmarks/sharded.py [--only OPTIMIZER] [--skew S] [--json FILE]

A step is a pooled lookup, its backward pass and the update of the table.
The contenders start from the same table and take turns on the same batches, and the run fails
unless they end with the same lookups. Each figure is the median over steps of the slowest rank.
--threads is for each rank.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import harness
import torch
import torch.distributed as dist
from peers import optional

import demitasse as dt
from demitasse.torch import ShardedEmbeddingBag

# Takes keys of shape [bags, keys per bag] and the gradient of the sums, and gives the sums.
Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

LR, EPS, WARM_UP_STEPS, BURST_STEPS = 0.01, 1e-3, 3, 5


def torch_optimizer(name: str) -> tuple[Any, dict[str, float]]:
    if name == "sgd":
        return torch.optim.SGD, {"lr": LR}
    return torch.optim.Adagrad, {"lr": LR, "eps": EPS}


def ours(whole: torch.Tensor, optimizer: str) -> Step:
    table = ShardedEmbeddingBag.from_pretrained(
        whole, freeze=False, mode="sum", fused=optimizer, lr=LR, eps=EPS
    )

    def step(keys: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
        sums: torch.Tensor = table(keys)
        torch.autograd.backward(sums, grad)
        return sums

    return step


def torchrec_row_wise(whole: torch.Tensor, optimizer: str) -> Step:
    """FBGEMM's fused kernel. The planner refuses row-wise on a CPU, so the plan is made by hand."""
    import torchrec
    from torchrec.distributed import comm_ops, sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    rows, width = whole.shape
    ranks, cpu = dist.get_world_size(), torch.device("cpu")
    # Sum gradients over ranks, as the others do.
    comm_ops.set_gradient_division(False)
    config = torchrec.EmbeddingBagConfig(
        name="table", num_embeddings=rows, embedding_dim=width, feature_names=["keys"]
    )
    tables = torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))
    kind, settings = torch_optimizer(optimizer)
    apply_optimizer_in_backward(kind, tables.parameters(), settings)
    sharder = EmbeddingBagCollectionSharder()
    plan = sharding_plan.construct_module_sharding_plan(
        tables,
        {"table": sharding_plan.row_wise()},
        sharder=sharder,
        local_size=ranks,
        world_size=ranks,
        device_type="cpu",
    )
    environment = torchrec.distributed.ShardingEnv.from_process_group(dist.group.WORLD)
    sharded = sharder.shard(tables, plan, environment, cpu)
    for shard in sharded.state_dict()["embedding_bags.table.weight"].local_shards():
        start = shard.metadata.shard_offsets[0]
        shard.tensor.detach().copy_(whole[start : start + len(shard.tensor)])

    def step(keys: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
        lengths = torch.full((len(keys),), keys.shape[1], dtype=torch.int32)
        batch = torchrec.KeyedJaggedTensor(["keys"], keys.flatten(), lengths=lengths)
        sums: torch.Tensor = sharded(batch).wait().values()
        torch.autograd.backward(sums, grad)
        return sums

    return step


def plain_pytorch(whole: torch.Tensor, optimizer: str) -> Step:
    """The same exchange of partial sums, with a sparse `torch.nn.EmbeddingBag` on each rank."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    table = torch.nn.EmbeddingBag(
        *whole[rank::ranks].shape, mode="sum", sparse=True, _weight=whole[rank::ranks].clone()
    )
    kind, settings = torch_optimizer(optimizer)
    updater = kind(table.parameters(), **settings)

    def step(keys: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
        owners = keys % ranks
        masks = [owners == owner for owner in range(ranks)]
        lengths = torch.stack([mask.sum(1) for mask in masks])
        asked = torch.empty_like(lengths)
        dist.all_to_all_single(asked, lengths)
        rows = torch.empty(int(asked.sum()), dtype=torch.int64)
        sent = torch.cat([keys[mask] for mask in masks]) // ranks
        dist.all_to_all_single(rows, sent, asked.sum(1).tolist(), lengths.sum(1).tolist())
        partial = table(rows, asked.flatten().cumsum(0) - asked.flatten())
        returned = torch.empty_like(partial)
        dist.all_to_all_single(returned, partial.detach())
        sums = returned.view(ranks, len(keys), -1).sum(0)
        dist.all_to_all_single(returned, grad.repeat(ranks, 1))
        updater.zero_grad()
        torch.autograd.backward(partial, returned)
        updater.step()
        return sums

    return step


def timed(step: Step, keys: torch.Tensor, grad: torch.Tensor) -> float:
    dist.barrier()
    start = time.perf_counter()
    step(keys, grad)
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def compare(optimizer: str, options: argparse.Namespace) -> harness.Row:
    torch.manual_seed(0)
    whole = torch.randn(options.rows, options.width)
    # Popular keys are spread over the table, so that no way of splitting it is favoured.
    by_popularity = torch.randperm(options.rows)
    steps = {"demitasse": ours(whole, optimizer)}
    if optional("torchrec"):
        steps["TorchRec"] = torchrec_row_wise(whole, optimizer)
    steps["plain PyTorch"] = plain_pytorch(whole, optimizer)

    torch.manual_seed(1 + dist.get_rank())
    grad = torch.randn(options.bags, options.width)

    def draw() -> torch.Tensor:
        places = torch.rand(options.bags, options.keys, dtype=torch.float64) ** options.skew
        return by_popularity[(places * options.rows).long()]

    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(options.rounds):
        batches = [draw() for _ in range(BURST_STEPS)]
        for name, step in steps.items():
            times[name] += [timed(step, keys, grad) for keys in batches]
    sums = {name: step(batches[0], grad) for name, step in steps.items()}
    for each in sums.values():
        torch.testing.assert_close(each, sums["plain PyTorch"], rtol=1e-3, atol=1e-3)
    return {
        "seconds": {who: statistics.median(each[WARM_UP_STEPS:]) for who, each in times.items()}
    }


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--bags", type=int, default=4096, help="on each rank")
    parser.add_argument("--keys", type=int, default=20, help="in each bag")
    parser.add_argument("--skew", type=float, default=1, help="1 is uniform; 8 is heavily skewed")
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    dt.set_num_threads(options.threads)
    dist.init_process_group("gloo")
    rows = [(name, compare(name, options)) for name in harness.chosen(["sgd", "adagrad"], options)]
    is_first = dist.get_rank() == 0
    dist.destroy_process_group()
    return harness.record(rows, options) if is_first else 0


if __name__ == "__main__":
    sys.exit(main())
