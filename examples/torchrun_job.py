"""One fit on rows that are spread over several processes, GPUs or machines.

torchrun --nproc-per-node 2 examples/torchrun_job.py
"""

import os

import torch
import torch.distributed as dist

import torchgmm


def load_shard(rank: int) -> torch.Tensor:
    """Stands in for reading this rank's files. Shards may differ in size, and in which clusters they hold."""
    centres = 3 * torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    rng = torch.Generator().manual_seed(1 + rank)
    clusters = (rank + torch.randint(3, (20_000 * (1 + rank % 2),), generator=rng)) % 4
    return centres[clusters] + torch.randn(len(clusters), 6, generator=rng)


def main() -> None:
    gpu_each = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if gpu_each:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if gpu_each else "gloo")
    shard = load_shard(dist.get_rank()).to("cuda" if gpu_each else "cpu")

    result = torchgmm.fit_select(shard, range(1, 7), process_group=dist.group.WORLD)

    if dist.get_rank() == 0:  # every rank holds the same fits; `labels` are those of its own rows
        print(result)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
