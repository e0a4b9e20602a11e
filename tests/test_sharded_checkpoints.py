"""Checkpoints of sharded tables: other numbers of ranks, the stored layout, and memory."""

import contextlib
import copy
import gc
import os
import pickle
import re
import runpy
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from sharded_ranks import LOOPBACK, PATIENCE_SECONDS, own_rows, run
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from demitasse.torch import ShardedEmbedding, ShardedEmbeddingBag, load_checkpoint, save_checkpoint

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:Sparse invariant checks"
)

EXAMPLE = str(Path(__file__).parent.parent / "examples/recommender/train.py")
ROWS = 11
# How a table is built, and its optimizer.
TRAININGS = {
    "fused": ({"fused": "adagrad"}, None),
    "adam": ({}, optim.Adam),
    "sparse_adam": ({"sparse": True}, optim.SparseAdam),
    "adagrad": ({"sparse": True}, optim.Adagrad),
    "momentum": ({"sparse": True}, partial(optim.SGD, momentum=0.9)),
}


def numbered(rows):
    return torch.arange(rows * 2.0).view(rows, 2)


def build(seed, lr):
    torch.manual_seed(seed)
    model, optimizers = nn.ModuleDict(), []
    for name, (options, kind) in TRAININGS.items():
        model[name] = ShardedEmbeddingBag(ROWS, 3, dtype=torch.float64, **options)
        optimizers += [kind(model[name].parameters(), lr=lr)] if kind else []
    model["head"] = nn.Linear(3, 1, dtype=torch.float64)
    return model, [*optimizers, optim.Adam(model["head"].parameters(), lr=lr)]


def train(model, optimizers, steps, rank, ranks):
    """The ranks share out six bags, so that their number does not change the result."""
    for step in steps:
        keys = torch.randint(ROWS, (6, 2), generator=torch.Generator().manual_seed(step))
        pooled = sum(model[name](keys[rank::ranks]) for name in TRAININGS)
        model.zero_grad()
        loss = pooled.square().sum() + model["head"](torch.ones(3).double()).square().sum()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()


def start_training(rank, ranks, path):
    model, optimizers = build(seed=0, lr=0.1)
    model["head"] = DistributedDataParallel(model["head"])
    train(model, optimizers, range(3), rank, ranks)
    save_checkpoint(path, model, optimizers, extra={"step": 3, "notes": []})


def resume_training(rank, ranks, path, expected):
    model, optimizers = build(seed=1, lr=0.5)
    # Once into optimizers with no state yet, and once over the state that they then have.
    for _ in range(2):
        assert load_checkpoint(path, model, optimizers) == {"step": 3, "notes": []}
        train(model, optimizers, range(3, 6), rank, ranks)
        for name in TRAININGS:
            assert_close(model[name].weight, own_rows(torch.tensor(expected[name]), rank, ranks))
        assert_close(model["head"].weight, torch.tensor(expected["head"]))


def test_training_resumes_on_another_number_of_ranks(tmp_path):
    model, optimizers = build(seed=0, lr=0.1)
    train(model, optimizers, range(6), 0, 1)
    expected = {name: module.weight.detach().numpy() for name, module in model.items()}
    run(2, start_training, tmp_path)
    resume_training(0, 1, tmp_path, expected)
    run(1, resume_training, tmp_path, expected)
    run(3, resume_training, tmp_path, expected)


def save_state_dict(rank, ranks, path, rows):
    dcp.save(ShardedEmbedding.from_pretrained(numbered(rows)).state_dict(), checkpoint_id=path)


def load_state_dict(rank, ranks, path, rows):
    table = ShardedEmbedding(rows, 2)
    state = get_model_state_dict(table)
    dcp.load(state, checkpoint_id=path)
    set_model_state_dict(table, state)
    assert torch.equal(table(torch.arange(rows)), numbered(rows))


@pytest.mark.parametrize("rows", [1, 11, 1000])
def test_a_state_dict_goes_through_torchs_own_functions(tmp_path, rows):
    run(2, save_state_dict, tmp_path, rows)
    load_state_dict(0, 1, tmp_path, rows)
    run(3, load_state_dict, tmp_path, rows)


