"""The buffers and launches of one call, worked out once for each shape."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ...autograd import full_precision
from ...operands import Inputs
from ..variants import Buffers, Sizes, Variant, dense_like, input_shapes
from . import buffers, tuning
from .device import assignment, assignment_backward, branches, narrowing, parameter_gradients, scaling, sums
from .launching import Launch, Workspace, aligned, current_stream
from .tuning import ceil_div, padded, power_of_2

Step = Callable[[Workspace], None]

# The name of a tensor that is None in every workspace.
_NOTHING = "nothing"


class Pass:
    """Buffers to allocate, and steps to run on them."""

    def __init__(self, allocated: Buffers, steps: list[Step], device: torch.device) -> None:
        self.device = device
        # Each buffer waits for the first step that may use it, so that the GPU starts as early as it can.
        waiting = dict(allocated)
        self._stages: list[tuple[list, Step]] = []
        for step in steps:
            names = step.tensor_names if isinstance(step, Launch) else list(waiting)
            self._stages.append(([(name, *waiting.pop(name)) for name in names if name in waiting], step))
        self._blank: Workspace = {
            name: None for step in steps if isinstance(step, Launch) for name in step.tensor_names
        }

    def run(self, x: Tensor, named: Iterable[tuple[str, Tensor | None]]) -> Workspace:
        workspace, device = self._blank.copy(), self.device
        workspace["x"] = x
        for name, tensor in named:
            if tensor is not None:
                workspace[name] = aligned(tensor)
        # Triton launches on the current device, whichever the tensors are on.
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            workspace["stream"] = current_stream(device)
            for new_buffers, step in self._stages:
                for name, shape, dtype in new_buffers:
                    workspace[name] = torch.empty(shape, dtype=dtype, device=device)
                step(workspace)
        return workspace


class Plan:
    """A variant of the kernels at given sizes.

    At most `splits` programs share a sample's sums. `like_x` has the shape and strides of x, and needs no data.
    """

    def __init__(self, variant: Variant, sizes: Sizes, splits: int, like_x: Tensor, channels_first: bool) -> None:
        self.variant, self.formula, self.sizes = variant, variant.formula, sizes
        self._chip = tuning.chip(variant.device)
        self._tile_positions = tuning.tile_positions(self.formula)
        self._tiles = ceil_div(sizes.positions, self._tile_positions)
        self._shape, self._dense_strides = like_x.shape, dense_like(like_x, channels_first).stride()
        self._values = self._shared_values()
        self._saved = list(buffers.saved(self.formula, sizes.samples, sizes.positions))
        self.forward_pass = self._plan_forward(splits)
        self.backward_pass = self._plan_backward() if self.formula.wanted else None

    def forward(self, inputs: Inputs) -> tuple[Any, list[Any]]:
        """The descriptors, and the tensors that `backward` needs."""
        workspace = self.forward_pass.run(inputs.x, zip(Inputs._fields[1:], inputs[1:], strict=True))
        return workspace["descriptors"], [workspace[name] for name in self._saved]

    def backward(self, inputs: Inputs, saved: Iterable[Tensor], upstream: Tensor) -> list[Tensor | None]:
        """The gradient of each input that the formula wants, and None for the others."""
        assert self.backward_pass is not None
        named = [*zip(Inputs._fields[1:], inputs[1:], strict=True), *zip(self._saved, saved, strict=True)]
        workspace = self.backward_pass.run(inputs.x, [*named, ("upstream", upstream)])
        return [workspace.get(name) for name in _GRADIENTS]

    def empty_like_x(self) -> Tensor:
        return torch.empty_strided(
            self._shape, self._dense_strides, dtype=self.formula.dtype(), device=self.variant.device
        )

    def _shared_values(self) -> dict[str, Any]:
        """The numbers and constants that mean the same to every kernel."""
        formula, layout = self.formula, self.variant.layout
        values: dict[str, Any] = self.sizes._asdict() | {
            "tiles": self._tiles,
            "DIM": formula.dim,
            "CLUSTERS": formula.clusters,
            "CHOICES": formula.choices,
            "WIDTH": formula.width,
            "SIZE": formula.size,
            "WEIGHT_ROWS": formula.weight_rows,
            "NORMALIZE": formula.normalize,
            "GATE_DESCRIPTORS": formula.gate_descriptors,
            "EPS": formula.eps,
            "PRECISION": self.variant.precision,
            "FIRST": layout.first,
            "DENSE": layout.dense,
            "ALIGN": layout.align,
            "BLOCK_N": self._tile_positions,
            "BLOCK_K": padded(formula.clusters),
            "BLOCK_CHOICES": padded(formula.choices),
            "BLOCK_E": padded(formula.width),
            "BLOCK_ROWS": tuning.rows_to_scale(formula),
        }
        weights = dict(formula.branches)
        for form in ("dot", "covariance"):
            values[f"{form.upper()}_START"] = formula.start_of(form) if form in weights else None
            values[f"{form.upper()}_WEIGHT"] = weights.get(form)
        return values

    def _launch(
        self, kernel: Any, grid: tuple[int, ...], sources: dict[str, str], tiles: tuning.Tiles, **values: Any
    ) -> Launch:
        return Launch(kernel, grid, self._values | {"BLOCK_D": tiles.channels} | values, sources, tiles)

    def _weight_sources(self) -> dict[str, str]:
        if self.formula.narrows_weights:
            return {}
        return {"weight_high": "weight", "gate_row": "gate_weight", "projection_rows": "covariance_projection"}

    def _plan_forward(self, most_splits: int) -> Pass:
        formula, samples, tiles = self.formula, self.sizes.samples, self._tiles
        allocated = buffers.forward(formula, samples, self.sizes.positions, tiles, self._tile_positions)
        sources = self._weight_sources()
        if "residuals" not in allocated:
            sources["residuals"] = "descriptors"
        steps: list[Step] = []

        if formula.narrows_weights:
            copies = samples if formula.has("channel_gate") else 1
            grid = (copies, formula.position_rows, ceil_div(formula.dim, tuning.NARROWING_TILES.channels))
            steps.append(self._launch(narrowing.narrow_weights, grid, sources, tuning.NARROWING_TILES))
        assigning = tuning.assignment_tiles(self.variant, self._chip)
        steps.append(self._launch(assignment.assign, (samples * tiles,), sources, assigning))

        summing = tuning.sum_tiles(self.variant, padded(formula.clusters), self._chip)
        blocks = ceil_div(formula.dim, summing.channels)
        allocated["block_squares"] = (samples, blocks, formula.clusters), torch.float32
        span = ceil_div(tiles, most_splits)
        splits = ceil_div(tiles, span)
        steps.append(
            self._launch(
                sums.weighted_sums, (samples * splits * blocks,), sources | {"coefficients": "shares"}, summing,
                group_tiles=tiles, splits=splits, span=span, ROWS=formula.clusters, PART_ROWS=formula.clusters,
            )
        )  # fmt: skip
        if self.variant.split:
            allocated["parts"] = (samples, splits, formula.clusters, formula.dim), torch.float32
            steps.append(
                self._launch(
                    sums.join_sums, (samples, blocks), sources, tuning.Tiles(summing.channels, warps=8), splits=splits
                )
            )

        if formula.branches:
            steps.append(self._launch_branches(branches.describe_branches, sources, backward=False))
        programs = ceil_div(formula.clusters, tuning.rows_to_scale(formula)) + len(formula.branches)
        blocking = {"BLOCKS": blocks, "PADDED_BLOCKS": power_of_2(blocks)}
        steps.append(
            self._launch(
                scaling.scale_descriptors,
                (samples, programs),
                sources,
                tuning.scaling_tiles(self.variant, self._chip, backward=False),
                **blocking,
            )
        )
        return Pass(allocated, steps, self.variant.device)

    def _launch_branches(self, kernel: Any, sources: dict[str, str], backward: bool) -> Launch:
        grid, tiling = (self.sizes.samples, len(self.formula.branches)), tuning.branch_tiles(self.variant, backward)
        return self._launch(kernel, grid, sources, tiling, BLOCK_K=tuning.branch_clusters(self.variant))

    def _plan_backward(self) -> Pass:
        formula, samples, tiles = self.formula, self.sizes.samples, self._tiles
        allocated = buffers.backward(formula, samples, tiles, self._tile_positions)
        for name, shape in input_shapes(formula, samples, self.sizes.positions).items():
            if name in formula.wanted and name not in ("channel_gate", "dot_projection"):
                allocated[f"d_{name}"] = shape, formula.dtype(name)
        sources = self._weight_sources()
        steps: list[Step] = []

        if formula.branches:
            steps.append(self._launch_branches(branches.describe_branches_backward, sources, backward=True))
        if formula.has("dot_projection"):
            steps.append(_through_dot_projection)
        programs = ceil_div(formula.clusters, tuning.rows_to_scale(formula))
        steps.append(
            self._launch(
                scaling.scale_backward,
                (samples, programs),
                sources,
                tuning.scaling_tiles(self.variant, self._chip, backward=True),
            )
        )

        if "x" in formula.wanted:
            steps.append(lambda workspace: workspace.update(d_x=self.empty_like_x()))
        if formula.wanted - {"centroids", "dot_projection"}:
            tiling = tuning.assignment_backward_tiles(self.variant, self._chip)
            steps.append(self._launch(assignment_backward.assign_backward, (samples * tiles,), sources, tiling))
        if "channel_gate" in formula.wanted:
            steps.append(_add_channel_gate_parts)

        part_count = 0
        if formula.sums_weight_gradients:
            part_count, launch = self._launch_weight_gradients()
            allocated["parts"] = (part_count, formula.position_rows, formula.dim), torch.float32
            steps.append(launch)
        if formula.sums_weight_gradients or "centroids" in formula.wanted:
            rows, tiling = formula.position_rows + formula.clusters + formula.choices + 1, tuning.GRADIENT_TILES
            steps.append(
                self._launch(
                    parameter_gradients.add_parameter_gradients, (rows, ceil_div(formula.dim, tiling.channels)),
                    {} if "d_residuals" in allocated else {"d_residuals": "d_sums"}, tiling,
                    part_count=part_count, tile_count=samples * tiles, PART_ROWS=formula.position_rows,
                )
            )  # fmt: skip
        return Pass(allocated, steps, self.variant.device)

    def _launch_weight_gradients(self) -> tuple[int, Launch]:
        """The number of parts that the launch writes, and the launch."""
        formula, samples = self.formula, self.sizes.samples
        span = tuning.gradient_span(formula, samples * self._tiles, self._chip)
        # A channel gate scales each sample's sums, so no span may cross into the next sample.
        groups, group_tiles = (samples, self._tiles) if formula.has("channel_gate") else (1, samples * self._tiles)
        splits = ceil_div(group_tiles, span)
        tiling = tuning.sum_tiles(self.variant, tuning.padded_rows(formula), self._chip)
        unused = dict.fromkeys(("centroids", "sums", "residuals", "masses"), _NOTHING)
        return groups * splits, self._launch(
            sums.weighted_sums, (groups * splits * ceil_div(formula.dim, tiling.channels),),
            unused | {"coefficients": "d_scores"}, tiling, group_tiles=group_tiles, splits=splits, span=span,
            ROWS=formula.choices, PART_ROWS=formula.position_rows, BLOCK_K=padded(formula.choices),
        )  # fmt: skip


_GRADIENTS = [f"d_{name}" for name in Inputs._fields]


def _through_dot_projection(workspace: dict[str, Any]) -> None:
    """Two plain matrix products, which are cuBLAS's to do."""
    d_projected, projection = workspace["d_cluster_projections"], workspace["dot_projection"]
    with full_precision(d_projected):
        torch.mm(d_projected, projection.to(d_projected.dtype), out=workspace["d_sums_from_dot"])
        if (summed := workspace.get("sums")) is not None:
            workspace["d_dot_projection"] = torch.mm(d_projected.T, summed).to(projection.dtype)


def _add_channel_gate_parts(workspace: dict[str, Any]) -> None:
    workspace["d_channel_gate"] = workspace["tile_d_channel_gate"].sum(1).to(workspace["channel_gate"].dtype)
