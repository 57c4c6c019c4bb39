"""NetVLAD, its ghost and video variants, and all that AttnVLAD shares with them."""

import math
from typing import Any, Literal, NamedTuple, Self, get_args

import torch
from torch import Tensor, nn

from .. import ops
from ..ops import reference, stages
from ..ops.stages import State
from . import vocabulary
from .inputs import Batches, Descriptors, Layout, check_choice, check_count, check_layout, each_batch, flatten

Order = Literal["k_major", "d_major"]


class Explanation(NamedTuple):
    """What a layer did with one input. Parts that the layer lacks are None."""

    assignments: Tensor
    """In the layout of x, with K in the place of D. Gates, weights and the mask are included."""
    spatial_gate: Tensor | None = None
    """In the shape of x without D."""
    channel_gate: Tensor | None = None
    """[B,D]"""
    correlation: Tensor | None = None
    """Z [B,K,K] of the first of the "dot" and "softmax" branches."""
    covariance: Tensor | None = None
    """[B,d,d]"""


class VLAD(nn.Module):
    """The base of all VLAD layers: softly assigned residuals, normalised per cluster and then as a whole.

    Args:
        dim: D, the channels of one local descriptor.
        num_clusters: K.
        num_ghosts: G, clusters that take part in the softmax and are then dropped.
        alpha: the sharpness that the assignment starts with. By default `init_from_data` derives it.
        bias: whether the assignment has a bias. Without one, it compares directions only.
        eps: a cluster whose residual is shorter than this fades out instead of being scaled to unit length.
        normalize_input: L2-normalise each descriptor first.
        layout: "auto" reads [B,N,D], [B,D,H,W] and [B,D,T,H,W] by rank. "channels_first" reads any [B,D,...],
            and "channels_last" any [B,...,D].
        order: the output lists cluster after cluster, or with "d_major" channel after channel as the original does.
        backend: "reference", "torch" (fused), "triton", or "auto".
    """

    def __init__(
        self,
        dim: int,
        num_clusters: int = 64,
        *,
        num_ghosts: int = 0,
        alpha: float | None = None,
        bias: bool = True,
        eps: float = 1e-6,
        normalize_input: bool = True,
        layout: Layout = "auto",
        order: Order = "k_major",
        backend: ops.Backend = "auto",
    ) -> None:
        super().__init__()
        check_count("dim", dim)
        check_count("num_clusters", num_clusters)
        check_count("num_ghosts", num_ghosts, least=0)
        check_layout(layout)
        check_choice("order", order, get_args(Order))
        ops.check_backend(backend)
        if alpha is not None and not 0 < alpha < math.inf:
            raise ValueError(f"expected a positive, finite alpha, got {alpha}")
        if not 1e-18 <= eps < math.inf:
            raise ValueError(f"expected an eps of at least 1e-18, whose square float32 can hold, got {eps}")
        self.dim, self.num_clusters, self.num_ghosts = int(dim), int(num_clusters), int(num_ghosts)
        self.alpha, self.eps, self.normalize_input = alpha, eps, normalize_input
        self.layout, self.order, self.backend = layout, order, backend
        self.centroids = nn.Parameter(torch.empty(num_clusters, dim))
        self.assign = nn.Linear(dim, num_clusters + num_ghosts, bias=bias)
        self._set_centres(nn.functional.normalize(torch.randn(num_clusters + num_ghosts, dim)), self._fallback_alpha)

    @property
    def out_features(self) -> int:
        return self.num_clusters * self.dim

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that, with `dim`, build a layer like this one."""
        names = ("num_clusters", "num_ghosts", "alpha", "eps", "normalize_input", "layout", "order", "backend")
        return {name: getattr(self, name) for name in names} | {"bias": self.assign.bias is not None}

    @property
    def has_random_centroids(self) -> bool:
        """Whether the centroids are still the constructor's: neither initialised from data, trained nor loaded."""
        centroids, weight = self.centroids.detach().float(), self.assign.weight.detach().float()
        start, _ = vocabulary.assignment_weights(centroids, self.assign.bias is not None)
        tolerance = max(1e-5, 4 * torch.finfo(self.centroids.dtype).eps)
        return bool(((centroids.norm(dim=1) - 1).abs() < tolerance).all()) and torch.allclose(
            weight[: self.num_clusters], self._fallback_alpha * start, rtol=tolerance, atol=tolerance
        )

    def forward(self, x: Tensor, mask: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        """The unit-length descriptor [B, out_features] in the dtype of x.

        `mask` (bool, True = use) and `weights` (one factor per position) have the shape of x without D, or a
        leading part of it such as [B,T]. Masked positions may hold anything, NaN included.
        """
        given = self._read(x, mask, weights)
        return self._ordered(ops.pool(self._inputs(given), self._settings(given.channels_first), self.backend))

    def accumulate(
        self, x: Tensor, mask: Tensor | None = None, weights: Tensor | None = None, *, state: State | None = None
    ) -> State:
        """Add one more piece of each sample, such as a video's next frames, to `state`. `finish` ends the stream."""
        self._check_streams()
        given = self._read(x, mask, weights)
        inputs, settings = self._inputs(given), self._settings(given.channels_first)
        with ops.full_precision(x):
            new, _ = stages.accumulate(inputs, settings, ops.choose_backend(self.backend))
        if state is None:
            return new
        if state.sums.shape != new.sums.shape:
            raise ValueError(
                f"expected a piece that gives [B,K,D] = {list(state.sums.shape)}, got {list(new.sums.shape)}"
            )
        correlations = {name: state.correlations[name] + value for name, value in new.correlations.items()}
        return State(state.sums + new.sums, state.mass + new.mass, correlations, new.dtype)

    def finish(self, state: State) -> Tensor:
        """The descriptor [B, out_features] of all pieces given to `accumulate`."""
        inputs = self._inputs(Descriptors(state.sums, None, None, (), channels_first=False))
        with ops.full_precision(state.sums):
            return self._ordered(stages.finish(state, inputs, self._settings(False), ops.choose_backend(self.backend)))

    def explain(self, x: Tensor, mask: Tensor | None = None, weights: Tensor | None = None) -> Explanation:
        """The assignments, gates and correlations behind `forward`, in float32 or wider."""
        given = self._read(x, mask, weights)
        inputs, settings = self._inputs(given), self._settings(given.channels_first)
        with ops.full_precision(x):
            state, (assignments, gate) = stages.accumulate(inputs, settings, ops.choose_backend(self.backend), True)
            correlations = {form: stages.correlation(form, state, inputs) for form, _ in settings.branches}
        assert assignments is not None
        covariance = correlations.pop("covariance", None)
        return Explanation(
            given.unflatten(assignments.transpose(1, 2)),
            None if gate is None else given.unflatten(gate),
            inputs.channel_gate,
            next(iter(correlations.values()), None),
            covariance,
        )

    @torch.no_grad()
    def init_from_data(
        self,
        batches: Batches,
        *,
        seed: int = 0,
        sharpness: float = 1.0,
        max_descriptors: int = vocabulary.MAX_DESCRIPTORS,
    ) -> Self:
        """Set the centroids by k-means, and the assignment to match them. Returns the layer.

        Args:
            batches: one input, or an iterable of inputs or of tuples such as (x, labels) and (x, mask).
            seed: the same seed and data give the same weights.
            sharpness: a factor on α. At 1, a descriptor's best assignment is typically 100 times its second best.
            max_descriptors: the size of the uniform sample that is clustered, which bounds the memory.
        """
        check_count("max_descriptors", max_descriptors, self.num_clusters + self.num_ghosts)
        if not 0 < sharpness < math.inf:
            raise ValueError(f"expected a positive, finite sharpness, got {sharpness}")
        # The batches may run the caller's backbone, so only the fitting leaves autocast.
        sample = vocabulary.sample_rows((self._rows(*batch) for batch in each_batch(batches)), max_descriptors, seed)
        with ops.full_precision(sample):
            sample = sample.to(ops.wide(sample.dtype))
            descriptors = reference.unit(sample) if self.normalize_input else sample
            centres = vocabulary.fit_centres(descriptors, self.num_clusters, self.num_ghosts, seed)
            weights = vocabulary.assignment_weights(centres, self.assign.bias is not None)
            alpha = self.alpha or vocabulary.fit_alpha(descriptors, *weights) or self._fallback_alpha
            self._set_centres(centres, alpha * sharpness)
            self._init_branches(sample, descriptors)
        return self

    def extra_repr(self) -> str:
        ghosts = f", num_ghosts={self.num_ghosts}" if self.num_ghosts else ""
        return f"{self.dim}, num_clusters={self.num_clusters}{ghosts}, out_features={self.out_features}"

    @property
    def _fallback_alpha(self) -> float:
        # Against random unit centres this spreads the logits by about 2, whatever D is.
        return self.alpha or math.sqrt(self.dim)

    @torch.no_grad()
    def _set_centres(self, centres: Tensor, alpha: float) -> None:
        weight, bias = vocabulary.assignment_weights(centres, self.assign.bias is not None)
        self.centroids.copy_(centres[: self.num_clusters])
        self.assign.weight.copy_(alpha * weight)
        if self.assign.bias is not None:
            self.assign.bias.copy_(alpha * bias)

    def _read(self, x: Tensor, mask: Tensor | None, weights: Tensor | None) -> Descriptors:
        given = flatten(x, self.dim, self.layout, mask, weights)
        if x.device != self.centroids.device:
            raise ValueError(f"expected x on {self.centroids.device}, where the layer is, got it on {x.device}")
        return given

    def _rows(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """The unmasked descriptors [n,D] of one batch, on the layer's device."""
        device = self.centroids.device
        given = flatten(x.to(device), self.dim, self.layout, None if mask is None else mask.to(device))
        gate = self._inputs(given).channel_gate
        if gate is not None:
            given = given._replace(source=given.x * gate[:, None], channels_first=False)
        return given.rows()

    def _inputs(self, given: Descriptors) -> ops.Inputs:
        assign = self.assign
        return ops.Inputs(given.source, given.mask, given.weights, self.centroids, assign.weight, assign.bias)

    def _settings(self, channels_first: bool) -> ops.Settings:
        return ops.Settings(self.num_clusters, channels_first, self.normalize_input, eps=self.eps)

    def _ordered(self, descriptor: Tensor) -> Tensor:
        if self.order == "k_major":
            return descriptor
        size = self.num_clusters * self.dim
        columns = descriptor[:, :size].unflatten(1, (self.num_clusters, self.dim)).transpose(1, 2)
        return torch.cat([columns.flatten(1), descriptor[:, size:]], 1)

    # What AttnVLAD adds.

    def _check_streams(self) -> None:
        pass

    def _init_branches(self, sample: Tensor, descriptors: Tensor) -> None:
        pass


class NetVLAD(VLAD):
    """NetVLAD (Arandjelović et al., 2016): [B,D,H,W], [B,D,T,H,W] or [B,N,D] to [B, K·D]. See `VLAD` for options."""


class ActionVLAD(VLAD):
    """ActionVLAD (Girdhar et al., 2017): one sum over all T·H·W positions of a clip [B,D,T,H,W], normalised once."""


class GhostVLAD(VLAD):
    """GhostVLAD (Zhong et al., 2018): G more clusters absorb uninformative descriptors and are left out of [B, K·D]."""

    def __init__(self, dim: int, num_clusters: int = 64, num_ghosts: int = 1, **options: Any) -> None:
        super().__init__(dim, num_clusters, num_ghosts=num_ghosts, **options)
