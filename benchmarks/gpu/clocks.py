"""Timing the device alone."""

import torch

from ..timing import Job


def as_graph(job: Job) -> Job:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            job()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        job()
    return graph.replay


def cold_clock(job: Job) -> float:
    """Seconds on the device, after the L2 cache was filled with other data. Reading leaves nothing to write back."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.empty(64 << 20, device="cuda").sum()
    start.record()
    job()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
