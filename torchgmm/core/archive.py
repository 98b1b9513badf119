"""The saved file: safetensors, with a format version, a kind and a JSON header. See docs/format.md."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from torchgmm.core.atomic import atomic_path

FORMAT = "torchgmm"
VERSION = 1
_VERSION_WITH_CODES = 2

Tensors = dict[str, Tensor]
Header = dict[str, Any]


class Archive(NamedTuple):
    kind: str
    tensors: Tensors
    header: Header


def nest(prefix: str, tensors: Mapping[str, Tensor | None]) -> Tensors:
    """The tensors that are present, named `prefix.name`."""
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items() if tensor is not None}


def unnest(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    start = f"{prefix}."
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}


def _version(header: Header) -> int:
    """The oldest version that can hold the contents, so that as many readers as possible open the file."""
    return _VERSION_WITH_CODES if "missing" in header.get("preprocessing", ()) else VERSION


def write(path: str | os.PathLike[str], kind: str, tensors: Mapping[str, Tensor], header: Header) -> None:
    # safetensors refuses tensors that share memory or have gaps.
    own = {name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()}
    metadata = {"format": FORMAT, "version": str(_version(header)), "kind": kind, "header": json.dumps(header)}
    with atomic_path(path) as draft:
        draft.write_bytes(safetensors.torch.save(own, metadata))


def read(path: str | os.PathLike[str]) -> Archive:
    """The file's contents, on the CPU."""
    if Path(path).is_dir():
        raise ValueError(f"{path} is a folder. Give the .safetensors file in it.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            header = _checked_header(path, metadata)
            # Copied out of the file's memory map, so that they outlive a change to the file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return Archive(metadata["kind"], tensors, header)
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, AttributeError, TypeError) as error:
        raise ValueError(
            f"{path} is cut short, damaged, or not a torchgmm file ({error}). "
            "Copy it again, or give a file written by save()."
        ) from error


def _checked_header(path: str | os.PathLike[str], metadata: dict[str, str]) -> Header:
    if metadata.get("format") != FORMAT or not metadata.get("version", "").isdecimal():
        raise ValueError(f"{path} is a safetensors file, but not a torchgmm one. Give a file written by save().")
    # A file has no higher version than its contents need, so a higher one holds something that is unknown here.
    version = int(metadata["version"])
    if version > _VERSION_WITH_CODES or version > _version(header := json.loads(metadata["header"])):
        raise ValueError(f"{path} has format version {version}, which is newer than this torchgmm. Upgrade torchgmm.")
    return header
