"""The two ops that every layer shares, aggregation and normalisation, and their backends."""

from .autograd import full_precision
from .dispatch import aggregate, attend, check_backend, choose_backend, normalize, second_moment
from .operands import Aggregate, Backend, Operands, Options, Residuals, wide
from .products import has_bfloat16

__all__ = [
    "Aggregate",
    "Backend",
    "Operands",
    "Options",
    "Residuals",
    "aggregate",
    "attend",
    "check_backend",
    "choose_backend",
    "full_precision",
    "has_bfloat16",
    "normalize",
    "second_moment",
    "wide",
]
