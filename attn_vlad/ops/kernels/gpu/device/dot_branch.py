"""One sample's "dot" branch: `reference.dot_correlation` and `reference.signed_root`, in tiles of clusters.

`cluster_projections` [K, 2·WIDTH] holds θ and φ of each cluster's sum, and Z = θφᵀ.
"""

import triton
import triton.language as tl

from ....reference import ROOT_KNEE
from .scaling import CORRELATION_FACTOR, DOT_FACTOR, JOINT_FACTOR
from .tiles import add_product, inside, inverse_length, load_rows, product, store_rows

_KNEE = tl.constexpr(ROOT_KNEE)


@triton.jit
def _half(rows, e, HALF: tl.constexpr, CLUSTERS: tl.constexpr, WIDTH: tl.constexpr):
    """The offsets [rows,e] of θ (half 0) or φ (half 1), and their mask."""
    return (2 * rows[:, None] + HALF) * WIDTH + e[None, :], inside(rows < CLUSTERS, e, WIDTH)


@triton.jit
def _load_half(cluster_projections, rows, e, HALF: tl.constexpr, CLUSTERS: tl.constexpr, WIDTH: tl.constexpr):
    offsets, valid = _half(rows, e, HALF, CLUSTERS, WIDTH)
    return tl.load(cluster_projections + offsets, valid, 0)


@triton.jit
def _store_halves(cluster_projections, theta, phi, rows, e, CLUSTERS: tl.constexpr, WIDTH: tl.constexpr):
    offsets, valid = _half(rows, e, 0, CLUSTERS, WIDTH)
    tl.store(cluster_projections + offsets, theta, valid)
    tl.store(cluster_projections + offsets + WIDTH, phi, valid)


@triton.jit
def _correlation(cluster_projections, rows, columns, e, CLUSTERS: tl.constexpr, WIDTH: tl.constexpr, PRECISION):
    theta = _load_half(cluster_projections, rows, e, 0, CLUSTERS, WIDTH)
    return product(theta, tl.trans(_load_half(cluster_projections, columns, e, 1, CLUSTERS, WIDTH)), PRECISION)


@triton.jit
def _signed_root(z):
    """The root of the unit-length `z`, and its slope."""
    z = z * (1 / _KNEE)
    inverse = tl.rsqrt(z * z + 1)
    damping = tl.sqrt(inverse)
    return z * damping, damping * (1 - 0.5 * z * z * inverse * inverse) * (1 / _KNEE)


@triton.jit
def describe_dot(
    sums, dot_projection, cluster_projections, roots, factors,
    DIM: tl.constexpr, CLUSTERS: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_E: tl.constexpr,
):  # fmt: skip
    k, e = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_E)
    for top in range(0, CLUSTERS, BLOCK_K):
        rows = top + k
        theta, phi = tl.zeros([BLOCK_K, BLOCK_E], tl.float32), tl.zeros([BLOCK_K, BLOCK_E], tl.float32)
        for start in range(0, DIM, BLOCK_D):
            d = start + tl.arange(0, BLOCK_D)
            tile = load_rows(sums, rows, d, CLUSTERS, DIM)
            theta = add_product(theta, tile, tl.trans(load_rows(dot_projection, e, d, WIDTH, DIM)), PRECISION)
            phi = add_product(phi, tile, tl.trans(load_rows(dot_projection + WIDTH * DIM, e, d, WIDTH, DIM)), PRECISION)
        _store_halves(cluster_projections, theta, phi, rows, e, CLUSTERS, WIDTH)
    tl.debug_barrier()  # Threads go on to read what others stored.

    # With a single tile, the compiler drops the loops and computes Z once.
    squares = 0.0
    for top in range(0, CLUSTERS, BLOCK_K):
        for left in range(0, CLUSTERS, BLOCK_K):
            z = _correlation(cluster_projections, top + k, left + k, e, CLUSTERS, WIDTH, PRECISION)
            squares += tl.sum(z * z)
    inverse = inverse_length(squares)
    root_squares = 0.0
    for top in range(0, CLUSTERS, BLOCK_K):
        for left in range(0, CLUSTERS, BLOCK_K):
            z = _correlation(cluster_projections, top + k, left + k, e, CLUSTERS, WIDTH, PRECISION)
            root, _slope = _signed_root(z * inverse)
            root_squares += tl.sum(root * root)
            store_rows(roots, root, top + k, left + k, CLUSTERS, CLUSTERS)
    tl.store(factors + CORRELATION_FACTOR, inverse)
    tl.store(factors + DOT_FACTOR, inverse_length(root_squares))


@triton.jit
def _backward_tile(
    upstream, cluster_projections, inverse, rows, columns, e, CLUSTERS: tl.constexpr, WIDTH: tl.constexpr, PRECISION
):
    z = _correlation(cluster_projections, rows, columns, e, CLUSTERS, WIDTH, PRECISION) * inverse
    root, slope = _signed_root(z)
    return z, root, slope, load_rows(upstream, rows, columns, CLUSTERS, CLUSTERS).to(tl.float32)


@triton.jit
def describe_dot_backward(
    upstream, weight, cluster_projections, factors, d_cluster_projections,
    CLUSTERS: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_E: tl.constexpr,
):  # fmt: skip
    """`weight` is the branch's λ."""
    k, e = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_E)
    inverse, inverse_root = tl.load(factors + CORRELATION_FACTOR), tl.load(factors + DOT_FACTOR)

    # What the two L2s remove: the gradient along the root, and then along Z.
    along_root, upstream_along_z, root_along_z = 0.0, 0.0, 0.0
    for top in range(0, CLUSTERS, BLOCK_K):
        for left in range(0, CLUSTERS, BLOCK_K):
            z, root, slope, d_root = _backward_tile(
                upstream, cluster_projections, inverse, top + k, left + k, e, CLUSTERS, WIDTH, PRECISION
            )
            along_root += tl.sum(d_root * root)
            upstream_along_z += tl.sum(d_root * slope * z)
            root_along_z += tl.sum(root * slope * z)
    along_root *= inverse_root * inverse_root
    along_z = upstream_along_z - along_root * root_along_z

    for top in range(0, CLUSTERS, BLOCK_K):
        d_theta, d_phi = tl.zeros([BLOCK_K, BLOCK_E], tl.float32), tl.zeros([BLOCK_K, BLOCK_E], tl.float32)
        for left in range(0, CLUSTERS, BLOCK_K):
            z, root, slope, d_root = _backward_tile(
                upstream, cluster_projections, inverse, top + k, left + k, e, CLUSTERS, WIDTH, PRECISION
            )
            d_z = (d_root - root * along_root) * slope - z * along_z
            phi = _load_half(cluster_projections, left + k, e, 1, CLUSTERS, WIDTH)
            d_theta = add_product(d_theta, d_z, phi, PRECISION)
            if CLUSTERS > BLOCK_K:
                z, root, slope, d_root = _backward_tile(
                    upstream, cluster_projections, inverse, left + k, top + k, e, CLUSTERS, WIDTH, PRECISION
                )
                d_z = (d_root - root * along_root) * slope - z * along_z
            theta = _load_half(cluster_projections, left + k, e, 0, CLUSTERS, WIDTH)
            d_phi = add_product(d_phi, tl.trans(d_z), theta, PRECISION)
        scale = weight * tl.load(factors + JOINT_FACTOR) * inverse_root * inverse
        _store_halves(d_cluster_projections, d_theta * scale, d_phi * scale, top + k, e, CLUSTERS, WIDTH)
