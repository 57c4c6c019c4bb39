"""A whole layer as Triton kernels. Triton itself is imported when the first call is planned."""

from .function import pool
from .support import run_on

__all__ = ["pool", "run_on"]
