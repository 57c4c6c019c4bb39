"""The tensors that kernels write, and the addresses of those that they read."""

import ctypes
import mmap
import threading
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_LARGE_BYTES = 4 * 2**20
_CPU = torch.device("cpu")
_of_thread = threading.local()
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]


def allocate(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
    """An empty tensor without gaps."""
    if strides is None:
        tensor = torch.empty(shape, dtype=dtype, device=_CPU)
    else:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
    # As NumPy does. Faulting in fresh memory 4 KB at a time can take as long as the arithmetic.
    if tensor.nbytes >= _LARGE_BYTES:
        to_next_page = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + to_next_page, tensor.nbytes - to_next_page, mmap.MADV_HUGEPAGE)
    return tensor


def scratch(size: int) -> Tensor:
    """At least `size` float32 values. Each caller's thread keeps its own: fresh pages cost more than a small call."""
    kept = getattr(_of_thread, "scratch", None)
    if kept is None or kept.numel() < size:
        kept = _of_thread.scratch = allocate((size,), torch.float32)
    return kept


def addresses(tensors: Iterable[Tensor | None]) -> list[int]:
    """0 stands for None."""
    return [0 if tensor is None else tensor.data_ptr() or _refuse(tensor) for tensor in tensors]


def _refuse(tensor: Tensor) -> int:
    raise RuntimeError(f"expected a tensor with memory, but that of one of shape {list(tensor.shape)} was freed")
