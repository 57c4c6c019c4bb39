"""Safetensors files that carry a checksum, and the version check that saved models and checkpoints share."""

import json
import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

_CHECKSUM = "crc32"


def to_safetensors(tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """From copies, since safetensors refuses shared and non-contiguous tensors."""
    copies = {name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()}
    metadata = metadata or {}
    return save(copies, metadata | {_CHECKSUM: _checksum(copies, metadata)})


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata. The checksum is checked if the file has one."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with safe_open(path, "pt") as file:
            # Copies, since the loaded tensors map a file that a later save may replace.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    recorded = metadata.pop(_CHECKSUM, None)
    if recorded is not None and recorded != _checksum(tensors, metadata):
        raise ValueError(f"{path} is damaged: its content does not match its checksum")
    return tensors, metadata


def raw_bytes(tensor: Tensor) -> memoryview:
    """The values in row-major order, for a checksum."""
    return tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data


def check_version(path: Path, version: object, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"{path} is damaged: expected its version as a number such as {newest}, got {version!r}")
    if version > newest:
        raise ValueError(f"{path} has format version {version}, newer than {newest}: upgrade attn_vlad")


def _checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    names = sorted(tensors)
    layout = [[name, str(tensors[name].dtype), list(tensors[name].shape)] for name in names]
    checksum = zlib.crc32(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in names:
        checksum = zlib.crc32(raw_bytes(tensors[name]), checksum)
    return f"{checksum:08x}"
