"""The `nn.Module`s. They need torch and einops alone."""

from ..ops.stages import State
from .attention import ChannelAttention, SpatialAttention
from .attn_vlad import AttnVLAD
from .global_pools import AveragePool, GeM
from .netvlad import VLAD, ActionVLAD, Explanation, GhostVLAD, NetVLAD
from .non_local import NonLocalCorrelation
from .pooling import POOLS, Pooling, list_pools, register_pool
from .whitening import Whitening

__all__ = [
    "POOLS",
    "VLAD",
    "ActionVLAD",
    "AttnVLAD",
    "AveragePool",
    "ChannelAttention",
    "Explanation",
    "GeM",
    "GhostVLAD",
    "NetVLAD",
    "NonLocalCorrelation",
    "Pooling",
    "SpatialAttention",
    "State",
    "Whitening",
    "list_pools",
    "register_pool",
]
