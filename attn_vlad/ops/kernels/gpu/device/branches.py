"""Both branches' small matrices in one launch: a program for each sample and branch."""

import triton
import triton.language as tl

from .covariance_branch import describe_covariance, describe_covariance_backward
from .dot_branch import describe_dot, describe_dot_backward
from .scaling import FACTORS


@triton.jit(do_not_specialize=["tiles"])
def describe_branches(
    sums, dot_projection, tile_covariances, residuals, cluster_projections, covariances, factors, tiles,
    DIM: tl.constexpr, CLUSTERS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, DOT_START: tl.constexpr,
    COVARIANCE_START: tl.constexpr, PRECISION: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_E: tl.constexpr,
):  # fmt: skip
    """Append each branch, still unscaled, to the residuals."""
    sample = tl.program_id(0).to(tl.int64)
    residuals += sample * SIZE
    factors += sample * FACTORS
    if covariances is not None:
        covariances += sample * BLOCK_E * BLOCK_E

    if DOT_START is not None and tl.program_id(1) == 0:
        describe_dot(
            sums + sample * CLUSTERS * DIM, dot_projection, cluster_projections + sample * CLUSTERS * 2 * WIDTH,
            residuals + DOT_START, factors, DIM, CLUSTERS, WIDTH, PRECISION, BLOCK_K, BLOCK_D, BLOCK_E,
        )  # fmt: skip
    elif COVARIANCE_START is not None:
        describe_covariance(
            tile_covariances + sample * tiles * BLOCK_E * BLOCK_E, covariances, residuals + COVARIANCE_START, factors,
            tiles, WIDTH, PRECISION, BLOCK_E,
        )  # fmt: skip


@triton.jit
def describe_branches_backward(
    upstream, cluster_projections, covariances, factors, d_cluster_projections, d_covariances,
    CLUSTERS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, DOT_START: tl.constexpr, DOT_WEIGHT: tl.constexpr,
    COVARIANCE_START: tl.constexpr, COVARIANCE_WEIGHT: tl.constexpr, PRECISION: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_E: tl.constexpr,
):  # fmt: skip
    sample = tl.program_id(0).to(tl.int64)
    upstream += sample * SIZE
    factors += sample * FACTORS
    projections, square = sample * CLUSTERS * 2 * WIDTH, sample * BLOCK_E * BLOCK_E
    if DOT_START is not None and tl.program_id(1) == 0:
        describe_dot_backward(
            upstream + DOT_START, DOT_WEIGHT, cluster_projections + projections, factors,
            d_cluster_projections + projections, CLUSTERS, WIDTH, PRECISION, BLOCK_K, BLOCK_E,
        )  # fmt: skip
    elif COVARIANCE_START is not None:
        describe_covariance_backward(
            upstream + COVARIANCE_START, COVARIANCE_WEIGHT, covariances + square, factors,
            d_covariances + square, WIDTH, PRECISION, BLOCK_E,
        )  # fmt: skip
