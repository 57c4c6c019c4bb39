"""The nearest descriptors of a query: FAISS proposes them, and their adapted cosines put them in order."""

import json
import logging
import zlib
from collections.abc import Iterable, Sequence, Set
from pathlib import Path
from typing import Protocol, Self

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ...files import replacing
from .adaptation import SAMPLE_SIZE, Adaptation
from .codes import Codes, Floats, Signs, Trained, codes_for
from .faiss_index import FaissIndex
from .faiss_process import new_index
from .resident import Resident

# Descriptors that are read at once: few enough to stay in the processor's cache, or enough for a large product.
_SCORED_BLOCK, _ADDED_BLOCK = 128, 512
# What a stored cache calls the weights of each form.
_WEIGHTS = {Signs: "thresholds", Trained: "projection"}

type Neighbours = list[tuple[int, float]]
"""Rows and cosines, best first."""


class Source(Protocol):
    """Where the descriptors live. Rows only grow, and a row's descriptor never changes."""

    def count(self) -> int: ...
    def rows(self, after: int = 0, limit: int = -1) -> list[int]: ...
    def descriptors(self, rows: Sequence[int]) -> Tensor: ...
    def existing(self, rows: Iterable[int]) -> list[int]: ...


def wants_compression(count: int, size: int) -> bool:
    return codes_for(count, size) is not Floats


