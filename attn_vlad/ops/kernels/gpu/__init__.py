"""A whole layer as Triton kernels, which are in `device`, and their launches."""
