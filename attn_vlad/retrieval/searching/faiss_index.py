"""All calls of FAISS. This file also runs as a script, so it imports neither torch nor the rest of the package."""

import os
import pickle
import signal
import sys
from contextlib import suppress
from typing import Any

import numpy as np


class FaissIndex:
    """The largest inner products, or the fewest differing bits. Call a `start_` method or `deserialize` first."""

    _index: Any

    def __init__(self, threads: int) -> None:
        import faiss

        faiss.omp_set_num_threads(threads)
        self._faiss: Any = faiss

    def start_floats(self, size: int) -> None:
        self._index = self._faiss.IndexFlatIP(size)

    def start_bits(self, size: int) -> None:
        self._index = self._faiss.IndexBinaryFlat(size)

    def start_trained(self, sample: np.ndarray) -> None:
        """Two bits for each value of vectors like `sample` [n,size]."""
        size = sample.shape[1]
        self._index = self._faiss.IndexPQFastScan(size, size // 2, 4, self._faiss.METRIC_INNER_PRODUCT)
        self._index.pq.cp.min_points_per_centroid = 1
        self._index.train(sample)

    def deserialize(self, data: np.ndarray, are_bits: bool) -> None:
        self._index = self._faiss.deserialize_index_binary(data) if are_bits else self._faiss.deserialize_index(data)

    def serialize(self) -> np.ndarray:
        if isinstance(self._index, self._faiss.IndexBinary):
            return self._faiss.serialize_index_binary(self._index)
        return self._faiss.serialize_index(self._index)

    def add(self, vectors: np.ndarray) -> None:
        self._index.add(vectors)

    def search(self, queries: np.ndarray, k: int) -> np.ndarray:
        """The places [n,k] of the best vectors for each of `queries`, best first. A missing one is -1."""
        return self._index.search(queries, k)[1]


def _serve(threads: int) -> None:
    """Answer the calls of a `FaissProcess`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not get among the replies.
    index = FaissIndex(threads)
    while True:
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = getattr(index, method)(*arguments)
        except Exception as error:
            reply = error
        pickle.dump(reply, replies, protocol=5)
        replies.flush()


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):  # The parent has gone.
        _serve(int(sys.argv[1]))
