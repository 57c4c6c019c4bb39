"""All calls of FAISS. This file also runs as a script, so it imports neither torch nor the rest of the package."""

import os
import pickle
import signal
import sys
from contextlib import suppress
from typing import Any

import numpy as np


class FaissIndex:
    """Inner products with float32 vectors. Call `start_exact`, `start_compressed` or `deserialize` first."""

    _index: Any

    def __init__(self, threads: int) -> None:
        import faiss

        faiss.omp_set_num_threads(threads)
        self._faiss: Any = faiss

    def start_exact(self, size: int) -> None:
        self._index = self._faiss.IndexFlatIP(size)

    def start_compressed(self, sample: np.ndarray) -> None:
        """Two bits for each value of vectors like `sample` [n,size]."""
        size = sample.shape[1]
        self._index = self._faiss.IndexPQFastScan(size, size // 2, 4, self._faiss.METRIC_INNER_PRODUCT)
        self._index.pq.cp.min_points_per_centroid = 1
        self._index.train(sample)

    def deserialize(self, data: np.ndarray) -> None:
        self._index = self._faiss.deserialize_index(data)

    def serialize(self) -> np.ndarray:
        return self._faiss.serialize_index(self._index)

    def add(self, vectors: np.ndarray) -> None:
        self._index.add(vectors)

    def search(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Scores [n,k] and places [n,k] for `queries` [n,size]. A missing result has the place -1."""
        return self._index.search(queries, k)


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
