"""Runs a function on each of several real processes, joined by Gloo on the loopback interface."""

import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import demitasse as dt

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# Only a hang comes near this.
PATIENCE_SECONDS = 120

# Ranks are forked from one server, so the slow imports happen once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["pytest", "torch._dynamo", "torch.distributed.checkpoint", "demitasse.torch"]
)


def run(ranks, function, *arguments, exit_codes=None):
    """Calls `function(rank, ranks, *arguments)` on every rank, and fails if any of them does."""
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder), ranks, function, arguments, exit_codes is None
        processes = [_CONTEXT.Process(target=_main, args=(rank, *job)) for rank in range(ranks)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + PATIENCE_SECONDS
        try:
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.join()
        reports = [path.read_text() for path in sorted(Path(folder).glob("*.failure"))]
    assert codes == (exit_codes or [0] * ranks), "\n".join(reports)


def _main(rank, folder, ranks, function, arguments, all_survive):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    dt.set_num_threads(1)
    try:
        store = dist.FileStore(str(folder / "store"), ranks)
        timeout = timedelta(seconds=PATIENCE_SECONDS / 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)
        function(rank, ranks, *arguments)
    except BaseException:
        (folder / f"{rank}.failure").write_text(f"rank {rank}: {traceback.format_exc()}")
        (folder / f"{rank}.arrived").touch()
        os._exit(1)
    if all_survive:
        meet(folder, rank, ranks)
    dist.destroy_process_group()


def meet(folder, rank, ranks):
    """A barrier without Gloo, so that a rank may leave after it and cut off no one's message."""
    (folder / f"{rank}.arrived").touch()
    while len(list(folder.glob("*.arrived"))) < ranks:
        time.sleep(0.01)


def own_rows(whole, rank, ranks):
    """The rows that a rank holds, as the manual gives them."""
    return whole[torch.arange(len(whole)) % 240 % ranks == rank]
