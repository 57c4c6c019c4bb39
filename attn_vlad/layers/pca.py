"""The leading principal components of a large matrix."""

import sys

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..ops.products import product
from .devices import off_mps

_BLOCK = 1024
# Multiply-adds from which a fit takes long enough to show its progress.
_LONG = 1e12
# The eigenvectors of an m×m matrix take as long as this many times m³ multiply-adds in a product.
_EIGH_COST = 10
# Power iterations on twice as many directions as are wanted.
_ITERATIONS = 4


def principal_components(centred: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest variances [count] of the rows of `centred` [n,size], up to a factor, and their axes [count,size].

    Where an exact answer would take long and few axes are wanted, they come from a subspace that power iteration
    finds. They still decorrelate the rows exactly, but hold slightly less variance.
    """
    smaller, wanted = min(centred.shape), 2 * count
    exact_cost = smaller * centred.numel() / 2 + _EIGH_COST * smaller**3
    if exact_cost < max(_LONG / 10, 2 * (_ITERATIONS + 1) * wanted * centred.numel()):
        return _exact(centred, count)
    basis = torch.randn(wanted, centred.shape[1], generator=torch.Generator().manual_seed(0), device="cpu").to(centred)
    for _ in range(_ITERATIONS):
        spanning = product(product(basis, centred.T[None])[0], centred[None])[0]
        basis = torch.linalg.qr(off_mps(spanning).T).Q.T.to(centred.device)
    variances, axes = _exact(product(basis, centred.T[None])[0].T, count)
    return variances, axes @ basis


def principal_axes(rows: Tensor, count: int) -> Tensor:
    """The orthonormal directions [≤count, D] that keep most of the squared length of `rows` [n,D], best first.

    There are no more than the rows' rank.
    """
    _, axes = principal_components(rows, count)
    return axes[axes.any(1)]


def _exact(centred: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Through the smaller Gram matrix."""
    has_fewer_rows = centred.shape[0] < centred.shape[1]
    rows = centred if has_fewer_rows else centred.T.contiguous()
    is_long = len(rows) * rows.numel() >= _LONG

    def report(step: str) -> None:
        if is_long:
            print(f"whitening {len(centred)} descriptors: {step}", file=sys.stderr, flush=True)

    report("1/3, their products")
    gram = rows.new_zeros(len(rows), len(rows))
    # `eigh` reads only the lower triangle, so half of the products suffice.
    for start in range(0, len(rows), _BLOCK):
        stop = start + _BLOCK
        gram[start:stop, :stop] = product(rows[start:stop], rows[:stop].T[None])[0]
    report("2/3, the eigenvectors, which take longest")
    variances, vectors = (part.to(gram.device) for part in torch.linalg.eigh(off_mps(gram)))
    variances, vectors = variances.flip(0)[:count], vectors[:, -count:].flip(1).T.contiguous()
    report("3/3, the axes")
    axes = normalize(product(vectors, centred[None])[0]) if has_fewer_rows else vectors
    # Beyond the data's rank an axis is rounding noise.
    axes[variances <= variances[0] * 10 * torch.finfo(variances.dtype).eps] = 0
    return variances, axes
