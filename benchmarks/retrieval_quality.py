"""Recall@1 of the index's default method, of its parts and of its baselines, as the mean of three k-means seeds.

    python -m benchmarks.retrieval_quality --gardens-point DIR [--corridor DIR] [--uc-merced DIR]

Each photo goes through a backbone once. `attn-vlad eval` measures the default method from end to end.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

import attn_vlad as av
from attn_vlad.retrieval.describing import patches
from attn_vlad.retrieval.describing.default_model import SHARPNESS, retrieval_model
from attn_vlad.retrieval.describing.encoder import Encoder
from attn_vlad.retrieval.measuring import truth
from attn_vlad.retrieval.searching import matching
from attn_vlad.retrieval.searching.searcher import SHORTLIST

from .plain_pipeline import PlainPipeline, hard_vlad
from .timing import print_table

Files = tuple[Path, ...]
SEEDS = (0, 1, 2)


class Comparison:
    def __init__(self) -> None:
        encoder = Encoder(retrieval_model(), torch.device("cpu"))
        self.plain = cache(PlainPipeline(encoder.model.preprocessing).features)
        self.ours = cache(
            lambda files: [photo for chunk in encoder.encode(files, keep_features=True) for photo in chunk]
        )

    def run(self, database: Files, queries: Files, rule: Callable) -> dict[str, float]:
        positives = rule(list(map(str, queries)), list(map(str, database)))
        both = (queries, database)
        classes, tokens, values = zip(*map(self.plain, both), strict=True)
        features = [torch.stack([photo.features for photo in self.ours(files)]).float() for files in both]
        ours = self._local_scores(*([photo.patches for photo in self.ours(files)] for files in both))
        plain = self._local_scores(*([patches.pack(v.view(features[i].shape[1:])) for v in values[i]] for i in (0, 1)))
        recalls = defaultdict(list)

        def record(name: str, pair: list[Tensor], local: Callable | None = None, terms: tuple = (0, 1, 2)) -> None:
            cosines, candidates = (normalize(pair[0]) @ normalize(pair[1]).T).topk(SHORTLIST if local else 1)
            hits = 0
            for query, (right, found, scores) in enumerate(
                zip(positives, candidates.tolist(), cosines.tolist(), strict=True)
            ):
                if local:
                    scores = [
                        matching.combine(s, local(query, f)[list(terms)].mean())
                        for s, f in zip(scores, found, strict=True)
                    ]
                hits += found[np.argmax(scores)] in right
            recalls[name].append(100 * hits / len(queries))

        def pooled(seed: int, non_local: str | None, sharpness: float = SHARPNESS) -> list[Tensor]:
            torch.manual_seed(seed)
            layer = av.AttnVLAD(features[0].shape[3], 32, None, non_local, layout="channels_last")
            layer.init_from_data(features[1], seed=seed, sharpness=sharpness, max_descriptors=30_000)
            return [layer(x) for x in features]

        record("class token", list(classes))
        record("GeM of the tokens", [x.clamp_min(1e-6).pow(3).mean(1).pow(1 / 3) for x in tokens])
        for seed in SEEDS:
            centres = av.NetVLAD(values[1].shape[2], 32).init_from_data(values[1], seed=seed).centroids
            hard = [hard_vlad(x, centres) for x in values]
            record("hard VLAD", hard)
            record("hard VLAD, with our re-ranking", hard, plain)
            full = pooled(seed, "softmax")
            record("ours", full, ours)
            record("ours without re-ranking", full)
            for term, name in enumerate(("likeness", "coherence", "alignment")):
                record(f"ours without {name}", full, ours, tuple({0, 1, 2} - {term}))
            record("ours without the non-local branch", bare := pooled(seed, None), ours)
            record("ours without that or re-ranking", bare)
            record("ours at the textbook α", pooled(seed, "softmax", 1), ours)
        return {name: mean(values) for name, values in recalls.items()}

    @staticmethod
    def _local_scores(queries: list[bytes], database: list[bytes]) -> Callable[[int, int], np.ndarray]:
        prepared = cache(matching.prepare)
        return cache(lambda i, j: matching.local_terms(prepared(queries[i]), prepared(database[j])).sum((1, 2)))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gardens-point", type=Path, required=True, help="holds day_left, day_right and night_right")
    parser.add_argument("--corridor", type=Path, help="holds ref and query")
    parser.add_argument("--uc-merced", type=Path, help="holds the class folders")
    arguments = parser.parse_args()

    def within_two_frames(root: Path, *names: str) -> dict[str, float]:
        database, queries = (tuple(av.list_photos([root / name])) for name in names)
        return comparison.run(database, queries, lambda *names: truth.by_frame(*names, 2))

    comparison = Comparison()
    pairs = [("day_right", "night_right"), ("day_left", "night_right"), ("day_left", "day_right")]
    columns = {" → ".join(pair): within_two_frames(arguments.gardens_point, *pair) for pair in pairs}
    methods = list(next(iter(columns.values())))
    columns["Gardens Point"] = {method: mean(column[method] for column in columns.values()) for method in methods}
    if arguments.corridor:
        columns["Corridor"] = within_two_frames(arguments.corridor, "ref", "query")
    if arguments.uc_merced:
        files = tuple(av.list_photos([arguments.uc_merced]))
        # Every fifth image served to choose the defaults, and is left out.
        columns["UC Merced"] = comparison.run(files[2::10], files[7::10], truth.by_class)
    print_table("Recall@1", [{"method": m} | {name: column[m] for name, column in columns.items()} for m in methods])


if __name__ == "__main__":
    main()
