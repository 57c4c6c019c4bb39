"""A whole layer as kernels: Triton's for a GPU, and LLVM's for the CPU. Each loads when its first call is planned."""

from .function import pool

__all__ = ["pool"]
