"""Triton kernels for CUDA. They have not yet run on a GPU, so they serve only on request."""

import os

import torch


def enabled(device: torch.device) -> bool:
    runnable = device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
    return runnable and os.environ.get("TORCHGMM_KERNELS") == "1"
