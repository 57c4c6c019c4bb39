"""Files that `torch.save` wrote before PyTorch 1.6, as many NetVLAD releases are.

Current PyTorch reads them only by running their code. Here their pickles yield inert records, and tensors are made from
those afterwards.
"""

import pickle
import struct
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from ...ops.private import PICKLED_PARAMETER, PICKLED_TENSOR

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
# Training files keep their recalls as NumPy values, which no importer needs.
_SKIPPED = {"numpy.ndarray", "numpy.dtype", "_codecs.encode"} | {
    f"numpy.{package}.multiarray.{name}" for package in ("core", "_core") for name in ("scalar", "_reconstruct")
}


class _View(NamedTuple):
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Skipped:
    def __setstate__(self, state: object) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="latin1")  # For Python 2's strings.
        self.dtypes: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        """A pickle can set attributes on what this returns, so functions are new ones each time."""
        path = f"{module}.{name}"
        if path == "collections.OrderedDict":
            return OrderedDict
        if module in ("torch", "torch.cuda") and name in _DTYPES:
            return _DTYPES[name]
        if path in PICKLED_TENSOR:
            return lambda storage, offset, shape, strides, *_: _View(storage, offset, shape, strides)
        if path == PICKLED_PARAMETER:
            return lambda view, *_: view
        if path in _SKIPPED:
            return lambda *_: _Skipped()
        raise pickle.UnpicklingError(f"GLOBAL {path} is not a tensor or a plain value")

    def persistent_load(self, record: Any) -> str:
        if record[0] != "storage":
            raise pickle.UnpicklingError(f"a {record[0]} is not a tensor or a plain value")
        _, dtype, key, _device, _count, part_of = record
        if part_of is not None:
            raise ValueError("a storage is part of another")
        self.dtypes[key] = dtype
        return key


def load_old_format(path: Path) -> Any:
    """The file's content, with the tensors in its dicts on the CPU."""
    with path.open("rb") as file:
        if _Unpickler(file).load() != _MAGIC_NUMBER:
            raise ValueError("it does not start as a checkpoint does")
        _version, _system = _Unpickler(file).load(), _Unpickler(file).load()
        reader = _Unpickler(file)
        content = reader.load()
        size = path.stat().st_size
        storages = {key: _read_storage(file, reader.dtypes[key], size) for key in _Unpickler(file).load()}
    return _with_tensors(content, storages, levels=2)


def _read_storage(file: BinaryIO, dtype: torch.dtype, file_size: int) -> Tensor:
    length = struct.unpack("<Q", file.read(8))[0] * dtype.itemsize
    values = torch.empty(min(length, file_size), dtype=torch.uint8)
    if file.readinto(values.numpy()) != length:  # type: ignore[attr-defined]
        raise EOFError("a tensor's values end early")
    return values.view(dtype) if length else torch.empty(0, dtype=dtype)


def _with_tensors(value: Any, storages: dict[str, Tensor], levels: int) -> Any:
    """A state dict is the content or one of its entries, so two `levels` of dicts hold all that is needed."""
    if isinstance(value, _View):
        return storages[value.storage].as_strided(value.shape, value.strides, value.offset)
    if isinstance(value, dict) and levels > 0:
        return {key: _with_tensors(entry, storages, levels - 1) for key, entry in value.items()}
    return value
