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
from .packing import Packer
from .product import multiply

# Positions. Multiples of the product's 6 and 8 rows. The backward pass holds x and its gradient in cache.
FORWARD_TILE, BACKWARD_TILE = 240, 120


def length(elements: Elements) -> Value:
    return sqrt(total(elements.map(lambda value: value * value)))


def reciprocal(norm: Value) -> Value:
    """See `reference.reciprocal`."""
    return where(norm < 2 * ZERO_NORM, 0.0, 1 / norm)


class Tile:
    """The descriptors [count,D] of some positions, and the factors on their assignments.

    The descriptors keep their lengths, since unit vectors would be rounded. The small matrices take the `inverses`.
    """

    def __init__(self, operands: Operands, scratch: Arena, packer: Packer, size: int) -> None:
        formula = operands.formula
        self.operands, self.formula = operands, formula
        self._descriptors = scratch.matrix(size, formula.dim, packer.dtype)
        # A product reads a float32 tile as its right operand, whose rows must spread over the cache.
        self._may_stay_in_place = packer.rounds and not formula.has("mask")
        self.norms, self.inverses, self.gates, self.factors = (scratch.matrix(1, size) for _ in range(4))
        if formula.has("gate_weight"):
            self.gate_weight = loaded(scratch, operands.input("gate_weight"))

    def read(self, sample: Count, first: Count, count: Count) -> Matrix:
        formula, operands = self.formula, self.operands
        descriptors, source = self._descriptors.part(0, count), operands.x(sample).part(first, count)
        if not source.has_whole_vectors:
            load(descriptors, source)
            source = descriptors
        elif self._may_stay_in_place:
            descriptors = source = replace(source, room=descriptors.room)
        for position in loop(0, count):
            descriptor, factor = descriptors[position], self.mask_factor(sample, first + position)
            if isinstance(factor, Value):
                descriptor[...] = source[position].map(partial(where, factor > 0, otherwise=0.0))
            elif source is not descriptors:
                descriptor[...] = source[position]
            norm: Value | float = 1.0
            inverse: Value | float = 1.0
            if formula.normalize:
                norm = length(descriptor)
                inverse = reciprocal(norm)
            if formula.has("gate_weight"):
                gate = 2 * sigmoid(total(descriptor * self.gate_weight) * inverse + operands.input("gate_bias")[0, 0])
                self.gates[0, position] = gate
                factor *= gate
            if formula.has("weights"):
                factor *= operands.input("weights")[sample, first + position]
            self.norms[0, position], self.inverses[0, position], self.factors[0, position] = norm, inverse, factor
        return descriptors

    def mask_factor(self, sample: Count, position: Count) -> Value | float:
        """1 where the position counts, and else 0."""
        return self.operands.input("mask")[sample, position] if self.formula.has("mask") else 1.0


