"""A tile of one sample's positions: reading them, assigning them, and the gradients of both."""

import math
from dataclasses import replace
from functools import partial

from ...operands import ZERO_NORM
from .copying import copy, load
from .floats import exp_of_negative, sigmoid
from .language import Count, Value, loop, sqrt, where
from .matrices import Arena, Elements, Matrix, largest, padded, total
from .operands import Operands, Record, loaded
from .product import multiply

# Positions. Multiples of the product's 6 rows and of the copy's 8. The backward pass holds x and its gradient in cache.
FORWARD_TILE, BACKWARD_TILE = 240, 120


def length(elements: Elements) -> Value:
    return sqrt(total(elements.map(lambda value: value * value)))


def reciprocal(norm: Value) -> Value:
    """See `reference.reciprocal`."""
    return where(norm < 2 * ZERO_NORM, 0.0, 1 / norm)


class Tile:
    """The descriptors [count,D] of some positions, and the factors on their assignments."""

    def __init__(self, operands: Operands, scratch: Arena, size: int) -> None:
        formula = operands.formula
        self.operands, self.formula = operands, formula
        self._descriptors = scratch.matrix(size, formula.dim)
        self.norms, self.gates, self.factors = (scratch.matrix(1, size) for _ in range(3))
        if formula.has("gate_weight"):
            self.gate_weight = loaded(scratch, operands.input("gate_weight"))

    def read(self, sample: Count, first: Count, count: Count) -> Matrix:
        formula, operands = self.formula, self.operands
        descriptors, source = self._descriptors.part(0, count), operands.x(sample).part(first, count)
        if not source.has_whole_vectors:
            load(descriptors, source)
            source = descriptors
        for position in loop(0, count):
            descriptor, factor = descriptors[position], self.mask_factor(sample, first + position)
            values = source[position]
            if isinstance(factor, Value):
                values = values.map(partial(where, factor > 0, otherwise=0.0))
            norm: Value | float = 1.0
            if formula.normalize:
                norm = length(values)
                values *= reciprocal(norm)
            descriptor[...] = values
            if formula.has("gate_weight"):
                gate = 2 * sigmoid(total(descriptor * self.gate_weight) + operands.input("gate_bias")[0, 0])
                self.gates[0, position] = gate
                factor *= gate
            if formula.has("weights"):
                factor *= operands.input("weights")[sample, first + position]
            self.norms[0, position], self.factors[0, position] = norm, factor
        return descriptors

    def mask_factor(self, sample: Count, position: Count) -> Value | float:
        """1 where the position counts, and else 0."""
        return self.operands.input("mask")[sample, position] if self.formula.has("mask") else 1.0


class Assignment:
    """Adds tiles to a sample's sums."""

    def __init__(self, operands: Operands, scratch: Arena) -> None:
        formula = operands.formula
        self.operands, self.formula, self.tile = operands, formula, Tile(operands, scratch, FORWARD_TILE)
        self.weight = loaded(scratch, operands.input("weight").T)
        self.bias = scratch.matrix(1, formula.choices)
        self.bias[...] = 0.0
        if formula.has("bias"):
            copy(self.bias, operands.input("bias"))
        for column in loop(formula.choices, padded(formula.choices)):
            self.bias[0, column] = -math.inf
        self.assignments = scratch.matrix(FORWARD_TILE, formula.choices)
        self.masses = scratch.matrix(1, formula.choices)
        """Of one tile. Beside a whole sample's, most of a position's would be rounded away."""
        if formula.has("covariance_projection"):
            self.projection = loaded(scratch, operands.input("covariance_projection").T)
            self.scaled = scratch.matrix(FORWARD_TILE, formula.width)

    def add(self, record: Record, sample: Count, first: Count, count: Count, continues: Value) -> None:
        """Unless the tile `continues` the sample, it starts the sums."""
        formula, tile = self.formula, self.tile
        descriptors, assignments = tile.read(sample, first, count), self.assignments.part(0, count)
        saved_probabilities, saved_projections = self.operands.saved(sample, first, count)
        probabilities = saved_probabilities if formula.wanted else assignments
        multiply(assignments, descriptors, self.weight)
        # Three short loops let the processor overlap positions, where one long loop would wait for its sums.
        for position in loop(0, count):
            logits = assignments[position] + self.bias
            assignments[position] = logits - largest(logits)
        assignments[...] = assignments.map(exp_of_negative)
        self.masses[...] = 0.0
        for position in loop(0, count):
            probabilities[position] = assignments[position] * (1 / total(assignments[position]))
            assignments[position] = probabilities[position] * tile.factors[0, position]
            self.masses[...] += assignments[position]
        record.masses[...] += self.masses
        multiply(record.sums, assignments.T.part(0, formula.clusters), descriptors, add=continues)

        if formula.has("covariance_projection"):
            scaled = self.scaled.part(0, count)
            projections = saved_projections if formula.wanted else scaled
            multiply(projections, descriptors, self.projection)
            for position in loop(0, count):
                scaled[position] = projections[position] * (tile.norms[0, position] * tile.factors[0, position])
            multiply(record.covariance, scaled.T, scaled, add=continues)


