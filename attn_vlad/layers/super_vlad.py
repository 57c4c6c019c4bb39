"""SuperVLAD: VLAD without centroids."""

from typing import Any

from .netvlad import VLAD
from .pooling import register_pool


@register_pool("super_vlad")
class SuperVLAD(VLAD):
    """SuperVLAD (Lu et al., 2024): [B,D,H,W], [B,D,T,H,W] or [B,N,D] to unit vectors [B, K·D].

    A few clusters sum the descriptors themselves, without subtracting centroids. `VLAD` has the options and methods.

    Examples:
        >>> tokens = torch.randn(2, 50, 32)
        >>> av.SuperVLAD(32).init_from_data(tokens)(tokens).shape
        torch.Size([2, 128])
    """

    has_centroids = False
    pools_frames_apart = True
    classifier_dim = None
    options = VLAD.options

    def __init__(
        self, dim: int, num_clusters: int = 4, num_ghosts: int = 1, *, bias: bool = False, **options: Any
    ) -> None:
        super().__init__(dim, num_clusters, num_ghosts=num_ghosts, bias=bias, **options)
