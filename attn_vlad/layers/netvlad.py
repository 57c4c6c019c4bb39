"""NetVLAD, its ghost and video variants, and all that AttnVLAD shares with them."""

import math
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import torch
from einops import rearrange
from torch import Tensor, nn

from .. import ops
from ..ops import reference, stages
from ..ops.stages import State
from . import vocabulary
from .burstiness import Burstiness
from .inputs import Descriptors, Layout, check_choice, check_count, check_layout, flatten, reads_channels_first
from .pooling import Pooling, Role, register_pool
from .weights import linear_weights, set_weight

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


class VLAD(Pooling):
    """The base of all VLAD layers: softly assigned residuals, normalised per cluster and then as a whole.

    Args:
        dim: D, the channels of one local descriptor.
        num_clusters: K.
        num_ghosts: G, clusters that take part in the softmax and are then dropped.
        alpha: the sharpness that the assignment starts with. By default `init_from_data` derives it.
        bias: whether the assignment has a bias. Without one, it compares directions only.
        eps: a cluster whose residual is shorter than this fades out instead of being scaled to unit length.
        normalize_input: L2-normalise each descriptor first.
        burstiness: weigh each position down by the number of those like it in its sample, as VLAD-BuFF does.
        layout: "auto" reads [B,N,D], [B,D,H,W] and [B,D,T,H,W] by rank. "channels_first" reads any [B,D,...],
            and "channels_last" any [B,...,D].
        order: the output lists cluster after cluster, or with "d_major" channel after channel as the original does.
        backend: "reference", "torch" (fused), "triton", or "auto".
    """

    gives_unit_vectors = True
    # A classifier has K·D weights per class.
    classifier_dim: ClassVar[int | None] = 128
    has_centroids: ClassVar[bool] = True
    """Otherwise `centroids` is None, and the descriptors themselves are summed."""
    centroids: nn.Parameter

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
        burstiness: bool = False,
        layout: Layout = "auto",
        order: Order = "k_major",
        backend: ops.Backend = "auto",
    ) -> None:
        super().__init__(dim)
        check_count("num_clusters", num_clusters)
        check_count("num_ghosts", num_ghosts, least=0)
        check_layout(layout)
        check_choice("order", order, get_args(Order))
        ops.check_backend(backend)
        if alpha is not None and not 0 < alpha < math.inf:
            raise ValueError(f"expected a positive, finite alpha, got {alpha}")
        if not 1e-18 <= eps < math.inf:
            raise ValueError(f"expected an eps of at least 1e-18, whose square float32 can hold, got {eps}")
        self.num_clusters, self.num_ghosts = int(num_clusters), int(num_ghosts)
        self.alpha, self.eps, self.normalize_input = alpha, eps, normalize_input
        self.layout, self.order, self.backend = layout, order, backend
        centroids = nn.Parameter(torch.empty(num_clusters, dim)) if self.has_centroids else None
        self.register_parameter("centroids", centroids)
        self.assign = nn.Linear(dim, num_clusters + num_ghosts, bias=bias)
        self.burstiness = Burstiness() if burstiness else None
        self._set_centres(nn.functional.normalize(torch.randn(num_clusters + num_ghosts, dim)), self._fallback_alpha)

    @property
    def out_features(self) -> int:  # type: ignore[override]
        return self.num_clusters * self.dim

    @property
    def options(self) -> dict[str, Any]:
        return self.vlad_options()

    def vlad_options(self) -> dict[str, Any]:
        """The options of `VLAD` itself, as they are now."""
        names = ("num_clusters", "num_ghosts", "alpha", "eps", "normalize_input", "layout", "order", "backend")
        options = {name: getattr(self, name) for name in names} | {"bias": self.assign.bias is not None}
        # Named only when on, since a training checkpoint resumes only with the very options that it has stored.
        return options if self.burstiness is None else options | {"burstiness": True}

    def centroids_or_zeros(self) -> Tensor:
        """What is subtracted from the descriptors of each cluster [K,D]."""
        return self.centroids if self.has_centroids else next(self.parameters()).new_zeros(self.num_clusters, self.dim)

    @property
    def least_descriptors(self) -> int:
        return self.num_clusters + self.num_ghosts

    def forward(self, x: Tensor, mask: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        """The unit-length descriptor [B, out_features] in the dtype of x.

        `mask` (True or 1 = use) and `weights` (one factor per position) have the shape of x without D, or a
        leading part of it such as [B,T]. Masked positions may hold anything, NaN included.
        """
        given = flatten(x, self.dim, self.layout, mask, weights)
        return self._ordered(ops.pool(self._inputs(given), self._settings(given.channels_first), self.backend))

    def accumulate(
        self, x: Tensor, mask: Tensor | None = None, weights: Tensor | None = None, *, state: State | None = None
    ) -> State:
        """Add one more piece of each sample, such as a video's next frames, to `state`. `finish` ends the stream."""
        self._check_streams()
        given = flatten(x, self.dim, self.layout, mask, weights)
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
        self._check_streams()
        inputs = self._inputs(Descriptors(state.sums, None, None, (), channels_first=False))
        with ops.full_precision(state.sums):
            return self._ordered(stages.finish(state, inputs, self._settings(False), ops.choose_backend(self.backend)))

    def explain(self, x: Tensor, mask: Tensor | None = None, weights: Tensor | None = None) -> Explanation:
        """The assignments, gates and correlations behind `forward`, in float32 or wider."""
        given = flatten(x, self.dim, self.layout, mask, weights)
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

    def fit(self, sample: Tensor, *, seed: int, sharpness: float) -> None:
        """Set the centroids by k-means, and the assignment to match them."""
        descriptors = reference.unit(sample) if self.normalize_input else sample
        centres = vocabulary.fit_centres(descriptors, self.num_clusters, self.num_ghosts, seed)
        weights = vocabulary.assignment_weights(centres, self.assign.bias is not None)
        alpha = self.alpha or vocabulary.fit_alpha(descriptors, *weights) or self._fallback_alpha
        self._set_centres(centres, alpha * sharpness)
        self._init_branches(sample, descriptors)

    def parameter_roles(self) -> dict[str, Role]:
        roles = super().parameter_roles()
        return roles | {name: "vocabulary" for name in roles if name.startswith(("assign.", "burstiness."))}

    def nearest_clusters(self, features: Tensor) -> Tensor:
        assignments = self.explain(self.arranged(features)).assignments
        return assignments.argmax(1 if reads_channels_first(self.layout, features.ndim) else -1)

    def contributions(self, features: Tensor, own: Tensor, other: Tensor) -> Tensor | None:
        """Each cluster's part is split exactly among its positions. The branches' part is left out."""
        explained = self.explain(self.arranged(features[None]))
        x = features if explained.channel_gate is None else features * explained.channel_gate
        x = reference.unit(x) if self.normalize_input else x
        assignments = explained.assignments[0].T if self.layout == "channels_first" else explained.assignments[0]
        pattern = "(k d) -> k d" if self.order == "k_major" else "(d k) -> k d"
        centroids = self.centroids_or_zeros()
        own_rows, other_rows = (rearrange(v[: centroids.numel()], pattern, d=self.dim) for v in (own, other))
        residuals = assignments.T @ x - assignments.sum(0)[:, None] * centroids
        targets = other_rows * (own_rows.norm(dim=1) / residuals.norm(dim=1).clamp_min(1e-12))[:, None]
        return (assignments * (x @ targets.T - (centroids * targets).sum(1))).sum(1)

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
        set_weight(self, "assign.weight", alpha * weight)
        if self.assign.bias is not None:
            set_weight(self, "assign.bias", alpha * bias)
        if self.has_centroids:
            set_weight(self, "centroids", centres[: self.num_clusters])

    def _rows(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """The unmasked descriptors [n,D] of one batch, on the layer's device."""
        device = next(self.parameters()).device
        given = flatten(x.to(device), self.dim, self.layout, None if mask is None else mask.to(device))
        gate = self._parts(given).get("channel_gate")
        if gate is not None:
            given = given._replace(source=given.x * gate[:, None], channels_first=False)
        return given.rows()

    def _inputs(self, given: Descriptors) -> ops.Inputs:
        weight, bias = linear_weights(self.assign, "`assign`")
        x = given.source
        if x.device != weight.device:
            raise ValueError(f"expected x on {weight.device}, where the layer is, got it on {x.device}")
        weights = given.weights if self.burstiness is None else self.burstiness(given, self.backend)
        return ops.Inputs(x, given.mask, weights, self.centroids, weight, bias, **self._parts(given))

    def _settings(self, channels_first: bool) -> ops.Settings:
        return ops.Settings(self.num_clusters, channels_first, self.normalize_input, eps=self.eps)

    def _ordered(self, descriptor: Tensor) -> Tensor:
        if self.order == "k_major":
            return descriptor
        size = self.num_clusters * self.dim
        by_channel = rearrange(descriptor[:, :size], "b (k d) -> b (d k)", d=self.dim)
        return torch.cat([by_channel, descriptor[:, size:]], 1)

    def _check_streams(self) -> None:
        if self.burstiness is not None:
            raise ValueError("burstiness compares all positions at once; build a layer without it to feed it in pieces")

    # What AttnVLAD adds.

    def _parts(self, given: Descriptors) -> dict[str, Any]:
        """The further fields of `ops.Inputs`."""
        return {}

    def _init_branches(self, sample: Tensor, descriptors: Tensor) -> None:
        pass


@register_pool("netvlad")
class NetVLAD(VLAD):
    """NetVLAD (Arandjelović et al., 2016): [B,D,H,W], [B,D,T,H,W] or [B,N,D] to [B, K·D]. See `VLAD` for options."""

    # Over all frames at once, it would be ActionVLAD.
    pools_frames_apart = True


@register_pool("action_vlad")
class ActionVLAD(VLAD):
    """ActionVLAD (Girdhar et al., 2017): one sum over all T·H·W positions of a clip [B,D,T,H,W], normalised once."""


@register_pool("ghost_vlad")
class GhostVLAD(VLAD):
    """GhostVLAD (Zhong et al., 2018): G more clusters absorb uninformative descriptors and are left out of [B, K·D]."""

    pools_frames_apart = True
    options = VLAD.options

    def __init__(self, dim: int, num_clusters: int = 64, num_ghosts: int = 1, **options: Any) -> None:
        super().__init__(dim, num_clusters, num_ghosts=num_ghosts, **options)