def test_version_1_of_the_layout(tmp_path):
    """The names and contents are spelt out here, because they must load for good."""

    def stored(name, whole):
        shards = {f"{name}.v1.{shard}": whole[shard::240].clone() for shard in range(240)}
        return {f"{name}.v1.rows": torch.empty(len(whole), 0), **shards}

    whole = numbered(250)
    state = {
        **stored("model.weight", whole),
        **stored("optimizers.0.state.weight.sum", whole + 1),
        "optimizers.0.state.weight.step": torch.tensor(4.0),
        "optimizers.0.groups.0": ({"lr": 0.25},),
        "extra": ("note",),
    }
    nested = {}
    for key, value in state.items():
        *parents, last = key.split(".")
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
        level[last] = value
    dcp.save(nested, checkpoint_id=tmp_path / "by_hand")

    table = ShardedEmbedding(250, 2)
    optimizer = optim.Adagrad(table.parameters())
    assert load_checkpoint(tmp_path / "by_hand", table, [optimizer]) == "note"
    assert torch.equal(table.weight, whole)
    assert_close(optimizer.state[table.weight], {"sum": whole + 1, "step": torch.tensor(4.0)})
    assert optimizer.param_groups[0]["lr"] == 0.25
    save_checkpoint(tmp_path / "ours", table, [optimizer])
    metadata = dcp.FileSystemReader(tmp_path / "ours").read_metadata()
    added = {"version", "model.weight.settings", "optimizers.0.description"}
    assert metadata.state_dict_metadata.keys() == state.keys() | added


def test_a_state_dict_that_was_saved_without_settings_loads(tmp_path):
    state = ShardedEmbedding.from_pretrained(numbered(ROWS)).state_dict()
    del state["weight"]["settings"]
    dcp.save(state, checkpoint_id=tmp_path)
    table = ShardedEmbedding(ROWS, 2)
    state = table.state_dict()
    dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    table.load_state_dict(state)
    assert torch.equal(table.weight, numbered(ROWS))


def test_a_small_table_is_two_files(tmp_path):
    save_checkpoint(tmp_path, ShardedEmbedding(2000, 16))
    assert len(list(tmp_path.iterdir())) == 2


def check_whole_state_dict(rank, ranks):
    table = ShardedEmbedding(500, 2)
    table.load_state_dict(nn.Embedding.from_pretrained(numbered(500)).state_dict())
    assert torch.equal(table.weight, own_rows(numbered(500), rank, ranks))


def test_the_state_dict_of_a_torch_table_loads():
    run(2, check_whole_state_dict)


def check_refusals(rank, ranks, path):
    table = ShardedEmbedding.from_pretrained(numbered(ROWS))
    save_checkpoint(path, table)
    with pytest.raises(FileExistsError, match="already holds a checkpoint"):
        save_checkpoint(path, table)
    for shape in [(ROWS - 1, 2), (ROWS + 1, 2), (ROWS, 3)]:
        other = ShardedEmbedding(*shape)
        before = other.weight.detach().clone()
        with pytest.raises(ValueError, match=r"cannot load.*Size mismatch"):
            load_checkpoint(path, other)
        with pytest.raises(ValueError, match="but must have shape"):
            other.load_state_dict(table.state_dict())
        assert torch.equal(other.weight, before)
    with pytest.raises(ValueError, match="optimizer 0 has 1 parameter groups, but 0 were saved"):
        load_checkpoint(path, table, [optim.SGD(table.parameters())])
    with pytest.raises(ValueError, match=re.escape("the layout ['v2'], but must have 'v1'")):
        table.load_state_dict({"weight": {"v2": {}}})
    with pytest.raises(FileNotFoundError):
        load_checkpoint(path / "missing", table)


def test_checkpoints_that_do_not_fit_are_refused(tmp_path):
    run(2, check_refusals, tmp_path)


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def check_memory(rank, ranks, folder):
    def life_cycle(rows, path):
        table = ShardedEmbeddingBag(rows, 64, sparse=True)
        yield "constructing", 1
        optimizer = optim.Adagrad(table.parameters())
        table(torch.randint(rows, (64, 20))).sum().backward()
        optimizer.step()
        yield "training", 2
        save_checkpoint(path, table, [optimizer])
        yield "saving", 2
        load_checkpoint(path, table, [optimizer])
        yield "loading", 2

    # A small table first, to bring in the code.
    list(life_cycle(10, folder / "small"))
    rows, start = 500_000, resident_bytes("VmRSS")
    share = rows * 64 * 4 / ranks
    for stage, shares in life_cycle(rows, folder / "large"):
        peak = (resident_bytes("VmHWM") - start) / share
        assert shares - 0.25 < peak < shares + 0.25, f"{peak:.2f} shares while {stage}"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_rank_needs_memory_only_for_its_share(tmp_path):
    run(2, check_memory, tmp_path)


def resume_example(rank, ranks, folder):
    with open(folder / f"{rank}.log", "w") as log, contextlib.redirect_stdout(log):
        example = runpy.run_path(EXAMPLE)
        example["serve"](folder)
        example["train"](folder, 30)


