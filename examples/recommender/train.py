"""Trains and serves a small recommender whose item table is split over the ranks.

Usage: torchrun --nproc-per-node 2 examples/recommender/train.py FOLDER [--steps N | --serve]

It resumes from the newest checkpoint in FOLDER, on any number of ranks, and adds one at the end.
Then it packs the table of liked items to 4 bits, and saves that model too. With --serve, it only
loads the newest packed model, again on any number of ranks, and scores the held-out users.
On one rank, --serve --onnx FILE also exports it, for the demitasse command or for C.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.parallel import DistributedDataParallel

import demitasse as dt
from demitasse.torch import (
    FrozenShardedEmbeddingBag,
    ShardedEmbedding,
    ShardedEmbeddingBag,
    load_checkpoint,
    save_checkpoint,
)

ITEMS, GENRES, WIDTH, BITS = 2000, 7, 16, 4
USERS_PER_STEP, HISTORY = 1536, 10
HELD_OUT_SEED = 2**31


class Recommender(nn.Module):
    """Scores a candidate item against the mean of the items that a user has liked."""

    def __init__(self, liked: nn.Module) -> None:
        super().__init__()
        self.liked = liked
        self.candidate = ShardedEmbedding(ITEMS, WIDTH, fused="adagrad", lr=0.5)
        # Only the dense layers are replicated.
        self.head = DistributedDataParallel(
            nn.Sequential(nn.Linear(WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))
        )

    def forward(self, liked: torch.Tensor, candidate: torch.Tensor) -> torch.Tensor:
        return self.head(self.liked(liked) * self.candidate(candidate)).squeeze(1)


def loss_on_users(model: Recommender, seed: int) -> torch.Tensor:
    """The loss on this rank's part of a batch of made-up users, who each like one genre."""
    generator = torch.Generator().manual_seed(seed)

    def draw(below: int, columns: int) -> torch.Tensor:
        everyone = torch.randint(below, (USERS_PER_STEP, columns), generator=generator)
        return everyone[dist.get_rank() :: dist.get_world_size()]

    # An item's genre is its number modulo GENRES.
    genre, likes = draw(GENRES, 1), draw(2, 1)
    other_genre = (genre + 1 + draw(GENRES - 1, 1)) % GENRES
    liked = draw(ITEMS // GENRES, HISTORY) * GENRES + genre
    candidate = draw(ITEMS // GENRES, 1) * GENRES + torch.where(likes == 1, genre, other_genre)
    return binary_cross_entropy_with_logits(model(liked, candidate[:, 0]), likes[:, 0].float())


@torch.no_grad()
def report(model: Recommender, step: int) -> None:
    loss, ranks = loss_on_users(model, HELD_OUT_SEED), dist.get_world_size()
    dist.all_reduce(loss)
    if dist.get_rank() == 0:
        print(f"step {step} on {ranks} ranks: held-out loss {loss / ranks:.4f}")


def train(folder: Path, steps: int) -> None:
    torch.manual_seed(0)
    liked = ShardedEmbeddingBag(ITEMS, WIDTH, mode="mean", fused="adagrad", lr=0.5)
    model = Recommender(liked)
    optimizer = torch.optim.Adam(model.head.parameters(), lr=0.01)

    # A folder without .metadata is a save that did not finish.
    newest = max(folder.glob("step-*/.metadata"), default=None)
    first = load_checkpoint(newest.parent, model, [optimizer]) if newest else 0
    last = first + steps

    report(model, first)
    for step in range(first, last):
        optimizer.zero_grad()
        # This also updates the tables.
        loss_on_users(model, seed=step).backward()
        optimizer.step()
    report(model, last)
    save_checkpoint(folder / f"step-{last:06}", model, [optimizer], extra=last)

    model.liked = FrozenShardedEmbeddingBag.from_trained(liked, BITS)
    save_checkpoint(folder / f"packed-{last:06}", model, extra=last)


def serve(folder: Path, onnx: Path | None = None) -> None:
    newest = max(folder.glob("packed-*/.metadata"), default=None)
    if newest is None:
        raise SystemExit(f"{folder} has no packed model; train one first")
    model = Recommender(FrozenShardedEmbeddingBag(ITEMS, WIDTH, BITS, mode="mean"))
    report(model, load_checkpoint(newest.parent, model))
    if onnx:
        model.head = model.head.module
        example = torch.zeros(2, HISTORY, dtype=torch.int64), torch.zeros(2, dtype=torch.int64)
        torch.onnx.export(
            model.eval(),
            example,
            onnx,
            dynamo=True,
            output_names=["score"],
            dynamic_shapes=({0: "batch"}, {0: "batch"}),
            external_data=False,
            verbose=False,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where checkpoints are kept")
    parser.add_argument("--steps", type=int, default=60, help="how many more steps to take")
    parser.add_argument("--serve", action="store_true", help="run the packed model instead")
    parser.add_argument("--onnx", type=Path, help="with --serve, export the model to this file")
    arguments = parser.parse_args()
    if arguments.onnx and not arguments.serve:
        parser.error("--onnx needs --serve")

    dt.set_num_threads(torch.get_num_threads())
    dist.init_process_group("gloo")
    if arguments.serve:
        serve(arguments.folder, arguments.onnx)
    else:
        train(arguments.folder, arguments.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
