"""From a sample's sums to its descriptor, and back. See `reference.normalize`."""

from .copying import copy, load
from .language import Count, Value, Variable, loop, maximum, sqrt, when, where
from .matrices import Arena, Elements, Matrix, total
from .operands import Operands, Record, readable
from .positions import length, reciprocal


def branch_result(record: Record, form: str) -> Matrix:
    return record.signed_root if form == "dot" else record.second_root


class Residuals:
    def __init__(self, operands: Operands, scratch: Arena) -> None:
        formula = operands.formula
        self.operands, self.formula = operands, formula
        if formula.has("centroids"):
            self.centroids = readable(scratch, operands.input("centroids"))
        self.row = scratch.matrix(1, max(formula.dim, formula.clusters, formula.width))

    def of(self, record: Record, cluster: Count) -> Elements:
        if not self.formula.has("centroids"):
            return record.sums[cluster]
        return record.sums[cluster] - self.centroids[cluster] * record.masses[0, cluster]

    def measure(self, record: Record, first: Value, end: Value) -> None:
        for cluster in loop(first, end):
            record.lengths[0, cluster] = length(self.of(record, cluster))

    def write(self, record: Record, sample: Count, first: Value, end: Value, writes_branches: Value) -> None:
        """Those clusters' part of the descriptor."""
        vlad_scale, joint_scale = self._scales(record)
        for cluster in loop(first, end):
            scale = vlad_scale * joint_scale * self._row_scale(record, cluster)
            self._write_row(self.operands.descriptor(sample)[cluster], self.of(record, cluster) * scale)
        with when(writes_branches):
            for form, weight in self.formula.branches:
                result = branch_result(record, form)
                scale = reciprocal(length(result)) * joint_scale * weight
                for row in loop(0, result.rows):
                    self._write_row(self.operands.descriptor(sample, form)[row], result[row] * scale)

    def backward(self, record: Record, sample: Count, d_residuals: Matrix, d_branches: dict[str, Matrix]) -> None:
        """Fill `d_residuals` [K,D], and the gradients of the branches' unit vectors.

        Each part of a descriptor has a fixed length, so no gradient passes through the scale that joins them.
        """
        formula = self.formula
        vlad_scale, joint_scale = self._scales(record)
        for form, weight in formula.branches:
            load(d_branches[form], self.operands.descriptor(sample, form))
            d_branches[form][...] *= joint_scale * weight

        # A full row loses the gradient along itself; a fading row only its share of that along the whole vector.
        along_vlad = Variable(vlad_scale * 0)
        for cluster in loop(0, formula.clusters):
            load(d_residuals[cluster], self.operands.descriptor(sample)[cluster])
            row_scale = self._row_scale(record, cluster)
            along_row = total(d_residuals[cluster] * self.of(record, cluster)) * row_scale
            along_vlad.value += along_row
            self.row[0, cluster] = along_row
        for cluster in loop(0, formula.clusters):
            is_full, row_scale = record.lengths[0, cluster] > formula.eps, self._row_scale(record, cluster)
            along = where(is_full, self.row[0, cluster], along_vlad.value * vlad_scale * vlad_scale)
            d_row = d_residuals[cluster] - self.of(record, cluster) * (along * row_scale)
            d_residuals[cluster] = d_row * (row_scale * vlad_scale * joint_scale)

    def _row_scale(self, record: Record, cluster: Count) -> Value:
        return 1 / maximum(record.lengths[0, cluster], self.formula.eps)

    def _scales(self, record: Record) -> tuple[Value, Value]:
        """What makes the scaled rows a unit vector, and what then makes one of that and the branches."""
        squares = Variable(record.lengths[0, 0] * 0)
        for cluster in loop(0, self.formula.clusters):
            scaled = record.lengths[0, cluster] * self._row_scale(record, cluster)
            squares.value += scaled * scaled
        vlad_length = sqrt(squares.value)
        joint_square = _unit_length(vlad_length)
        for form, weight in self.formula.branches:
            joint_square += _unit_length(length(branch_result(record, form))) * weight**2
        return reciprocal(vlad_length), reciprocal(sqrt(joint_square))

    def _write_row(self, target: Matrix, values: Elements) -> None:
        if target.has_whole_vectors:
            target[...] = values
            return
        row = Matrix(self.row.start, 1, target.columns, 0)
        row[...] = values
        copy(target, row)


def _unit_length(norm: Value) -> Value:
    """1, or 0 for a vector without a direction."""
    return norm * reciprocal(norm)
