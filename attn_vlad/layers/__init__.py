"""The `nn.Module`s. They need torch and einops alone."""

from ..ops.stages import State
from .attention import ChannelAttention, SpatialAttention
from .attn_vlad import AttnVLAD
from .boq import BoQ
from .covariance import CovariancePool
from .global_pools import AveragePool, GeM
from .netvlad import VLAD, ActionVLAD, Explanation, GhostVLAD, NetVLAD
from .next_vlad import NeXtVLAD
from .non_local import NonLocalCorrelation
from .pooling import POOLS, Pooling, list_pools, register_pool
from .salad import SALAD
from .super_vlad import SuperVLAD
from .whitening import Whitening

__all__ = [
    "POOLS",
    "SALAD",
    "VLAD",
    "ActionVLAD",
    "AttnVLAD",
    "AveragePool",
    "BoQ",
    "ChannelAttention",
    "CovariancePool",
    "Explanation",
    "GeM",
    "GhostVLAD",
    "NeXtVLAD",
    "NetVLAD",
    "NonLocalCorrelation",
    "Pooling",
    "SpatialAttention",
    "State",
    "SuperVLAD",
    "Whitening",
    "list_pools",
    "register_pool",
]
