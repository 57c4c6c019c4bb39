"""AttnVLAD: NetVLAD with spatial and channel attention and a non-local branch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from torch import Tensor, nn

from .. import ops
from .attention import ChannelAttention, SpatialAttention
from .inputs import Descriptors, check_choice
from .netvlad import VLAD
from .non_local import Affinity, NonLocalCorrelation
from .pca import principal_axes
from .pooling import Pooling, Role, register_pool
from .weights import linear_weights

DEFAULT_BRANCHES: tuple[Affinity, ...] = ("dot", "covariance")
_BRANCH_WEIGHTS = {"dot": 0.25, "softmax": 0.5, "covariance": 1.0}


@register_pool("attn_vlad")
class AttnVLAD(VLAD):
    """NetVLAD with attention gates and non-local branches: [B,D,H,W], [B,D,T,H,W] or [B,N,D] to unit vectors.

    A gate learns how much each position or channel counts. A branch describes how positions relate to each other.
    The output has NetVLAD's K·D values, then K² for each "dot" or "softmax" branch and d² for "covariance".

    Args:
        dim: D, the channels of one local descriptor.
        num_clusters: K, the number of clusters.
        attention: which gates to learn. They start at exactly 1.
        non_local: one form of `NonLocalCorrelation`, several, or None.
        non_local_dim: d, the width of the branches' projections. By default 64, or D if that is less.
        non_local_weight: λ, the length of a branch beside the unit-length VLAD vector: one number, or one per form.
            By default 0.25 for "dot", 0.5 for "softmax" and 1 for "covariance".
        spatial_target: whether the spatial gate scales a position's "assignment" or its "descriptor".
        **options: those of `VLAD`, which also has the methods.

    Examples:
        >>> features = torch.randn(2, 32, 7, 7)
        >>> layer = av.AttnVLAD(32, num_clusters=8).init_from_data(features)
        >>> layer(features).shape  # 8·32 + 8² + 32²
        torch.Size([2, 1344])
    """

    def __init__(
        self,
        dim: int,
        num_clusters: int = 64,
        attention: Literal["both", "spatial", "channel"] | None = "spatial",
        non_local: Affinity | Sequence[Affinity] | None = DEFAULT_BRANCHES,
        *,
        non_local_dim: int | None = None,
        non_local_weight: float | Mapping[str, float] | None = None,
        spatial_target: Literal["assignment", "descriptor"] = "assignment",
        **options: Any,
    ) -> None:
        super().__init__(dim, num_clusters, **options)
        check_choice("attention", attention, ("both", "spatial", "channel", None))
        check_choice("spatial_target", spatial_target, ("assignment", "descriptor"))
        forms: list = []
        if isinstance(non_local, list | tuple):
            forms = list(non_local)
        elif non_local is not None:
            forms = [non_local]
        if len(set(forms)) < len(forms):
            raise ValueError(f"expected each non-local form once, got {forms}")
        self.attention, self.spatial_target = attention, spatial_target
        shared: dict[str, Any] = {"normalize_input": self.normalize_input, "layout": self.layout}
        self.spatial = SpatialAttention(dim, **shared) if attention in ("both", "spatial") else None
        self.channel = ChannelAttention(dim, layout=self.layout) if attention in ("both", "channel") else None
        self.branches = nn.ModuleList(
            NonLocalCorrelation(dim, form, non_local_dim=non_local_dim, **shared) for form in forms
        )
        self.non_local_weight = _branch_weights(forms, non_local_weight)

    @classmethod
    def from_netvlad(cls, layer: Pooling, **options: Any) -> Self:
        """An AttnVLAD that starts from a copy of a trained NetVLAD, GhostVLAD, ActionVLAD or SuperVLAD.

        The first K·D values of its output are those of `layer`, divided by √(1+Σλ²). `options` are the constructor's.
        """
        if not isinstance(layer, VLAD) or isinstance(layer, AttnVLAD):
            raise TypeError(f"expected a NetVLAD, GhostVLAD, ActionVLAD or SuperVLAD, got {type(layer).__name__}")
        centroids = layer.centroids_or_zeros().detach()
        upgraded = cls(layer.dim, **layer.vlad_options() | options).to(centroids).train(layer.training)
        weight, bias = linear_weights(layer.assign, "`assign`")
        copied: dict[str, Any] = {"centroids": centroids, "assign.weight": weight}
        if layer.assign.bias is not None:
            copied["assign.bias"] = bias
        if layer.burstiness is not None and upgraded.burstiness is not None:
            copied |= layer.burstiness.state_dict(prefix="burstiness.")
        upgraded.load_state_dict(upgraded.state_dict() | copied)
        # Without data, the centroids show best in which directions the descriptors lie.
        directions = (centroids if layer.has_centroids else weight.detach()).to(ops.wide(centroids.dtype))
        upgraded._init_branches(directions, directions)
        upgraded.needs_fitting = layer.needs_fitting
        return upgraded

    @property
    def out_features(self) -> int:  # type: ignore[override]
        """The length of the output: K·D, plus K² or d² for each branch."""
        sides = (b.non_local_dim if b.affinity == "covariance" else self.num_clusters for b in self._branches)
        return super().out_features + sum(side**2 for side in sides)

    @property
    def options(self) -> dict[str, Any]:
        return super().options | {
            "attention": self.attention,
            "non_local": [branch.affinity for branch in self._branches],
            "non_local_dim": next((branch.non_local_dim for branch in self._branches), None),
            "non_local_weight": dict(self.non_local_weight),
            "spatial_target": self.spatial_target,
        }

    @property
    def _branches(self) -> list[NonLocalCorrelation]:
        return [branch for branch in self.branches if isinstance(branch, NonLocalCorrelation)]

    def parameter_roles(self) -> dict[str, Role]:
        roles = super().parameter_roles()
        return roles | {name: "gate" for name in roles if name.startswith(("spatial.", "channel.", "branches."))}

    def _parts(self, local: Descriptors) -> dict[str, Any]:
        parts: dict[str, Any] = {f"{branch.affinity}_projection": branch.projection for branch in self._branches}
        if (spatial := self.spatial) is not None:
            parts["gate_weight"], parts["gate_bias"] = linear_weights(spatial.score, "`spatial.score`")
        if self.channel is not None:
            with ops.full_precision(local.source):
                parts["channel_gate"] = self.channel.wide_gate(local, ops.choose_backend(self.backend))
        return parts

    def _settings(self, channels_first: bool) -> ops.Settings:
        gate_descriptors, branches = self.spatial_target == "descriptor", tuple(self.non_local_weight.items())
        return ops.Settings(
            self.num_clusters, channels_first, self.normalize_input, gate_descriptors, self.eps, branches
        )

    def _check_streams(self) -> None:
        super()._check_streams()
        if self.channel is not None or "softmax" in self.non_local_weight:
            raise ValueError(
                'the channel gate and the "softmax" branch need all positions at once; to feed a layer in pieces, '
                'build it with attention="spatial" or None, and with the "dot" or "covariance" branch'
            )

    def _init_branches(self, sample: Tensor, descriptors: Tensor) -> None:
        for branch in self._branches:
            rows = sample if branch.affinity == "covariance" else descriptors
            branch.set_axes(principal_axes(rows, branch.non_local_dim))


def _branch_weights(forms: list, chosen: float | Mapping[str, float] | None) -> dict[str, float]:
    if not isinstance(chosen, Mapping):
        chosen = {} if chosen is None else dict.fromkeys(forms, chosen)
    for form, weight in chosen.items():
        check_choice("each key of non_local_weight", form, forms)
        if not 0 <= weight < math.inf:
            raise ValueError(f"expected a finite non_local_weight of at least 0, got {weight}")
    return {form: float(chosen.get(form, _BRANCH_WEIGHTS[form])) for form in forms}
