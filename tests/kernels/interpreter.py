"""Triton's interpreter, changed to round as a GPU does and to refuse any access outside a kernel's tensors."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

Builder = interpreter.InterpreterBuilder


def mend(monkeypatch):
    """Two faults of its own, which stop correct kernels."""
    patch_tensor, splat = interpreter._patch_lang_tensor, Builder.create_splat

    def patch_with_index(tensor, scope):
        # Triton 3.6 calls `int` on an array of one element, which NumPy no longer allows.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def splat_truth(self, kind, value):
        # A comparison of two scalars would be spread as integers, which Triton 3.9 then refuses as a mask.
        if value.data.dtype == bool:
            value = interpreter.TensorHandle(value.data, tl.int1)
        return splat(self, kind, value)

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_with_index)
    monkeypatch.setattr(Builder, "create_splat", splat_truth)


def round_like_a_gpu(monkeypatch):
    """Left alone, it truncates to bfloat16, and multiplies TF32 with all of float32's bits."""
    cast, dot = Builder.cast_impl, Builder.create_dot

    def cast_to_nearest(self, source, target):
        if tl.bfloat16 not in (source.dtype.scalar, target.scalar):
            return cast(self, source, target)
        values = torch.from_numpy(np.array(source.data))
        if source.dtype.scalar == tl.bfloat16:
            widened = interpreter.TensorHandle(values.view(torch.bfloat16).float().numpy(), tl.float32)
            return cast(self, widened, target)
        return interpreter.TensorHandle(values.bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def truncated(operand):
        return interpreter.TensorHandle((operand.data.view(np.int32) & -8192).view(np.float32), operand.dtype)

    def dot_in_tf32(self, left, right, total, precision, *rest):
        if precision.name == "TF32":
            left, right = truncated(left), truncated(right)
        return dot(self, left, right, total, precision, *rest)

    monkeypatch.setattr(Builder, "cast_impl", cast_to_nearest)
    monkeypatch.setattr(Builder, "create_dot", dot_in_tf32)


def check_bounds(monkeypatch):
    """Every address of one load or store must lie within one of the kernel's tensors."""
    extents = []
    launch, load, store = interpreter.GridExecutor.__call__, Builder.create_masked_load, Builder.create_masked_store

    def launch_recording(self, *arguments, **options):
        extents.clear()
        for tensor in (argument for argument in arguments if isinstance(argument, torch.Tensor)):
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            extents.append((tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()))
        return launch(self, *arguments, **options)

    def check(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            assert any(first <= low and high <= last for first, last in extents), "an access outside the tensors"

    def checked_load(self, pointers, mask, *rest):
        check(pointers, mask)
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, values, mask, *rest):
        check(pointers, mask)
        return store(self, pointers, values, mask, *rest)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_recording)
    monkeypatch.setattr(Builder, "create_masked_load", checked_load)
    monkeypatch.setattr(Builder, "create_masked_store", checked_store)


def call_quickly(monkeypatch):
    """Each call of a device function patches the language anew, which takes most of a test's time."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def launch_afresh(self, *arguments, **options):
        patched.clear()
        return launch(self, *arguments, **options)

    def patch_once(function):
        package = function.__module__.partition(".")[0]
        if package in patched:
            return None
        patched.add(package)
        return patch(function)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
