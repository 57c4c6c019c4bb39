"""The normalisation's kernels: residuals, intra-normalisation and both L2s, one program per sample."""

import triton
import triton.language as tl

from .tiles import load_rows, reciprocal


@triton.jit
def normalize_kernel(
    sums, mass, centroids, tail, descriptor, eps,
    DIM: tl.constexpr, CLUSTERS: tl.constexpr, TAIL: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    sample = tl.program_id(0).to(tl.int64)
    descriptor += sample * (CLUSTERS * DIM + TAIL)
    outer, joint, _, _ = _scales(sums, mass, centroids, tail, None, sample, eps, DIM, CLUSTERS, TAIL, BLOCK_K, BLOCK_D)
    d = tl.arange(0, BLOCK_D)
    for start in range(0, CLUSTERS, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        rows, _lengths, intra = _residuals(sums, mass, centroids, sample, k, d, eps, DIM, CLUSTERS)
        at, inside = k[:, None] * DIM + d[None, :], (k < CLUSTERS)[:, None] & (d < DIM)[None, :]
        tl.store(descriptor + at, rows * (intra * outer * joint)[:, None], inside)
    if tail is not None:
        for start in range(0, TAIL, BLOCK_K * BLOCK_D):
            e = start + tl.arange(0, BLOCK_K * BLOCK_D)
            tl.store(descriptor + CLUSTERS * DIM + e, tl.load(tail + sample * TAIL + e, e < TAIL) * joint, e < TAIL)


@triton.jit
def normalize_backward_kernel(
    sums, mass, centroids, tail, upstream, d_sums, d_mass, d_tail, eps,
    DIM: tl.constexpr, CLUSTERS: tl.constexpr, TAIL: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """`fused_normalize.normalize_backward` has the same steps in PyTorch."""
    sample = tl.program_id(0).to(tl.int64)
    upstream += sample * (CLUSTERS * DIM + TAIL)
    outer, joint, along_vlad, along_tail = _scales(
        sums, mass, centroids, tail, upstream, sample, eps, DIM, CLUSTERS, TAIL, BLOCK_K, BLOCK_D
    )
    d = tl.arange(0, BLOCK_D)
    for start in range(0, CLUSTERS, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        rows, lengths, intra = _residuals(sums, mass, centroids, sample, k, d, eps, DIM, CLUSTERS)
        d_rows = load_rows(upstream, k, d, CLUSTERS, DIM).to(tl.float32)
        along = tl.where(lengths > eps, tl.sum(d_rows * rows, 1) * intra, along_vlad * outer) * intra
        d_rows = (d_rows - rows * along[:, None]) * (intra * outer * joint)[:, None]
        at, inside = k[:, None] * DIM + d[None, :], (k < CLUSTERS)[:, None] & (d < DIM)[None, :]
        tl.store(d_sums + sample * CLUSTERS * DIM + at, d_rows, inside)
        pushed = tl.sum(d_rows * load_rows(centroids, k, d, CLUSTERS, DIM), 1)
        tl.store(d_mass + sample * CLUSTERS + k, -pushed, k < CLUSTERS)
    if tail is not None:
        for start in range(0, TAIL, BLOCK_K * BLOCK_D):
            e = start + tl.arange(0, BLOCK_K * BLOCK_D)
            removed = tl.load(tail + sample * TAIL + e, e < TAIL) * ((along_vlad + along_tail) * joint * joint)
            d_values = tl.load(upstream + CLUSTERS * DIM + e, e < TAIL).to(tl.float32)
            tl.store(d_tail + sample * TAIL + e, (d_values - removed) * joint, e < TAIL)


@triton.jit
def _residuals(sums, mass, centroids, sample, k, d, eps, DIM: tl.constexpr, CLUSTERS: tl.constexpr):
    """Some clusters' residuals [k,d], their lengths, and the factors that normalise them."""
    rows = load_rows(sums + sample * CLUSTERS * DIM, k, d, CLUSTERS, DIM)
    rows -= tl.load(mass + sample * CLUSTERS + k, k < CLUSTERS, 0)[:, None] * load_rows(centroids, k, d, CLUSTERS, DIM)
    lengths = tl.sqrt(tl.sum(rows * rows, 1))
    return rows, lengths, 1 / tl.maximum(lengths, eps)


@triton.jit
def _scales(
    sums, mass, centroids, tail, upstream, sample, eps,
    DIM: tl.constexpr, CLUSTERS: tl.constexpr, TAIL: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """The factors of the two L2s; and the dot products of `upstream`, if given, with the VLAD vector and the tail."""
    d = tl.arange(0, BLOCK_D)
    squares, along = tl.zeros([BLOCK_K], tl.float32), tl.zeros([BLOCK_K], tl.float32)
    for start in range(0, CLUSTERS, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        rows, lengths, intra = _residuals(sums, mass, centroids, sample, k, d, eps, DIM, CLUSTERS)
        squares += (lengths * intra) * (lengths * intra)
        if upstream is not None:
            along += tl.sum(rows * load_rows(upstream, k, d, CLUSTERS, DIM), 1) * intra
    total = tl.sqrt(tl.sum(squares))
    outer, joint, along_tail = reciprocal(total), 1.0, 0.0
    if tail is not None:
        joint_squares = (total * outer) * (total * outer)
        for start in range(0, TAIL, BLOCK_K * BLOCK_D):
            e = start + tl.arange(0, BLOCK_K * BLOCK_D)
            values = tl.load(tail + sample * TAIL + e, e < TAIL, 0)
            joint_squares += tl.sum(values * values)
            if upstream is not None:
                along_tail += tl.sum(values * tl.load(upstream + CLUSTERS * DIM + e, e < TAIL, 0))
        joint = reciprocal(tl.sqrt(joint_squares))
    return outer, joint, tl.sum(along) * outer, along_tail
