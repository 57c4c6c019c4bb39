"""SALAD: clusters filled by optimal transport, beside a global token."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import pad

from .. import ops
from ..ops.reference import unit
from .attention import masked_mean
from .inputs import Layout, check_count, check_layout, flatten
from .pooling import Pooling, register_pool
from .positionwise import Dropout, Linear


@register_pool("salad")
class SALAD(Pooling):
    """SALAD (Izquierdo and Civera, 2024): [B,D,H,W], [B,D,T,H,W] or [B,N,D] to [B, token_dim + K·cluster_dim].

    It shares the descriptors evenly among the clusters, by optimal transport, and may discard some. The output has
    unit length. The weights start random, so train the layer before you search with it.

    Args:
        dim: D, the channels of one local descriptor.
        num_clusters: K, the number of clusters.
        cluster_dim: the channels that each descriptor is reduced to before it is summed.
        token_dim: the values that stand for the class token or, without one, for the mean descriptor.
        hidden_dim: the width of the three MLPs.
        dropout: the rate in the two MLPs that see each position.
        iterations: the steps of Sinkhorn's algorithm, which does the sharing.
        layout: as for `VLAD`.
        backend: as for `VLAD`.

    Examples:
        >>> layer = av.SALAD(32, num_clusters=8, cluster_dim=16, token_dim=64)
        >>> layer(torch.randn(2, 50, 32), class_token=torch.randn(2, 32)).shape
        torch.Size([2, 192])
    """

    takes_class_token = True
    gives_unit_vectors = True
    pools_frames_apart = True

    def __init__(
        self,
        dim: int,
        num_clusters: int = 64,
        *,
        cluster_dim: int = 128,
        token_dim: int = 256,
        hidden_dim: int = 512,
        dropout: float = 0.3,
        iterations: int = 3,
        layout: Layout = "auto",
        backend: ops.Backend = "auto",
    ) -> None:
        super().__init__(dim)
        sizes = {"cluster_dim": cluster_dim, "token_dim": token_dim, "hidden_dim": hidden_dim}
        for name, count in (sizes | {"num_clusters": num_clusters, "iterations": iterations}).items():
            check_count(name, count)
        check_layout(layout)
        ops.check_backend(backend)
        self.num_clusters, self.iterations, self.layout, self.backend = num_clusters, iterations, layout, backend
        self.out_features = token_dim + num_clusters * cluster_dim
        self.score = _mlp(dim, hidden_dim, num_clusters, dropout)
        self.features = _mlp(dim, hidden_dim, cluster_dim, dropout)
        self.token = _mlp(dim, hidden_dim, token_dim, 0.0)

    def forward(self, x: Tensor, mask: Tensor | None = None, class_token: Tensor | None = None) -> Tensor:
        """Unit vectors [B, out_features] in the dtype of x. `class_token` is [B,D]."""
        local = flatten(x, self.dim, self.layout, mask)
        kept = local.zeroed().contiguous()
        if class_token is None:
            class_token = masked_mean(kept, local.mask, ops.choose_backend(self.backend)).to(x.dtype)
        elif class_token.shape != (x.shape[0], self.dim):
            raise ValueError(f"expected a class_token of shape {[len(x), self.dim]}, got {list(class_token.shape)}")
        inputs = ops.Inputs(self.features(kept), assignments=self._assign(kept, local.mask))
        settings = ops.Settings(self.num_clusters, channels_first=False, normalize=False, eps=1e-12)
        clusters, token = ops.pool(inputs, settings, self.backend), self.token(class_token)
        dtype = ops.wide(x.dtype)
        with ops.full_precision(x):
            # The token weighs as much as one cluster.
            token = unit(token.to(dtype)) * self.num_clusters**-0.5
            by_channel = rearrange(clusters.to(dtype), "b (k d) -> b (d k)", k=self.num_clusters)
            return unit(torch.cat([token, by_channel], 1)).to(x.dtype)

    def nearest_clusters(self, features: Tensor) -> Tensor:
        local = flatten(features, self.dim, "channels_last")
        return local.unflatten(self._assign(local.x, None).argmax(2))

    def _assign(self, x: Tensor, mask: Tensor | None) -> Tensor:
        scores = self.score(x)
        with ops.full_precision(x):
            return transport(scores.to(ops.wide(scores.dtype)), mask, self.iterations)


def transport(scores: Tensor, mask: Tensor | None, iterations: int) -> Tensor:
    """Sinkhorn's plan [B,N,K] from `scores` [B,N,K]: each cluster takes one position's mass, and a dustbin the rest.

    The first step is a softmax over the positions, and absorbs any score of the dustbin. After it the dustbin keeps
    every position's sum above zero, so the other steps need no logarithms.
    """
    clusters = scores.shape[2]
    used = torch.ones_like(scores[..., :1]) if mask is None else mask[..., None].to(scores.dtype)
    masses = pad((used.sum(1, keepdim=True) - clusters).clamp_min(1), (clusters, 0), value=1.0)
    scores = pad(scores, (0, 1))
    kernel = (scores if mask is None else scores.masked_fill(~mask[..., None], -1e30)).softmax(1)
    unused, cluster_scales = 1 - used, masses
    for step in range(iterations):
        position_scales = ((kernel * cluster_scales).sum(2, keepdim=True) + unused).reciprocal()
        if step < iterations - 1:
            cluster_scales = masses / (position_scales.transpose(1, 2) @ kernel)
    return kernel[..., :clusters] * cluster_scales[..., :clusters] * (position_scales * used)


def _mlp(dim: int, hidden_dim: int, out_dim: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(Linear(dim, hidden_dim), Dropout(dropout), nn.ReLU(inplace=True), Linear(hidden_dim, out_dim))
