"""Nearest descriptors with FAISS: exact for small collections, compressed for large ones."""

import json
import zlib
from collections.abc import Iterable, Sequence, Set
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from torch.nn.functional import normalize

from ...files import replacing
from ...layers import Whitening
from ...ops.products import product
from .faiss_process import new_index

# Exact search holds float32 descriptors in memory: up to this many values (512 MB), or this many photos.
EXACT_VALUES, EXACT_PHOTOS = 128_000_000, 100_000
TRAINING_SAMPLE = 4096
_REDUCED_SIZE = 1024
# Compressed search proposes this many candidates, and the stored descriptors put them in order.
_CANDIDATES = 100
_BLOCK = 1024

Neighbours = list[tuple[int, float]]
"""Rows and cosines, best first."""


class Source(Protocol):
    """Where the descriptors live. Rows only grow, and a row's descriptor never changes."""

    def count(self) -> int: ...
    def rows(self, after: int = 0, limit: int = -1) -> list[int]: ...
    def descriptors(self, rows: Sequence[int]) -> Tensor: ...
    def existing(self, rows: Iterable[int]) -> list[int]: ...


def wants_compression(count: int, size: int) -> bool:
    return count > min(EXACT_PHOTOS, max(TRAINING_SAMPLE // 2, EXACT_VALUES // size))


class Vectors:
    """A FAISS index that follows a `Source`. Removed rows stay in it, and are dropped from the results."""

    def __init__(self, projection: Tensor | None = None, trained_at: int = 0) -> None:
        self.index, self.trained_at = new_index(), trained_at
        self.projection = projection  # [size + 1, reduced]: the last row is a bias.
        self.rows = np.empty(0, np.int64)
        self.unsaved = 0

    @classmethod
    def exact(cls, size: int) -> "Vectors":
        vectors = cls()
        vectors.index.start_exact(size)
        return vectors

    @classmethod
    def compressed(cls, source: Source) -> "Vectors":
        """PCA to 1,024 values, a rotation that evens out their variances, and two bits for each."""
        rows = source.rows()
        generator = torch.Generator().manual_seed(0)
        sample = source.descriptors([rows[i] for i in torch.randperm(len(rows), generator=generator)[:TRAINING_SAMPLE]])
        reduced = min(_REDUCED_SIZE, len(sample) // 2, sample.shape[1])
        pca = Whitening.fit(sample, reduced, shrinkage=1).requires_grad_(False)
        width = -(-reduced // 4) * 4
        rotation = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q[:reduced]
        vectors = cls(torch.cat([pca.weight.T, pca.bias[None]]) @ rotation, len(rows))
        vectors.index.start_compressed(vectors._reduce(sample))
        return vectors

    def is_outgrown(self, count: int, size: int) -> bool:
        """Whether to start afresh for `count` photos."""
        if wants_compression(count, size) != (self.projection is not None):
            return True
        return len(self.rows) > 1.2 * count + _CANDIDATES or 0 < 4 * self.trained_at < count

    def catch_up(self, source: Source) -> None:
        """Take in the rows added since the last call."""
        new = source.rows(after=int(self.rows[-1]) if len(self.rows) else 0)
        for start in range(0, len(new), _BLOCK):
            self.index.add(self._reduce(source.descriptors(new[start : start + _BLOCK])))
        if new:
            self.rows = np.concatenate([self.rows, new])
            self.unsaved += len(new)

    def search(
        self, queries: Tensor, k: int, source: Source, excluded: Sequence[Set[int]] | None = None
    ) -> list[Neighbours]:
        """The `k` nearest rows of each query [n, size], other than its `excluded` ones."""
        excluded = excluded or [frozenset()] * len(queries)
        wanted = min(source.count(), k if self.projection is None else max(2 * k, _CANDIDATES))
        if wanted == 0:
            return [[] for _ in queries]
        reduced, depth = self._reduce(queries), wanted + max(map(len, excluded), default=0)
        while True:
            scores, places = self.index.search(reduced, min(depth, len(self.rows)))
            # FAISS marks a missing result with -1.
            found = [
                dict(zip(self.rows[p[p >= 0]].tolist(), s[p >= 0].tolist(), strict=True))
                for s, p in zip(scores, places, strict=True)
            ]
            alive = [
                source.existing([row for row in candidates if row not in barred][: depth - len(barred)])
                for candidates, barred in zip(found, excluded, strict=True)
            ]
            if min(map(len, alive), default=wanted) >= wanted or depth >= len(self.rows):
                break
            depth *= 2
        results = []
        for query, rows, candidates in zip(queries, alive, found, strict=True):
            exact = (
                [candidates[row] for row in rows]
                if self.projection is None
                else (source.descriptors(rows) @ query).tolist()
            )
            results.append(sorted(zip(rows, exact, strict=True), key=lambda pair: (-pair[1], pair[0]))[:k])
        return results

    def save(self, path: Path, token: str) -> None:
        assert self.projection is not None
        arrays = {
            "faiss": self.index.serialize(),
            "rows": self.rows,
            "projection": self.projection.numpy(),
        }
        header = {"token": token, "trained_at": str(self.trained_at), "checksums": _checksums(arrays)}
        with replacing(path) as partial:
            partial.write_bytes(save({name: torch.from_numpy(array) for name, array in arrays.items()}, header))
        self.unsaved = 0

    @classmethod
    def load(cls, path: Path, tokens: list[str]) -> "Vectors | None":
        """None if the file is missing, damaged or stale: it holds nothing that cannot be made again."""
        try:
            with safe_open(path, "numpy") as file:
                header, arrays = (
                    file.metadata(),
                    {name: file.get_tensor(name) for name in ("faiss", "rows", "projection")},
                )
            if header["token"] not in tokens or header["checksums"] != _checksums(arrays):
                return None
            vectors = cls(torch.tensor(arrays["projection"]), int(header["trained_at"]))
            vectors.index.deserialize(arrays["faiss"])
        except (OSError, SafetensorError, KeyError, TypeError, RuntimeError):
            return None
        vectors.rows = arrays["rows"]
        return vectors

    def _reduce(self, descriptors: Tensor) -> np.ndarray:
        if self.projection is None:
            return descriptors.numpy()
        return normalize(product(descriptors, self.projection[None, :-1])[0] + self.projection[-1]).numpy()


def _checksums(arrays: dict[str, np.ndarray]) -> str:
    return json.dumps({name: zlib.crc32(array.data) for name, array in arrays.items()})
