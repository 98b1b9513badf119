"""The container of a saved model: safetensors, with a version, a kind and a JSON header. `format_1` has the keys."""

import json
import math
import os
import zlib
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from torchgmm.core.models import FACTOR_MODELS
from torchgmm.io.atomic import atomic_path

FORMAT = "torchgmm"
_LATEST_VERSION = 3
_VERSION_3_KEYS = {"covariates"}  # of a header, of its `preprocessing`, or of one of its cells
_FACTOR_NAMES = {model.name for model in FACTOR_MODELS}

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


def as_bytes(header: Header) -> Tensor:
    """A header as a `state_dict` holds it, which has nothing but tensors."""
    return torch.frombuffer(bytearray(json.dumps(header), "ascii"), dtype=torch.uint8)


def from_bytes(description: Tensor) -> Header:
    return json.loads(description.cpu().numpy().tobytes())


def same_contents(one: tuple[Tensors, Header], other: tuple[Tensors, Header]) -> bool:
    """Whether two sets of tensors and their headers would make the same file."""
    if one[1] != other[1] or one[0].keys() != other[0].keys():
        return False
    pairs = ((tensor, other[0][name]) for name, tensor in one[0].items())
    return all(a.dtype == b.dtype and torch.equal(a.cpu(), b.cpu()) for a, b in pairs)


def check_values(tensors: Mapping[str, Tensor], positive: Container[str] = ()) -> None:
    """Refuse NaN and infinity, and anything else that is not above 0 in the tensors named in `positive`."""
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel():
            low, high = map(float, tensor.aminmax())
            if not (low > (0 if name in positive else -math.inf) and high < math.inf):
                raise ValueError(f"{name} has values from {low} to {high}")


def _version(header: Header) -> int:
    """The oldest version that can hold the contents, so that as many readers as possible open the file."""
    fits = header.get("cells", [header])
    keys = set(header).union(header.get("preprocessing", ()), *fits)
    labelled_or_variational = keys & {"classes", "posterior"} or header.get("method") == "vi"
    if keys & _VERSION_3_KEYS or ("items" in keys and labelled_or_variational):
        return 3
    new_model = any("+" in fit["model"] or fit["model"] in _FACTOR_NAMES for fit in fits if "model" in fit)
    return 2 if new_model or keys & {"missing", "items"} else 1


def _checksum(tensors: Mapping[str, Tensor], header: str) -> str:
    """safetensors has none, and most flipped bits turn one plausible parameter into another."""
    crc = zlib.crc32(header.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, zlib.crc32(name.encode(), crc))
    return f"{crc:08x}"


def write(path: str | os.PathLike[str], kind: str, tensors: Mapping[str, Tensor], header: Header) -> None:
    # safetensors refuses tensors that share memory or have gaps.
    own = {name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()}
    metadata = {"format": FORMAT, "version": str(_version(header)), "kind": kind, "header": json.dumps(header)}
    metadata["crc32"] = _checksum(own, metadata["header"])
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
        if "crc32" in metadata and metadata["crc32"] != _checksum(tensors, metadata["header"]):
            raise ValueError(
                f"{path} is damaged: its contents do not match its checksum. Copy it again, or if you edited it, "
                "delete crc32 from its metadata."
            )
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
    if version > _LATEST_VERSION or version > _version(header := json.loads(metadata["header"])):
        raise ValueError(f"{path} has format version {version}, which is newer than this torchgmm. Upgrade torchgmm.")
    return header
