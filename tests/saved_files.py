"""A saved file as docs/format.md describes it, opened and altered with safetensors alone."""

import json
from contextlib import contextmanager
from typing import NamedTuple

import safetensors.torch


class Contents(NamedTuple):
    tensors: dict
    header: dict
    metadata: dict


def contents(path):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    return Contents(safetensors.torch.load(path.read_bytes()), json.loads(metadata.pop("header")), metadata)


@contextmanager
def altering(path):
    yield (file := contents(path))
    file.metadata.pop("crc32", None)
    safetensors.torch.save_file(file.tensors, path, file.metadata | {"header": json.dumps(file.header)})
