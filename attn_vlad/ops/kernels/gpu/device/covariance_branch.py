"""One sample's "covariance" branch: `reference.matrix_root` of the sum of its tiles' covariances."""

import triton
import triton.language as tl

from .scaling import COVARIANCE_FACTOR, JOINT_FACTOR
from .tiles import add_product, inverse_length, load_rows, product, store_rows


@triton.jit
def _newton_schulz(covariance, e, PRECISION: tl.constexpr):
    """1 / ‖covariance‖, its direction, and each of two steps with the root that it gives."""
    inverse = inverse_length(tl.sum(covariance * covariance))
    matrix = covariance * inverse
    diagonal = tl.where(e[:, None] == e[None, :], 1.5, 0.0)
    first_step = diagonal - 0.5 * matrix
    first_root = product(matrix, first_step, PRECISION)
    second_step = diagonal - 0.5 * product(first_step, first_root, PRECISION)
    return inverse, matrix, first_step, first_root, second_step, product(first_root, second_step, PRECISION)


@triton.jit
def describe_covariance(
    tile_covariances, covariances, roots, factors, tiles, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_E: tl.constexpr,
):  # fmt: skip
    e = tl.arange(0, BLOCK_E)
    square = e[:, None] * BLOCK_E + e[None, :]
    covariance = tl.zeros([BLOCK_E, BLOCK_E], tl.float32)
    for _ in tl.range(0, tiles, num_stages=4):
        covariance += tl.load(tile_covariances + square)
        tile_covariances += BLOCK_E * BLOCK_E
    if covariances is not None:
        tl.store(covariances + square, covariance)
    root = _newton_schulz(covariance, e, PRECISION)[5]
    store_rows(roots, root, e, e, WIDTH, WIDTH)
    tl.store(factors + COVARIANCE_FACTOR, inverse_length(tl.sum(root * root)))


@triton.jit
def describe_covariance_backward(
    upstream, weight, covariances, factors, d_covariances, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_E: tl.constexpr,
):  # fmt: skip
    """The covariance's gradient plus its transpose. Each matrix of the forward pass is its own transpose."""
    e = tl.arange(0, BLOCK_E)
    square = e[:, None] * BLOCK_E + e[None, :]
    steps = _newton_schulz(tl.load(covariances + square), e, PRECISION)
    inverse, matrix, first_step, first_root, second_step, root = steps
    inverse_root = tl.load(factors + COVARIANCE_FACTOR)

    d_root = load_rows(upstream, e, e, WIDTH, WIDTH).to(tl.float32)
    d_root -= root * (tl.sum(d_root * root) * inverse_root * inverse_root)
    d_inner = -0.5 * product(first_root, d_root, PRECISION)
    # `first_step` is spelt out here as 1.5·I − 0.5·matrix, which keeps the kernel within its registers.
    d_first_root = add_product(1.5 * d_inner, d_root, second_step, PRECISION)
    d_first_root = add_product(d_first_root, matrix, -0.5 * d_inner, PRECISION)
    d_first_step = add_product(product(d_inner, first_root, PRECISION), matrix, d_first_root, PRECISION)
    d_matrix = product(d_first_root, first_step, PRECISION) - 0.5 * d_first_step
    scale = weight * tl.load(factors + JOINT_FACTOR) * inverse_root * inverse
    d_covariance = (d_matrix - matrix * tl.sum(d_matrix * matrix)) * scale
    tl.store(d_covariances + square, d_covariance + tl.trans(d_covariance))
