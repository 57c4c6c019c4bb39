"""The Triton backend. It is imported only when a layer asks for it."""

try:
    import triton  # noqa: F401
except ImportError as error:
    raise RuntimeError('backend="triton" needs Triton, which comes with the CUDA builds of torch on Linux') from error

from .launch import aggregate, aggregate_backward, normalize, normalize_backward

__all__ = ["aggregate", "aggregate_backward", "normalize", "normalize_backward"]