class Assignment:
    """Adds tiles to a sample's sums."""

    def __init__(self, operands: Operands, scratch: Arena) -> None:
        formula = operands.formula
        self.operands, self.formula, self.packer = operands, formula, Packer(operands, scratch)
        self.tile = Tile(operands, scratch, self.packer, FORWARD_TILE)
        # A large α makes the weights so long that rounding them would move the output by up to 20%.
        self.weight_parts = self.packer.exact_right(operands.input("weight"))
        self.bias = scratch.matrix(1, formula.choices)
        self.bias[...] = 0.0
        if formula.has("bias"):
            copy(self.bias, operands.input("bias"))
        for column in loop(formula.choices, padded(formula.choices)):
            self.bias[0, column] = -math.inf
        self.assignments = scratch.matrix(FORWARD_TILE, formula.choices)
        self.shares = scratch.matrix(FORWARD_TILE, formula.choices, self.packer.dtype)
        """The assignments over their descriptors' lengths."""
        self.masses = scratch.matrix(1, formula.choices)
        """Of one tile. Beside a whole sample's, most of a position's would be rounded away."""
        if formula.has("covariance_projection"):
            self.projection = self.packer.right(operands.input("covariance_projection").T)
            self.scaled = scratch.matrix(FORWARD_TILE, formula.width)

    def add(self, record: Record, sample: Count, first: Count, count: Count, continues: Value) -> None:
        """Unless the tile `continues` the sample, it starts the sums."""
        formula, tile, packer = self.formula, self.tile, self.packer
        descriptors, assignments = tile.read(sample, first, count), self.assignments.part(0, count)
        saved_probabilities, saved_projections = self.operands.saved(sample, first, count)
        probabilities = saved_probabilities if formula.wanted else assignments
        for index, weight in enumerate(self.weight_parts):
            multiply(assignments, descriptors, weight, add=index > 0)
        # Three short loops let the processor overlap positions, where one long loop would wait for its sums.
        for position in loop(0, count):
            logits = assignments[position] * tile.inverses[0, position] + self.bias
            assignments[position] = logits - largest(logits)
        assignments[...] = assignments.map(exp_of_negative)
        self.masses[...] = 0.0
        for position in loop(0, count):
            probabilities[position] = assignments[position] * (1 / total(assignments[position]))
            self._share_out(position, probabilities[position] * tile.factors[0, position])
        record.masses[...] += self.masses
        shares = replace(self.shares, rows=count, columns=formula.clusters)
        multiply(record.sums, packer.left(shares.T), packer.right(descriptors), add=continues)

        if formula.has("covariance_projection"):
            scaled = self.scaled.part(0, count)
            projections = saved_projections if formula.wanted else scaled
            multiply(projections, descriptors, self.projection)
            for position in loop(0, count):
                scaled[position] = projections[position] * tile.factors[0, position]
            multiply(record.covariance, scaled.T, scaled, add=continues)

    def _share_out(self, position: Count, assignments: Elements) -> None:
        """The masses are those of the rounded shares, whose rounding then cancels between sums and centroids."""
        inverse, shares = self.tile.inverses[0, position], self.shares[position]
        shares[...] = assignments * inverse
        # A descriptor without a direction has no shares, but has mass all the same.
        unshared = assignments.map(partial(where, inverse > 0, 0.0))
        self.masses[...] += shares * self.tile.norms[0, position] + unshared


