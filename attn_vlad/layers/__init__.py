"""The `nn.Module`s. They need torch alone."""

from ..ops.stages import State
from .attention import ChannelAttention, SpatialAttention
from .attn_vlad import AttnVLAD
from .global_pools import AveragePool, GeM
from .netvlad import VLAD, ActionVLAD, Explanation, GhostVLAD, NetVLAD
from .non_local import NonLocalCorrelation
from .whitening import Whitening

__all__ = [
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
    "SpatialAttention",
    "State",
    "Whitening",
]