class Vectors:
    """A FAISS index that follows a `Source`. Removed rows stay in it, and are dropped from the results."""

    def __init__(self, index: FaissIndex, codes: Codes, started_at: int) -> None:
        self.index, self.codes, self._started_at = index, codes, started_at
        self.rows = np.empty(0, np.int64)
        self.unsaved = 0
        self._adapted: tuple[tuple[int, int], Adaptation] | None = None
        self._resident: Resident | None = None

    @classmethod
    def start(cls, source: Source, size: int) -> Self:
        """Empty, and in the form that suits `source`."""
        count, index = source.count(), new_index()
        form = codes_for(count, size)
        if form is Trained:
            logging.getLogger("attn_vlad").warning(
                "compressing the descriptors of %d photos for fast search; this can take some minutes", count
            )
        return cls(index, form.start(index, _sample(source, count, form.sample_size)), count)

    @property
    def is_compressed(self) -> bool:
        return not isinstance(self.codes, Floats)

    def is_outgrown(self, count: int, size: int) -> bool:
        """Whether to start afresh for `count` photos."""
        if not isinstance(self.codes, codes_for(count, size)):
            return True
        if isinstance(self.codes, Trained) and count > 4 * self._started_at:
            return True
        return len(self.rows) > 1.2 * count + self.codes.candidates

    def catch_up(self, source: Source) -> None:
        """Take in the rows added since the last call."""
        new = source.rows(after=int(self.rows[-1]) if len(self.rows) else 0)
        for start in range(0, len(new), _ADDED_BLOCK):
            self.index.add(self.codes.of_descriptors(source.descriptors(new[start : start + _ADDED_BLOCK])))
        if new:
            self.rows = np.concatenate([self.rows, new])
            self.unsaved += len(new)

    def adaptation(self, source: Source) -> Adaptation:
        """Fitted again whenever about a tenth of the photos are new, or gone.

        It sees the photos up to a round number, so a process that watched them arrive agrees with one that did not.
        """
        count = source.count()
        step = 2 ** max(0, count.bit_length() - 4)
        seen, removed = count - count % step, len(self.rows) - count
        stage = (seen, removed // step)
        if self._adapted is None or self._adapted[0] != stage:
            self._adapted = stage, Adaptation.fit(_sample(source, seen, SAMPLE_SIZE))
        return self._adapted[1]

    def search(
        self,
        queries: Tensor,
        k: int,
        source: Source,
        excluded: Sequence[Set[int]] | None = None,
        gpu: torch.device | None = None,
    ) -> list[Neighbours]:
        """The `k` nearest rows of each query [n, size], other than its `excluded` ones. A `gpu` does the scoring."""
        if source.count() == 0:
            return [[] for _ in queries]
        adaptation = self.adaptation(source)
        directions = adaptation.directions(queries)
        wanted = max(2 * k, self.codes.candidates)
        proposed = self._propose(directions, wanted, source, excluded or [frozenset()] * len(queries))
        # Queries that come together share many candidates, and each is read once.
        rows = sorted({row for candidates in proposed for row in candidates})
        scores = np.empty((len(rows), len(queries)), np.float32)
        if gpu is not None and self._resident is None:
            self._resident = Resident(gpu)
        step = _SCORED_BLOCK if self._resident is None else Resident.BLOCK
        for start in range(0, len(rows), step):
            block = slice(start, start + step)
            if self._resident is None:
                scores[block] = adaptation.scores(directions, source.descriptors(rows[block])).numpy()
            else:
                scores[block] = self._resident.scores(adaptation, directions, rows[block], source.descriptors).numpy()
        place_of, results = {row: place for place, row in enumerate(rows)}, []
        for candidates, own_scores in zip(proposed, scores.T, strict=True):
            scored = zip(candidates, own_scores[[place_of[row] for row in candidates]].tolist(), strict=True)
            results.append(sorted(scored, key=lambda pair: (-pair[1], pair[0]))[:k])
        return results

    def save(self, path: Path, token: str) -> None:
        arrays = {
            "faiss": self.index.serialize(),
            "rows": self.rows,
            _WEIGHTS[type(self.codes)]: self.codes.weights.numpy(),
        }
        header = {"token": token, "trained_at": str(self._started_at), "checksums": _checksums(arrays)}
        with replacing(path) as partial:
            partial.write_bytes(save({name: torch.from_numpy(array) for name, array in arrays.items()}, header))
        self.unsaved = 0

    @classmethod
    def load(cls, path: Path, tokens: list[str], count: int, size: int) -> Self | None:
        """None if the file is missing, damaged, stale or of another form: all of it can be made again."""
        form, index = codes_for(count, size), new_index()
        try:
            with safe_open(path, "numpy") as file:
                header = file.metadata()
                arrays = {name: file.get_tensor(name) for name in ("faiss", "rows", _WEIGHTS[form])}
            if header["token"] not in tokens or header["checksums"] != _checksums(arrays):
                return None
            vectors = cls(index, form(torch.tensor(arrays[_WEIGHTS[form]])), int(header["trained_at"]))
            index.deserialize(arrays["faiss"], form is Signs)
        except (OSError, SafetensorError, KeyError, TypeError, RuntimeError):
            return None
        vectors.rows = arrays["rows"]
        return vectors

    def _propose(
        self, directions: Tensor, wanted: int, source: Source, excluded: Sequence[Set[int]]
    ) -> list[list[int]]:
        """For each query, the `wanted` rows that FAISS ranks first among those that exist and are not excluded."""
        codes = self.codes.of_directions(directions)
        depth = wanted + max(map(len, excluded), default=0)
        while True:
            proposed = []
            for places, barred in zip(self.index.search(codes, min(depth, len(self.rows))), excluded, strict=True):
                # FAISS marks a missing result with -1.
                allowed = [row for row in self.rows[places[places >= 0]].tolist() if row not in barred]
                alive = set(source.existing(allowed))
                proposed.append([row for row in allowed if row in alive][:wanted])
            if min(map(len, proposed), default=wanted) >= wanted or depth >= len(self.rows):
                return proposed
            depth *= 2


def _sample(source: Source, count: int, limit: int) -> Tensor:
    """The descriptors of up to `limit` of the first `count` photos, drawn alike every time."""
    places = torch.randperm(count, generator=torch.Generator().manual_seed(0))[:limit].tolist()
    rows = source.rows(limit=count) if places else []
    return source.descriptors(sorted(rows[place] for place in places))


def _checksums(arrays: dict[str, np.ndarray]) -> str:
    return json.dumps({name: zlib.crc32(array.data) for name, array in arrays.items()})
