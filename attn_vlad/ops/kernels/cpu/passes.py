"""The two kernels. Every thread runs the same one, on its own copies of the weights and of one tile at a time."""

from . import branches
from .buffers import record_size
from .copying import copy
from .language import Count, loop, minimum, when, where
from .matrices import Arena, Matrix, total
from .operands import Operands, Record
from .positions import BACKWARD_TILE, FORWARD_TILE, Assignment, AssignmentBackward
from .residuals import Residuals
from .threads import Crew

_PER_POSITION = frozenset({"x", "weights"})


def forward(operands: Operands, crew: Crew, scratch: Arena) -> None:
    """A team shares a sample's positions, and then its clusters."""
    formula, numbers = operands.formula, operands.numbers
    with when(crew.is_working):
        assignment, residuals = Assignment(operands, scratch), Residuals(operands, scratch)
        dot = branches.Dot(operands, scratch) if formula.has("dot_projection") else None
    first_position, last_position = crew.share_in_team(numbers.positions)
    first_cluster, last_cluster = crew.share_in_team(formula.clusters)
    spare = Record(formula, scratch.matrix(1, record_size(formula)).start)

    def spare_of(member: Count) -> Record:
        return Record(formula, spare.sums.moved((member - crew.member) * numbers.scratch_size).start)

    for first_sample in loop(0, numbers.samples, crew.teams):
        sample = first_sample + crew.team
        is_busy = crew.is_working & (sample < numbers.samples)
        record = operands.record(sample) if formula.wanted else spare_of(0)
        with when(is_busy):
            own = Record(formula, where(crew.leads_team, record.sums.start, spare.sums.start))
            own.masses[...] = 0.0
            for first in loop(first_position, last_position, FORWARD_TILE):
                count = minimum(last_position - first, FORWARD_TILE)
                assignment.add(own, sample, first, count, continues=first > first_position)
        crew.wait_for_team()
        with when(is_busy):
            for member in loop(1, crew.team_size):
                _join(operands, crew, record, spare_of(member))
            residuals.measure(record, first_cluster, last_cluster)
            if dot is not None:
                dot.project(record, first_cluster, last_cluster - first_cluster)
        crew.wait_for_team()
        if dot is not None:
            with when(is_busy & crew.member.equals(crew.team_size - 1)):
                dot.compute(record)
        if formula.has("covariance_projection"):
            with when(is_busy & crew.leads_team):
                branches.compute_matrix_root(record)
        crew.wait_for_team()
        with when(is_busy):
            residuals.write(record, sample, first_cluster, last_cluster, writes_branches=crew.leads_team)
        crew.wait_for_team()


def _join(operands: Operands, crew: Crew, record: Record, other: Record) -> None:
    """Add this thread's share of another member's sums."""
    for cluster in loop(*crew.share_in_team(operands.formula.clusters)):
        record.sums[cluster] += other.sums[cluster]
        record.masses[0, cluster] += other.masses[0, cluster]
    if operands.formula.has("covariance_projection"):
        for row in loop(*crew.share_in_team(operands.formula.width)):
            record.covariance[row] += other.covariance[row]


def backward(operands: Operands, crew: Crew, scratch: Arena) -> None:
    """Each worker sums the parameters' gradients over its own samples, and then all add up those sums."""
    gradients = {}
    with when(crew.is_working):
        for name in sorted(operands.formula.wanted - _PER_POSITION):
            gradients[name] = scratch.matrix(*operands.shape(name))
            gradients[name][...] = 0.0
        _through_samples(operands, crew, scratch, gradients)
    crew.wait_for_all()
    with when(crew.is_working):
        for name, own in gradients.items():
            _add_up(operands.gradient(name), own, crew, operands.numbers.scratch_size)


def _through_samples(operands: Operands, crew: Crew, scratch: Arena, gradients: dict[str, Matrix]) -> None:
    """Each member of a team works out the gradient of the sample's sums, and takes it to its own positions."""
    formula, numbers = operands.formula, operands.numbers
    assignment, residuals = AssignmentBackward(operands, scratch, gradients), Residuals(operands, scratch)
    d_branches = {}
    if formula.has("dot_projection"):
        dot = branches.DotBackward(operands, scratch, gradients.get("dot_projection"))
        d_branches["dot"] = dot.gradient
    if formula.has("covariance_projection"):
        covariance = branches.CovarianceBackward(operands, scratch)
        d_branches["covariance"] = covariance.gradient
    first_position, last_position = crew.share_in_team(numbers.positions)

    for sample in loop(crew.team, numbers.samples, crew.teams):
        record, d_sums = operands.record(sample), assignment.d_sums
        residuals.backward(record, sample, d_sums, d_branches)
        if formula.has("centroids"):
            for cluster in loop(0, formula.clusters):
                assignment.d_masses[0, cluster] = -total(d_sums[cluster] * residuals.centroids[cluster])
        if "centroids" in gradients:
            for cluster in loop(*crew.share_in_team(formula.clusters)):
                gradients["centroids"][cluster] -= d_sums[cluster] * record.masses[0, cluster]
        if formula.has("dot_projection"):
            dot.run(record, d_sums, *crew.share_in_team(2 * formula.width))
        if formula.has("covariance_projection"):
            covariance.run(record, assignment.d_covariance)
        assignment.start_sample(residuals.centroids if formula.has("centroids") else None)
        for first in loop(first_position, last_position, BACKWARD_TILE):
            assignment.run(sample, first, minimum(last_position - first, BACKWARD_TILE))


def _add_up(target: Matrix, own: Matrix, crew: Crew, scratch_size: Count) -> None:
    """This thread's share of the rows, from the running sums of all workers."""
    first_worker = own.moved(-crew.thread * scratch_size)
    for row in loop(*crew.share_among_all(own.rows)):
        for worker in loop(1, crew.workers):
            first_worker[row] += first_worker.moved(worker * scratch_size)[row]
        copy(target[row], first_worker[row])
