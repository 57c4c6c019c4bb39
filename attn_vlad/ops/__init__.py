"""The op that every VLAD layer shares, its steps, and their backends."""

from .autograd import full_precision
from .dispatch import aggregate, check_backend, choose_backend
from .operands import Backend, Inputs, Operands, Options, Settings, as_positions, wide
from .pooling import pool
from .products import has_bfloat16

__all__ = [
    "Backend",
    "Inputs",
    "Operands",
    "Options",
    "Settings",
    "aggregate",
    "as_positions",
    "check_backend",
    "choose_backend",
    "full_precision",
    "has_bfloat16",
    "pool",
    "wide",
]
