"""The non-local branches' small matrices. `compute` gives one whose direction is the branch's part of a descriptor."""

from ...reference import ROOT_KNEE
from .copying import load
from .language import Value, loop, sqrt
from .matrices import Arena, Matrix, total
from .operands import Operands, Record
from .packing import Packer
from .positions import length, reciprocal
from .product import multiply


def through_unit(gradient: Matrix, original: Matrix) -> None:
    """Turn the `gradient` of `original`'s direction into that of `original`."""
    inverse = reciprocal(length(original))
    along = total(gradient * original) * inverse * inverse
    gradient[...] = (gradient - original * along) * inverse


class Dot:
    """See `reference.dot_correlation` and `reference.signed_root`."""

    def __init__(self, operands: Operands, scratch: Arena) -> None:
        projection, width = operands.input("dot_projection"), operands.formula.width
        self.packer = Packer(operands, scratch)
        self.to_theta, self.to_phi = (self.packer.right(projection.part(first, width).T) for first in (0, width))
        self.phi_by_channel = scratch.matrix(width, operands.formula.clusters)

    def project(self, record: Record, first: Value, count: Value) -> None:
        """Do the costly part for some of the clusters."""
        sums = self.packer.left(record.sums.part(first, count))
        multiply(record.theta.part(first, count), sums, self.to_theta)
        multiply(record.phi.part(first, count), sums, self.to_phi)

    def compute(self, record: Record) -> None:
        load(self.phi_by_channel, record.phi.T)
        multiply(record.correlation, record.theta, self.phi_by_channel)
        in_knees = record.correlation * (reciprocal(length(record.correlation)) / ROOT_KNEE)
        record.signed_root[...] = in_knees.map(lambda z: z / sqrt(sqrt(z * z + 1)))


class DotBackward:
    def __init__(self, operands: Operands, scratch: Arena, d_projection: Matrix | None) -> None:
        clusters, width = operands.formula.clusters, operands.formula.width
        self.packer, self.d_projection = Packer(operands, scratch), d_projection
        self.projection = self.packer.right(operands.input("dot_projection"))
        self.gradient = scratch.matrix(clusters, clusters)
        self.d_projected = scratch.matrix(2 * width, clusters)
        """Of θ and then of φ, transposed."""
        self.transposed = scratch.matrix(clusters, clusters)

    def run(self, record: Record, d_sums: Matrix, first_row: Value, last_row: Value) -> None:
        """Add what follows from `self.gradient`, the unit vector's, to `d_sums` and to those rows of `d_projection`."""
        gradient, width, packer = self.gradient, record.theta.columns, self.packer
        through_unit(gradient, record.signed_root)
        in_knees = record.correlation * (reciprocal(length(record.correlation)) / ROOT_KNEE)
        gradient[...] *= in_knees.map(_slope_of_signed_root) * (1 / ROOT_KNEE)
        through_unit(gradient, record.correlation)
        load(self.transposed, gradient.T)
        multiply(self.d_projected.part(0, width), record.phi.T, self.transposed)
        multiply(self.d_projected.part(width, width), record.theta.T, gradient)
        d_projected = packer.rounded(self.d_projected)
        multiply(d_sums, packer.left(d_projected.T), self.projection, add=True)
        if self.d_projection is not None:
            share = first_row, last_row - first_row
            multiply(self.d_projection.part(*share), d_projected.part(*share), packer.right(record.sums), add=True)


def _slope_of_signed_root(z: Value) -> Value:
    softened = z * z + 1
    return (z * z / 2 + 1) / (softened * sqrt(sqrt(softened)))


def compute_matrix_root(record: Record) -> None:
    """See `reference.matrix_root`."""
    record.unit_covariance[...] = record.covariance * reciprocal(length(record.covariance))
    _newton_step(record.first_step, record.unit_covariance)
    multiply(record.first_root, record.unit_covariance, record.first_step)
    multiply(record.second_step, record.first_step, record.first_root)
    _newton_step(record.second_step, record.second_step)
    multiply(record.second_root, record.first_root, record.second_step)


def _newton_step(step: Matrix, matrix: Matrix) -> None:
    """(3I − `matrix`) / 2"""
    step[...] = matrix * -0.5
    for index in loop(0, step.rows):
        step[index, index] += 1.5


class CovarianceBackward:
    def __init__(self, operands: Operands, scratch: Arena) -> None:
        width = operands.formula.width
        self.gradient, self.d_product, self.d_root, self.d_step = (scratch.matrix(width, width) for _ in range(4))

    def run(self, record: Record, d_covariance: Matrix) -> None:
        """Set `d_covariance`, plus its transpose, from `self.gradient`. All of the record's matrices are symmetric."""
        gradient, d_product, d_root, d_step = self.gradient, self.d_product, self.d_root, self.d_step
        through_unit(gradient, record.second_root)
        multiply(d_product, record.first_root, gradient)
        d_product[...] *= -0.5
        multiply(d_root, gradient, record.second_step)
        multiply(d_root, record.first_step, d_product, add=True)
        multiply(d_step, d_product, record.first_root)
        multiply(d_step, record.unit_covariance, d_root, add=True)
        gradient[...] = d_step * -0.5
        multiply(gradient, d_root, record.first_step, add=True)
        through_unit(gradient, record.covariance)
        load(d_covariance, gradient.T)
        d_covariance[...] += gradient
