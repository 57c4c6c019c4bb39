"""The code that runs on the GPU: a file for each step of the layer, which names the reference that it must equal.

A tile is [positions, channels] or [positions, clusters]. `n`, `d`, `k` and `e` index positions, channels, clusters and
a branch's axes. Pointers bear the names of `buffers.py`, and are None for parts that a layer lacks. `plan.py` sets the
constants. No kernel uses atomics, so results repeat bit for bit.
"""
