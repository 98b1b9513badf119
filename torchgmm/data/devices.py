"""Where work runs, how much it may keep there, and how rows get there and results get back."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from torchgmm.core import hardware

CPU = torch.device("cpu")
RESIDENT_BYTES = 2**27  # the largest working copy on the CPU

Block = tuple[Tensor, Tensor | None]  # rows and their weights


def working_device(device: torch.device) -> torch.device:
    """Where to compute for tensors on `device`. The work needs float64, which Apple's MPS lacks."""
    return CPU if device.type == "mps" else device


def workable(values: Tensor) -> Tensor:
    """`values` on their working device. Gradients find their way back."""
    return values.to(working_device(values.device))


def returned(values: Tensor, device: torch.device) -> Tensor:
    """A result on the user's `device`, in float32 if that has no float64."""
    narrow = values.dtype == torch.float64 and working_device(device) != device
    return (values.float() if narrow else values).to(device)


def checked_device(device: torch.device | str | int) -> torch.device:
    """The working device for the one that the user named, which must exist."""
    try:
        return working_device(torch.empty(0, dtype=torch.float32, device=device).device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"device={device!r} cannot be used ({reason}). Pass device='cpu' or a CUDA device.") from None


def best_device(rows: int, work: float) -> torch.device:
    """For data that have no device of their own, where an E-step takes `work` multiplications for each row."""
    step = work * (min(rows, hardware.SAMPLE_ROWS) + rows * hardware.WHOLE_STEPS)
    return checked_device("cuda") if step >= hardware.GPU_STEP and torch.cuda.is_available() else CPU


def copy_budget(device: torch.device) -> int:
    """The size of the largest copy of the data worth keeping on `device`."""
    if device.type != "cuda":
        return RESIDENT_BYTES
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached) // 4


def block_rows(width: int, device: torch.device) -> int:
    """Rows to handle at once: what fits the CPU's cache, or keeps a GPU busy."""
    return max(16, (2**23 if device.type == "cuda" else 2**18) // max(width, 1))


def moved(blocks: Iterable[Block], device: torch.device) -> Iterator[Block]:
    """`blocks` on `device`. Each copy to a GPU runs on a side stream while the block before it is in use."""
    if device.type != "cuda":
        yield from ((x.to(device), None if weight is None else weight.to(device)) for x, weight in blocks)
        return
    side = torch.cuda.Stream(device)

    def send(values: Tensor) -> Tensor:
        if values.device != CPU:
            return values.to(device)
        staged = torch.empty(values.shape, dtype=values.dtype, device=CPU, pin_memory=True).copy_(values)
        with torch.cuda.stream(side):
            sent = staged.to(device, non_blocking=True)
        sent.record_stream(torch.cuda.current_stream(device))
        return sent

    ready = None
    for x, weight in blocks:
        # Waiting here, not after the next copy is queued, also keeps the host from pinning far ahead of the GPU.
        side.synchronize()
        following = send(x), None if weight is None else send(weight)
        if ready is not None:
            yield ready
        ready = following
    side.synchronize()
    if ready is not None:
        yield ready