def test_the_example_trains_under_torchrun_and_serves_and_resumes_on_three_ranks(tmp_path):
    def losses(output):
        return [float(loss) for loss in re.findall(r"held-out loss (\S+)", output)]

    with socket.create_server(("127.0.0.1", 0)) as unused:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={unused.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    # Forked ranks need not import PyTorch again.
    torchrun += ["--start-method=fork", "--run-path"]
    result = subprocess.run(
        [*torchrun, EXAMPLE, tmp_path],
        env={**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE_SECONDS,
    )
    assert result.returncode == 0, result.stderr
    run(3, resume_example, tmp_path)

    start, saved = losses(result.stdout)
    served, loaded, end = losses((tmp_path / "0.log").read_text())
    assert end < saved < 0.8 * start
    assert loaded == pytest.approx(saved, abs=2e-4)
    assert served == pytest.approx(saved, abs=0.02)
    assert (tmp_path / "step-000090/.metadata").exists()


def small_model(wrap):
    """A model, the same with wrappers, and an optimizer that has taken a step."""
    model = nn.Sequential(ShardedEmbedding(ROWS, 2), nn.Linear(2, 1))
    optimizer = optim.Adam(model.parameters())
    model(torch.arange(ROWS)).square().sum().backward()
    optimizer.step()
    return model, wrap(model), optimizer


def compiled(module):
    return torch.compile(module, backend="eager")


WRAPPERS = {
    "plain": lambda model: model,
    "compiled": compiled,
    "compiled parts": lambda model: nn.Sequential(*map(compiled, model)),
    "compiled replica": lambda model: nn.Sequential(
        model[0], compiled(DistributedDataParallel(model[1]))
    ),
    "replica of compiled": lambda model: nn.Sequential(
        model[0], DistributedDataParallel(compiled(model[1]))
    ),
}


def load_across_wrappers(rank, ranks, folder):
    for name, wrap in WRAPPERS.items():
        for direction, (writer, reader) in enumerate(
            [(wrap, WRAPPERS["plain"]), (WRAPPERS["plain"], wrap)]
        ):
            saved, wrapped, optimizer = small_model(writer)
            save_checkpoint(folder / f"{name}{direction}", wrapped, [optimizer])
            fresh, wrapped, fresh_optimizer = small_model(reader)
            load_checkpoint(folder / f"{name}{direction}", wrapped, [fresh_optimizer])
            assert_close([*fresh.parameters()], [*saved.parameters()])
            assert_close(fresh_optimizer.state_dict()["state"], optimizer.state_dict()["state"])


def test_compiling_does_not_change_the_stored_names(tmp_path):
    run(1, load_across_wrappers, tmp_path)


@pytest.mark.parametrize("wrapper", ["plain", "compiled"])
def test_a_checkpoint_with_the_compiled_names_loads(tmp_path, wrapper):
    saved, _, _ = small_model(compiled)
    state = {f"_orig_mod.{name}": value for name, value in saved.state_dict().items()}
    del state["_orig_mod.0.weight"]["settings"]
    dcp.save({"model": state, "extra": (None,)}, checkpoint_id=tmp_path)
    fresh, wrapped, _ = small_model(WRAPPERS[wrapper])
    load_checkpoint(tmp_path, wrapped)
    assert_close([*fresh.parameters()], [*saved.parameters()])


def save_to_a_full_disk(rank, ranks, path):
    import resource

    table = ShardedEmbedding(24_000, 64)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if rank == ranks - 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    with pytest.raises(OSError, match=f"rank {ranks - 1} cannot save"):
        save_checkpoint(path, table)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    save_checkpoint(path, table, extra="second try")
    assert load_checkpoint(path, table) == "second try"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failed_save_raises_oserror_on_every_rank(tmp_path, ranks):
    run(ranks, save_to_a_full_disk, tmp_path)


def test_a_bad_path_or_extra_is_an_ordinary_exception(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="cannot save"):
        save_checkpoint(tmp_path / "file/below", ShardedEmbedding(4, 2))
    with pytest.raises(ValueError, match=r"cannot save .*lambda"):
        save_checkpoint(tmp_path / "new", ShardedEmbedding(4, 2), extra=lambda: 0)


def test_a_shallow_copy_loads_after_its_original_is_gone():
    copied, other = copy.copy(ShardedEmbedding(4, 2)), ShardedEmbedding(4, 2)
    gc.collect()
    copied.load_state_dict(other.state_dict())
    assert torch.equal(copied.weight, other.weight)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda table: pickle.loads(pickle.dumps(table))])
def test_a_copy_of_a_table_saves_and_loads_its_own_rows(clone):
    table = ShardedEmbedding.from_pretrained(numbered(ROWS))
    other = clone(table)
    other.load_state_dict({"weight": -numbered(ROWS)})
    assert torch.equal(table.weight, numbered(ROWS))
    table.load_state_dict(other.state_dict())
    assert torch.equal(table.weight, -numbered(ROWS))
