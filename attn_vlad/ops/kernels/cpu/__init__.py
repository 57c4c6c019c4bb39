"""A whole layer as machine code for the CPU, which LLVM makes in memory on a layer's first call.

The kernels are Python functions that run once, on symbolic values, and so write down their own instructions.
"""
