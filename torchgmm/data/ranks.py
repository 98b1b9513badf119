"""The processes that share a data set. Without a process group every operation is the identity."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Item = TypeVar("Item")


class Ranks:
    """Every method is a collective: all ranks must call it, in the same order."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.size = 1 if group is None else dist.get_world_size(group)
        self.rank = 0 if group is None else dist.get_rank(group)
        # Such as "cpu:gloo,cuda:nccl". The backend's name will not do: it is "undefined" where torch chose it.
        self.needs_gpu = group is not None and "cpu:" not in dist.get_backend_config(group)

    def total(self, values: Tensor) -> Tensor:
        if self.size == 1:
            return values
        summed = values.to("cuda" if self.needs_gpu else "cpu", memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(summed, group=self.group)
        return summed.to(values.device)

    def collect(self, item: Item) -> list[Item]:
        """Every rank's `item`, in rank order. Tensors in it should be on the CPU."""
        items = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item, group=self.group)
        return items

    def agree(self, item: Item) -> Item:
        """The first rank's `item`: for decisions that rounding could tip differently on different machines."""
        return self.collect(item if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def check_same(self, **options: Any) -> None:
        """Ranks with different options would fall out of step, and wait for each other or crash."""
        everyones = self.collect(options)
        if differing := [name for name in options if any(own[name] != everyones[0][name] for own in everyones)]:
            raise ValueError(f"The ranks differ in {', '.join(differing)}. Pass the same options on every rank.")

    def gather(self, values: Tensor) -> Tensor:
        if self.size == 1:
            return values
        # The copy keeps a slice from sending the whole of its storage.
        return torch.cat(self.collect(values.to("cpu", copy=True))).to(values.device)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run local work, with no collective in it; if it fails on any rank, raise on all, so that none waits."""
        if self.size == 1:
            yield
            return
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        if not self.total(torch.tensor([float(failure is not None)], device="cpu")):
            return
        reports = self.collect(None if failure is None else (isinstance(failure, ValueError), str(failure)))
        rank, (bad_input, message) = next((rank, report) for rank, report in enumerate(reports) if report)
        raise (ValueError if bad_input else RuntimeError)(f"On rank {rank}: {message}") from failure
