"""The search by descriptors among a million descriptors, which are generated as a stream from those of an index.

    python -m benchmarks.search.scale INDEX QUERIES [--count 1000000]

The collection holds the index's real descriptors, and mixtures of them: each of 32 blocks of a mixture comes from one
of three random photos, so that it resembles each about as much as another view of a place does. The queries are the
photos in QUERIES, and further mixtures.
"""

import argparse
import resource
import statistics
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

import attn_vlad as av
from attn_vlad.retrieval.searching.adaptation import Adaptation
from attn_vlad.retrieval.searching.vectors import Vectors

from ..timing import machine, print_table

BLOCKS = 32


class Mixtures:
    """A `vectors.Source` that makes each row when it is asked for."""

    def __init__(self, real: Tensor, count: int, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self._blocks = real.reshape(len(real) * BLOCKS, -1)
        parents = torch.randint(len(real), (count, 3), generator=generator, dtype=torch.int32)
        parents[: len(real)] = torch.arange(len(real))[:, None]
        self._parents = parents
        self._choices = torch.randint(3, (count, BLOCKS), generator=generator, dtype=torch.uint8)

    def count(self) -> int:
        return len(self._parents)

    def rows(self, after: int = 0, limit: int = -1) -> list[int]:
        return list(range(after + 1, self.count() + 1)[: None if limit < 0 else limit])

    def existing(self, rows: Iterable[int]) -> list[int]:
        return list(rows)

    def descriptors(self, rows: Sequence[int]) -> Tensor:
        places = torch.tensor([int(row) - 1 for row in rows])
        photos = self._parents[places].gather(1, self._choices[places].long())
        mixed = self._blocks.index_select(0, (photos * BLOCKS + torch.arange(BLOCKS)).flatten()).view(len(rows), -1)
        return normalize(mixed, out=mixed)


def exact_best(source: Mixtures, adaptation: Adaptation, queries: Tensor) -> Tensor:
    directions = adaptation.directions(queries)
    best, rows = torch.full((len(queries),), -2.0), torch.zeros(len(queries), dtype=torch.long)
    for start in range(1, source.count() + 1, 512):
        block = source.descriptors(range(start, min(start + 512, source.count() + 1)))
        top = adaptation.scores(directions, block).max(0)
        best, rows = best.maximum(top.values), torch.where(top.values > best, top.indices + start, rows)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("index", type=Path)
    parser.add_argument("queries", type=Path)
    parser.add_argument("--count", type=int, default=1_000_000)
    arguments = parser.parse_args()
    print(machine())
    index = av.Index.open(arguments.index)
    with index.catalogue.transaction():
        real = index.catalogue.descriptors(index.catalogue.rows())
    source = Mixtures(real, arguments.count, seed=0)
    kinds = {
        "real photos": index.describe(arguments.queries),
        "mixtures": Mixtures(real, len(real) + 200, seed=1).descriptors(range(len(real) + 1, len(real) + 201)),
    }

    start = time.perf_counter()
    vectors = Vectors.start(source, real.shape[1])
    vectors.catch_up(source)
    print(f"{source.count()} descriptors from {len(real)} photos, compressed in {time.perf_counter() - start:.0f} s")
    answers = exact_best(source, vectors.adaptation(source), torch.cat(list(kinds.values())))
    rows = []
    for (kind, queries), right in zip(kinds.items(), answers.split(list(map(len, kinds.values()))), strict=True):
        times, hits = [], 0
        for query, row in zip(queries, right.tolist(), strict=True):
            start = time.perf_counter()
            found = vectors.search(query[None], 10, source)[0]
            times.append(1e3 * (time.perf_counter() - start))
            hits += row in dict(found)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        rows.append(
            {
                "queries": kind,
                "best match in ten, %": 100 * hits / len(queries),
                "median ms": statistics.median(times),
                "peak GB": peak,
            }
        )
    print_table("One query at a time", rows)


if __name__ == "__main__":
    main()
