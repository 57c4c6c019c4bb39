"""NeXtVLAD: VLAD on groups of channels, for a short descriptor of many clusters."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from .. import ops
from .inputs import Layout, check_count, check_layout, flatten
from .pooling import Pooling, register_pool
from .positionwise import batch_norm, transform
from .weights import linear_weights


@register_pool("next_vlad")
class NeXtVLAD(Pooling):
    """NeXtVLAD (Lin et al., 2018): [B,N,D], [B,D,H,W] or [B,D,T,H,W] to [B, K·λD/G].

    It pools groups of channels, so that many clusters give a short vector. That ends in a batch norm, and does not
    have unit length.

    Args:
        dim: D, the channels of one local descriptor.
        num_clusters: K, the number of clusters.
        expansion: λ. Each descriptor is first widened to λD channels.
        groups: G. Those channels are cut into G shorter descriptors, each with its own gate and assignment.
        layout: as for `VLAD`.
        backend: as for `VLAD`.

    Examples:
        >>> av.NeXtVLAD(32, num_clusters=16)(torch.randn(2, 50, 32)).shape
        torch.Size([2, 128])
    """

    ends_in_batch_norm = True

    def __init__(
        self,
        dim: int,
        num_clusters: int = 128,
        *,
        expansion: int = 2,
        groups: int = 8,
        layout: Layout = "auto",
        backend: ops.Backend = "auto",
    ) -> None:
        super().__init__(dim)
        for name, count in {"num_clusters": num_clusters, "expansion": expansion, "groups": groups}.items():
            check_count(name, count)
        width = expansion * dim
        if width % groups:
            raise ValueError(f"expected groups that divide expansion·dim = {width}, got {groups}")
        check_layout(layout)
        ops.check_backend(backend)
        self.num_clusters, self.groups, self.layout, self.backend = num_clusters, groups, layout, backend
        self.out_features = num_clusters * width // groups
        self.expand = nn.Linear(dim, width)
        self.gate = nn.Linear(width, groups)
        self.assign = nn.Linear(width, groups * num_clusters, bias=False)
        self.assign_norm = nn.BatchNorm1d(groups * num_clusters)
        self.centroids = nn.Parameter(nn.init.xavier_uniform_(torch.empty(num_clusters, width // groups)))
        self.norm = nn.BatchNorm1d(self.out_features)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """[B, out_features] in the dtype of x. Masked positions stay out of the batch statistics too."""
        local = flatten(x, self.dim, self.layout, mask)
        widened, scores = self._project(local.zeroed().contiguous())
        scores, gates = batch_norm(self.assign_norm, scores, local.mask), self.gate(widened)
        dtype = ops.wide(x.dtype)
        gates = gates.to(dtype).sigmoid()
        inputs = ops.Inputs(
            self._by_group(widened),
            weights=(gates if local.mask is None else gates * local.mask[..., None]).flatten(1),
            centroids=self.centroids,
            assignments=self._by_group(scores).softmax(2, dtype=dtype),
        )
        pooled = ops.pool(inputs, ops.Settings(self.num_clusters, channels_first=False, normalize=False), self.backend)
        # Each cluster has unit length, not the whole.
        by_channel = rearrange(pooled, "b (k d) -> b (d k)", k=self.num_clusters) * self.num_clusters**0.5
        if self.training and x.shape[0] == 1:
            # An epoch's last batch may be a lone sample, which has no statistics of its own.
            norm = self.norm
            return functional.batch_norm(by_channel, norm.running_mean, norm.running_var, norm.weight, norm.bias).to(x)
        return self.norm(by_channel).to(x.dtype)

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The widened descriptors [B,N,λD] and their scores [B,N,G·K]."""
        weight, bias = linear_weights(self.expand, "`expand`")
        assign, _ = linear_weights(self.assign, "`assign`")
        widened = transform(x, weight, bias)
        # From enough positions on, it is cheaper to multiply the two matrices first, and score the narrower x.
        width = weight.shape[0]
        if torch.compiler.is_exporting() or x.shape[0] * x.shape[1] * (width - self.dim) <= width * self.dim:
            return widened, transform(widened, assign)
        return widened, transform(x, assign @ weight, None if bias is None else assign @ bias)

    def _by_group(self, values: Tensor) -> Tensor:
        return rearrange(values, "b n (g c) -> b (n g) c", g=self.groups)