class AssignmentBackward:
    """Takes the gradients of a sample's sums, which the caller fills in, back to its tiles."""

    def __init__(self, operands: Operands, scratch: Arena, gradients: dict[str, Matrix]) -> None:
        """`gradients` has a running sum for each parameter that wants one."""
        formula = operands.formula
        self.operands, self.formula, self.gradients = operands, formula, gradients
        self.tile = Tile(operands, scratch, BACKWARD_TILE)
        summed_singly = [name for name in ("bias", "gate_weight", "gate_bias") if name in gradients]
        self.tile_gradients = {name: scratch.matrix(*operands.shape(name)) for name in summed_singly}
        """See `Assignment.masses`."""
        size, dim, choices, width = BACKWARD_TILE, formula.dim, formula.choices, formula.width
        self.d_sums, self.d_masses = scratch.matrix(formula.clusters, dim), scratch.matrix(1, choices)
        self.d_masses[...] = 0.0  # The ghosts' stay so.
        self.d_sums_by_channel = scratch.matrix(dim, choices)
        self.d_logits, self.assignments = scratch.matrix(size, choices), scratch.matrix(size, choices)
        self.d_gate_logits, self.d_norms = scratch.matrix(1, size), scratch.matrix(1, size)
        if formula.has("covariance_projection"):
            self.d_covariance = scratch.matrix(width, width)
            """Plus its transpose."""
            self.d_projections = scratch.matrix(size, width)
        if "x" in formula.wanted:
            self.d_descriptors = scratch.matrix(size, dim)
            self.weight = loaded(scratch, operands.input("weight"))
            if formula.has("covariance_projection"):
                self.projection = loaded(scratch, operands.input("covariance_projection"))

    def start_sample(self) -> None:
        load(self.d_sums_by_channel, self.d_sums.T)

    def run(self, sample: Count, first: Count, count: Count) -> None:
        descriptors, gradients = self.tile.read(sample, first, count), self.gradients
        probabilities, projections = self.operands.saved(sample, first, count)
        d_logits = self.d_logits.part(0, count)
        multiply(d_logits, descriptors, self.d_sums_by_channel)
        if self.formula.has("covariance_projection"):
            multiply(self.d_projections, projections, self.d_covariance)
        for of_tile in self.tile_gradients.values():
            of_tile[...] = 0.0
        for position in loop(0, count):
            d_factor = self._through_softmax(position, probabilities[position])
            if self.formula.has("covariance_projection"):
                d_factor += self._through_covariance(position, projections[position])
            self._through_factor(sample, first, position, d_factor, descriptors[position])
        for name, of_tile in self.tile_gradients.items():
            gradients[name][...] += of_tile
        if "weight" in gradients:
            multiply(gradients["weight"], d_logits.T, descriptors, add=True)
        if "covariance_projection" in gradients:
            multiply(gradients["covariance_projection"], self.d_projections.part(0, count).T, descriptors, add=True)
        if "x" in self.formula.wanted:
            self._write_x_gradient(self.operands.x_gradient(sample).part(first, count), descriptors)

    def _through_softmax(self, position: Count, probabilities: Matrix) -> Value:
        """The gradient of the position's factor."""
        d_assignments = self.d_logits[position] + self.d_masses
        d_factor = total(d_assignments * probabilities)
        self.assignments[position] = probabilities * self.tile.factors[0, position]
        self.d_logits[position] = (d_assignments - d_factor) * self.assignments[position]
        if "bias" in self.gradients:
            self.tile_gradients["bias"][...] += self.d_logits[position]
        return d_factor

    def _through_covariance(self, position: Count, projection: Matrix) -> Value:
        """What the covariance adds to the gradient of the position's factor."""
        norm, factor = self.tile.norms[0, position], self.tile.factors[0, position]
        scale = norm * factor
        d_scale = scale * total(self.d_projections[position] * projection)
        self.d_projections[position] *= scale * scale
        self.d_norms[0, position] = d_scale * factor
        return d_scale * norm

    def _through_factor(self, sample: Count, first: Count, position: Count, d_factor: Value, row: Matrix) -> None:
        formula, tile, gradients = self.formula, self.tile, self.tile_gradients
        d_weight = d_factor * tile.mask_factor(sample, first + position)
        if formula.has("gate_weight"):
            gate = tile.gates[0, position]
            d_weight *= gate
            self.d_gate_logits[0, position] = d_gate_logit = d_factor * tile.factors[0, position] * (1 - gate / 2)
            if "gate_weight" in gradients:
                gradients["gate_weight"][...] += row * d_gate_logit
            if "gate_bias" in gradients:
                gradients["gate_bias"][0, 0] += d_gate_logit
        if "weights" in formula.wanted:
            self.operands.gradient("weights")[sample, first + position] = d_weight

    def _write_x_gradient(self, target: Matrix, descriptors: Matrix) -> None:
        formula, count = self.formula, descriptors.rows
        result = self.d_descriptors.part(0, count)
        multiply(result, self.d_logits.part(0, count), self.weight)
        multiply(result, replace(self.assignments, rows=count, columns=formula.clusters), self.d_sums, add=True)
        if formula.has("covariance_projection"):
            multiply(result, self.d_projections.part(0, count), self.projection, add=True)
        finished = target if target.has_whole_vectors else result
        for position in loop(0, count):
            descriptor, d_descriptor = descriptors[position], result[position]
            if formula.has("gate_weight"):
                d_descriptor += self.tile.gate_weight * self.d_gate_logits[0, position]
            if formula.normalize:
                # The L2 removes the part along the descriptor. The covariance alone sees its length.
                inverse = reciprocal(self.tile.norms[0, position])
                along = total(d_descriptor * descriptor) * inverse
                if formula.has("covariance_projection"):
                    along -= self.d_norms[0, position]
                d_descriptor = d_descriptor * inverse - descriptor * along
            finished[position] = d_descriptor
        if finished is not target:
            copy(target, finished)
