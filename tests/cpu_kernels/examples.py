"""Processors, thread counts, and tensors that crash a kernel which strays outside them."""

import ctypes
import mmap
from contextlib import contextmanager
from unittest import mock

import torch

import attn_vlad as av
from attn_vlad.ops.kernels import planner
from attn_vlad.ops.kernels.cpu import language, plan

from ..cases import perturb

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# LLVM splits or joins vectors to suit this processor, so the code for either kind runs here.
PROCESSORS = [
    language.PROCESSOR._replace(lanes=8, registers=16, multiplies_bfloat16=False),
    language.PROCESSOR._replace(lanes=16, registers=32),
]


@contextmanager
def threads(count):
    """Even a small call takes that many."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with mock.patch.object(plan, "MIN_WORK", 1), mock.patch.object(planner, "_routes", {}):
            yield
    finally:
        torch.set_num_threads(before)


def fenced(shape, dtype, strides=None):
    """A tensor full of NaN that ends at a page which nothing may touch, and starts after more NaN."""
    strides = strides or torch.empty(shape, device="meta").stride()
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    room = (count * dtype.itemsize // mmap.PAGESIZE + 2) * mmap.PAGESIZE
    everything = torch.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), dtype=torch.uint8)[:room].fill_(255)
    assert ctypes.CDLL(None).mprotect(ctypes.c_size_t(everything.data_ptr() + room), mmap.PAGESIZE, 0) == 0
    return everything.view(dtype)[-count:].as_strided(shape, strides)


def fenced_copy(tensor):
    return None if tensor is None else fenced(tensor.shape, tensor.dtype, tensor.stride()).copy_(tensor)


def fenced_buffers():
    return mock.patch.multiple(plan, allocate=fenced, scratch=lambda size: fenced((size,), torch.float32))


def layer_and_maps():
    """The same variant each time, which then compiles once."""
    return perturb(av.AttnVLAD(20, 3, non_local_dim=5)), torch.randn(3, 20, 13, 9)
