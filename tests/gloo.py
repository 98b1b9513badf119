"""Three real gloo processes on loopback, each running a test file as a script."""

import gc
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist


def launch(script, folder, seconds):
    """Run the ranks to their end; each must exit cleanly within `seconds`."""
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "OMP_NUM_THREADS": "1",
    }
    workers = [subprocess.Popen([sys.executable, script, str(rank), folder], env=environment) for rank in range(3)]
    try:
        assert [worker.wait(seconds) for worker in workers] == [0, 0, 0]
    finally:
        for worker in workers:
            worker.kill()


def serve(run_rank, patience):
    """Be one rank of `launch`, whose collectives give up after `patience` seconds."""
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=patience), world_size=3, rank=rank)
    run_rank(rank, folder)
    # Caught errors hold the group in cycles, and gloo aborts if its threads are still at work as Python exits.
    dist.destroy_process_group()
    gc.collect()