class AssignmentBackward:
    """Takes the gradients of a sample's sums, which the caller fills in, back to its tiles."""

    def __init__(self, operands: Operands, scratch: Arena, gradients: dict[str, Matrix]) -> None:
        """`gradients` has a running sum for each parameter that wants one."""
        formula = operands.formula
        self.operands, self.formula, self.gradients = operands, formula, gradients
        self.packer = packer = Packer(operands, scratch)
        self.tile = Tile(operands, scratch, packer, BACKWARD_TILE)
        summed_singly = [name for name in ("bias", "gate_weight", "gate_bias") if name in gradients]
        self.tile_gradients = {name: scratch.matrix(*operands.shape(name)) for name in summed_singly}
        """See `Assignment.masses`."""
        size, dim, choices, width = BACKWARD_TILE, formula.dim, formula.choices, formula.width
        self.d_sums, self.d_masses = scratch.matrix(formula.clusters, dim), scratch.matrix(1, choices)
        self.d_assignments = scratch.matrix(size, choices)
        self.d_masses[...] = self.d_assignments[...] = 0.0  # The ghosts' stay so.
        self.d_scores, self.shares = (scratch.matrix(size, choices, packer.dtype) for _ in range(2))
        self.d_gate_scores, self.d_stretches = scratch.matrix(1, size), scratch.matrix(1, size)
        """The second is the gradient of a factor on the descriptor, which only the covariance sees."""
        if formula.has("covariance_projection"):
            self.d_covariance = scratch.matrix(width, width)
            """Plus its transpose."""
            self.d_projections = scratch.matrix(size, width)
        if "x" in formula.wanted:
            self.d_descriptors = scratch.matrix(size, dim)
            names = [name for name in ("weight", "covariance_projection") if formula.has(name)]
            self.parameters = {name: packer.right(operands.input(name)) for name in names}

    def start_sample(self, centroids: Matrix | None) -> None:
        d_sums = self.packer.rounded(self.d_sums)
        if self.packer.rounds and centroids is not None:
            # The masses' gradient takes the same rounding, which then cancels between x and its centroid.
            for cluster in loop(0, d_sums.rows):
                self.d_masses[0, cluster] -= total((d_sums[cluster] - self.d_sums[cluster]) * centroids[cluster])
        self.d_sums_by_channel = self.packer.right(d_sums.T)
        if "x" in self.formula.wanted:
            self.d_sums_by_cluster = self.packer.right(d_sums)

    def run(self, sample: Count, first: Count, count: Count) -> None:
        descriptors, gradients, packer = self.tile.read(sample, first, count), self.gradients, self.packer
        probabilities, projections = self.operands.saved(sample, first, count)
        multiply(self.d_assignments, descriptors, self.d_sums_by_channel)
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
        d_products = {"weight": self.d_scores.part(0, count)}
        if self.formula.has("covariance_projection"):
            d_products["covariance_projection"] = packer.rounded(self.d_projections.part(0, count))
        if trained := [(gradients[name], d_product) for name, d_product in d_products.items() if name in gradients]:
            by_position = packer.right(descriptors)
            for gradient, d_product in trained:
                multiply(gradient, packer.left(d_product.T), by_position, add=True)
        if "x" in self.formula.wanted:
            self._write_x_gradient(self.operands.x_gradient(sample).part(first, count), descriptors, d_products)

    def _through_softmax(self, position: Count, probabilities: Matrix) -> Value:
        """The gradient of the position's factor."""
        inverse = self.tile.inverses[0, position]
        d_assignments = self.d_assignments[position] * inverse + self.d_masses
        d_factor = total(d_assignments * probabilities)
        assignments = probabilities * self.tile.factors[0, position]
        d_logits = (d_assignments - d_factor) * assignments
        self.shares[position], self.d_scores[position] = assignments * inverse, d_logits * inverse
        if "bias" in self.gradients:
            self.tile_gradients["bias"][...] += d_logits
        return d_factor

    def _through_covariance(self, position: Count, projection: Matrix) -> Value:
        """What the covariance adds to the gradient of the position's factor."""
        factor = self.tile.factors[0, position]
        d_factor = factor * total(self.d_projections[position] * projection)
        self.d_projections[position] *= factor * factor
        self.d_stretches[0, position] = d_factor * factor
        return d_factor

    def _through_factor(self, sample: Count, first: Count, position: Count, d_factor: Value, row: Matrix) -> None:
        formula, tile, gradients = self.formula, self.tile, self.tile_gradients
        d_weight = d_factor * tile.mask_factor(sample, first + position)
        if formula.has("gate_weight"):
            gate = tile.gates[0, position]
            d_weight *= gate
            d_gate_logit = d_factor * tile.factors[0, position] * (1 - gate / 2)
            self.d_gate_scores[0, position] = d_gate_score = d_gate_logit * tile.inverses[0, position]
            if "gate_weight" in gradients:
                gradients["gate_weight"][...] += row * d_gate_score
            if "gate_bias" in gradients:
                gradients["gate_bias"][0, 0] += d_gate_logit
        if "weights" in formula.wanted:
            self.operands.gradient("weights")[sample, first + position] = d_weight

    def _write_x_gradient(self, target: Matrix, descriptors: Matrix, d_products: dict[str, Matrix]) -> None:
        formula, count = self.formula, descriptors.rows
        result = self.d_descriptors.part(0, count)
        multiply(result, self.shares.part(0, count), self.d_sums_by_cluster)
        for name, d_product in d_products.items():
            multiply(result, d_product, self.parameters[name], add=True)
        # x and its gradient have whole vectors alike, so this never overwrites x itself.
        finished = target if target.has_whole_vectors else descriptors
        for position in loop(0, count):
            descriptor, d_descriptor = descriptors[position], result[position]
            if formula.has("gate_weight"):
                d_descriptor += self.tile.gate_weight * self.d_gate_scores[0, position]
            if formula.normalize:
                # The L2 removes the part along the descriptor. The covariance alone sees its length.
                inverse, along = self.tile.inverses[0, position], total(d_descriptor * descriptor)
                if formula.has("covariance_projection"):
                    along -= self.d_stretches[0, position]
                d_descriptor -= descriptor * (along * inverse * inverse)
            finished[position] = d_descriptor
        if finished is not target:
            copy(target, finished)
