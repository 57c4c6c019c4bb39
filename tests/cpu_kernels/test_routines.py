"""What the CPU's kernels are built from: the product, the copies and the exponential."""

import math
import re
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attn_vlad.ops.kernels.cpu import copying, floats, language, product
from attn_vlad.ops.kernels.cpu.matrices import Matrix

from .examples import DTYPES, PROCESSORS, fenced, fenced_copy


def run_once(body):
    language.Function(body, 0).run()


def as_matrix(tensor):
    if tensor.stride(1) != 1:
        return as_matrix(tensor.T).T
    return Matrix(tensor.data_ptr(), *tensor.shape, tensor.stride(0), tensor.dtype)


@settings(max_examples=settings().max_examples // 2)
@given(
    sizes=st.tuples(st.integers(1, 20), st.sampled_from([1, 7, 64, 65, 257, 600]), st.integers(1, 7)),
    add=st.booleans(),
    transposed=st.booleans(),
    processor=st.sampled_from(PROCESSORS),
)
def test_product(sizes, add, transposed, processor):
    rows, depth, columns = sizes[0], sizes[1], sizes[2] * processor.lanes
    left = fenced_copy(torch.randn(depth, rows).T if transposed else torch.randn(rows, depth))
    right, result = fenced_copy(torch.randn(depth, columns)), fenced_copy(torch.randn(rows, columns))
    expected = left @ right + result if add else left @ right
    with mock.patch.object(language, "PROCESSOR", processor):
        run_once(lambda: product.multiply(as_matrix(result), as_matrix(left), as_matrix(right), add))
    torch.testing.assert_close(result, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_copies_round_as_torch_does(dtype, transposed):
    bits = torch.randint(-(2**31), 2**31, (101, 35), dtype=torch.int32)
    bits[::2] = bits[::2] & ~0xFFFF | 0x8000  # Ties in bfloat16.
    wide = bits.view(torch.float32)
    wide[0, :4] = torch.tensor([math.inf, -math.inf, math.nan, 3.4e38])
    bits[1, 0] = -1  # A NaN that rounding would carry over into zero.
    narrow, back = fenced(wide.shape, dtype, (1, 101) if transposed else None), fenced(wide.shape, torch.float32)
    run_once(lambda: copying.copy(as_matrix(narrow), as_matrix(wide)))
    run_once(lambda: copying.copy(as_matrix(back), as_matrix(narrow)))
    torch.testing.assert_close(back, wide.to(dtype).float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("ours", "exact", "last"), [(floats.exp_of_negative, torch.exp, 0), (floats.sigmoid, torch.sigmoid, 200)]
)
def test_exponentials_are_within_two_roundings(ours, exact, last):
    values = torch.linspace(-100, last, 2**14)[None]
    values[0, :2] = torch.tensor([-math.inf, math.nan])
    expected = exact(values.double())
    run_once(lambda: as_matrix(values).__setitem__(..., as_matrix(values).map(ours)))
    torch.testing.assert_close(values.double(), expected, atol=2e-28, rtol=2.4e-7, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "processor", "instruction", "register"),
    [("haswell", 0, "vfmadd", "ymm"), ("skylake-avx512", 1, "vfmadd", "zmm"), ("znver4", 1, "vdpbf16ps", "zmm")],
)
def test_the_product_keeps_its_sums_in_registers(name, processor, instruction, register, monkeypatch):
    target = PROCESSORS[processor]._replace(name=name, features="")
    monkeypatch.setattr(language, "PROCESSOR", target)
    function = product._compiled(target, target.registers // 8, instruction == "vdpbf16ps")
    module, machine = language.optimise(function.source, target)
    assembly = machine.emit_assembly(module)
    loop = max(assembly.split(".LBB"), key=lambda block: block.count(instruction))
    assert len(re.findall(rf"{instruction}.*%{register}", loop)) == 6 * target.registers // 8
    assert not re.search(rf"%{register}.*\(%r[sb]p\)|\(%rsp\).*%{register}", loop)
