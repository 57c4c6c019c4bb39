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
    """The base of all VLAD layers, which pool any number of local descriptors into one unit vector [B, K·D].

    Each descriptor is softly assigned to K clusters. Each cluster sums its residuals: the descriptors minus its
    centroid. The sums are scaled to unit length, one by one and then as a whole.

    The input is a map [B,D,H,W], a clip [B,D,T,H,W] or tokens [B,N,D]. A new layer has random centroids, so call
    `init_from_data` before you use or train it.

    Args:
        dim: D, the channels of one local descriptor.
        num_clusters: K, the number of clusters.
        num_ghosts: G, further clusters that take part in the softmax and are then dropped.
        alpha: the sharpness that the assignment starts with. By default `init_from_data` derives it.
        bias: whether the assignment has a bias. Without one, it compares directions only.
        eps: a cluster whose residual is shorter than this fades out instead of being scaled to unit length.
        normalize_input: whether to scale each descriptor to unit length first.
        burstiness: weigh each position down by the number of those like it in its sample, as VLAD-BuFF does.
        layout: "auto" reads [B,N,D], [B,D,H,W] and [B,D,T,H,W] by rank. "channels_first" reads any [B,D,...],
            and "channels_last" any [B,...,D].
        order: the output lists cluster after cluster, or with "d_major" channel after channel as the original does.
        backend: "auto" picks the fastest way to compute the layer. "reference", "torch" and "triton" force one.

    Examples:
        >>> tokens = torch.randn(2, 50, 16)
        >>> layer = av.VLAD(16, num_clusters=4).init_from_data(tokens)
        >>> layer(tokens, mask=torch.rand(2, 50) > 0.1).shape
        torch.Size([2, 64])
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
        self.alpha, self.eps, self.normalize_input = alpha, eps, bool(normalize_input)
        self.layout, self.order, self.backend = layout, order, backend
        centroids = nn.Parameter(torch.empty(num_clusters, dim)) if self.has_centroids else None
        self.register_parameter("centroids", centroids)
        self.assign = nn.Linear(dim, num_clusters + num_ghosts, bias=bias)
        self.burstiness = Burstiness() if burstiness else None
        self._set_centres(nn.functional.normalize(torch.randn(num_clusters + num_ghosts, dim)), self._fallback_alpha)

    @property
    def out_features(self) -> int:  # type: ignore[override]
        """The length of the output: K·D."""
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
        """Pool each sample into a vector [B, out_features] of unit length, in the dtype of x.

        Args:
            x: a map [B,D,H,W], a clip [B,D,T,H,W] or tokens [B,N,D], unless `layout` says otherwise.
            mask: True or 1 at the positions to use. It has the shape of x without D, or a leading part of that such
                as [B,T]. The other positions may hold anything, NaN included.
            weights: one factor for each position, shaped like `mask`.
        """
        local = flatten(x, self.dim, self.layout, mask, weights)
        return self._ordered(ops.pool(self._inputs(local), self._settings(local.channels_first), self.backend))

    def accumulate(
        self, x: Tensor, mask: Tensor | None = None, weights: Tensor | None = None, *, state: State | None = None
    ) -> State:
        """Add one more piece of each sample, such as a video's next frames [B,D,T,H,W], and return the new state.

        The arguments are those of `forward`. Leave `state` out for the first piece, and give the last one to `finish`.

        Examples:
            >>> layer, state = av.ActionVLAD(16, num_clusters=4), None
            >>> for frames in torch.randn(2, 16, 6, 7, 7).split(2, dim=2):
            ...     state = layer.accumulate(frames, state=state)
            >>> layer.finish(state).shape
            torch.Size([2, 64])
        """
        self._check_streams()
        local = flatten(x, self.dim, self.layout, mask, weights)
        inputs, settings = self._inputs(local), self._settings(local.channels_first)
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
        """The assignments, gates and correlations behind `forward`, in float32 or wider. It takes the same arguments.

        Examples:
            >>> av.NetVLAD(16, num_clusters=4).explain(torch.randn(2, 16, 7, 7)).assignments.shape
            torch.Size([2, 4, 7, 7])
        """
        local = flatten(x, self.dim, self.layout, mask, weights)
        inputs, settings = self._inputs(local), self._settings(local.channels_first)
        with ops.full_precision(x):
            state, (assignments, gate) = stages.accumulate(inputs, settings, ops.choose_backend(self.backend), True)
            correlations = {form: stages.correlation(form, state, inputs) for form, _ in settings.branches}
        assert assignments is not None
        covariance = correlations.pop("covariance", None)
        return Explanation(
            local.unflatten(assignments.transpose(1, 2)),
            None if gate is None else local.unflatten(gate),
            inputs.channel_gate,
            next(iter(correlations.values()), None),
            covariance,
        )

    def fit(self, sample: Tensor, *, seed: int, sharpness: float) -> None:
        """Set the centroids by k-means on the descriptors `sample` [n,D], and the assignment to match them."""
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
        local = flatten(x.to(device), self.dim, self.layout, None if mask is None else mask.to(device))
        gate = self._parts(local).get("channel_gate")
        if gate is not None:
            local = local._replace(source=local.x * gate[:, None], channels_first=False)
        return local.rows()

    def _inputs(self, local: Descriptors) -> ops.Inputs:
        weight, bias = linear_weights(self.assign, "`assign`")
        x = local.source
        if x.device != weight.device:
            raise ValueError(f"expected x on {weight.device}, where the layer is, got it on {x.device}")
        weights = local.weights if self.burstiness is None else self.burstiness(local, self.backend)
        return ops.Inputs(x, local.mask, weights, self.centroids, weight, bias, **self._parts(local))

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

    def _parts(self, local: Descriptors) -> dict[str, Any]:
        """The further fields of `ops.Inputs`."""
        return {}

    def _init_branches(self, sample: Tensor, descriptors: Tensor) -> None:
        pass


@register_pool("netvlad")
class NetVLAD(VLAD):
    """NetVLAD (Arandjelović et al., 2016): [B,D,H,W], [B,D,T,H,W] or [B,N,D] to unit vectors [B, K·D].

    `VLAD` has the options and methods. Inside a `Model`, it pools each frame of a clip alone, and averages.

    Examples:
        >>> features = torch.randn(2, 32, 7, 7)
        >>> layer = av.NetVLAD(32, num_clusters=8).init_from_data(features)
        >>> layer(features).shape
        torch.Size([2, 256])
    """

    # Over all frames at once, it would be ActionVLAD.
    pools_frames_apart = True


@register_pool("action_vlad")
class ActionVLAD(VLAD):
    """ActionVLAD (Girdhar et al., 2017): clips [B,D,T,H,W] to unit vectors [B, K·D].

    All T·H·W positions go into one sum, also inside a `Model`. `VLAD` has the options and methods.

    Examples:
        >>> clips = torch.randn(2, 32, 5, 7, 7)
        >>> frames_used = torch.arange(5) < torch.tensor([[3], [5]])
        >>> layer = av.ActionVLAD(32, num_clusters=8).init_from_data([(clips, frames_used)])
        >>> layer(clips, mask=frames_used).shape
        torch.Size([2, 256])
    """


@register_pool("ghost_vlad")
class GhostVLAD(VLAD):
    """GhostVLAD (Zhong et al., 2018): [B,D,H,W], [B,D,T,H,W] or [B,N,D] to unit vectors [B, K·D].

    `num_ghosts` further clusters absorb uninformative descriptors, and are left out of the output. `VLAD` has the
    other options and the methods.

    Examples:
        >>> features = torch.randn(2, 32, 7, 7)
        >>> layer = av.GhostVLAD(32, num_clusters=8, num_ghosts=2).init_from_data(features)
        >>> layer(features).shape
        torch.Size([2, 256])
    """

    pools_frames_apart = True
    options = VLAD.options

    def __init__(self, dim: int, num_clusters: int = 64, num_ghosts: int = 1, **options: Any) -> None:
        super().__init__(dim, num_clusters, num_ghosts=num_ghosts, **options)
