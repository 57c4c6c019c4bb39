"""Recall@1 of a new index with default settings, beside other ways to use the same backbone at the same size.

python -m benchmarks.search.quality [--gardens-point DIR] [--corridor DIR] [--london DIR] [--caltech DIR] ...
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import timm
import torch
from torch import Tensor
from torch.nn.functional import normalize

import attn_vlad as av

from ..timing import machine, print_table
from . import tasks
from .plain_pipeline import BACKBONE, hard_vlad
from .tasks import Task

SHORTLIST = 20
type Rankings = list[list[int]]
"""For each query, places in the database, best first."""


def ours(task: Task, **options: bool) -> Iterator[tuple[str, Rankings]]:
    depth = len(task.database) if task.nearby is None else SHORTLIST
    with tempfile.TemporaryDirectory() as scratch, av.Index.create(Path(scratch) / "index", **options) as index:
        index.add(task.database, ids=range(len(task.database)))
        for name, rerank in (("by descriptors", False), ("re-ranked", SHORTLIST)):
            yield name, [[match.id for match in found] for found in index.search(task.queries, depth, rerank=rerank)]


def baselines(task: Task) -> Iterator[tuple[str, Rankings]]:
    network = timm.create_model(BACKBONE, pretrained=True, dynamic_img_size=True).eval()
    preprocessing, qkv = av.create_model(BACKBONE, image_size=296).preprocessing, list[Tensor]()
    network.blocks[-1].attn.qkv.register_forward_hook(lambda _, __, output: qkv.append(output))

    def tokens_and_values(photo: Path) -> tuple[Tensor, Tensor]:
        return network.forward_features(av.read_photo(photo, preprocessing))[0], qkv.pop().chunk(3, 2)[2][:, 1:]

    spread = task.database[:: max(1, len(task.database) // 200)]
    sample = torch.cat([tokens_and_values(photo)[1] for photo in spread], 1)
    centres = av.NetVLAD(sample.shape[2], 32).init_from_data(sample).centroids
    described = defaultdict[str, dict[Path, Tensor]](dict)
    for photo in {*task.database, *task.queries}:
        tokens, values = tokens_and_values(photo)
        described["class token"][photo] = tokens[0].clone()
        described["GeM of the tokens"][photo] = tokens[1:].clamp_min(1e-6).pow(3).mean(0).pow(1 / 3)
        described["hard VLAD"][photo] = hard_vlad(values, centres)[0]
    for name, of in described.items():
        queries, database = (normalize(torch.stack([of[p] for p in side])) for side in (task.queries, task.database))
        yield name, (queries @ database.T).argsort(1, descending=True).tolist()


def result(task: Task, rankings: Rankings) -> str:
    """Recall@1, and for classes the mean average precision too. No photo is its own answer."""
    first, precisions = [], []
    for query, right, ranking in zip(task.queries, task.right, rankings, strict=True):
        hits = right[[place for place in ranking if task.database[place] != query]]
        first.append(hits[0])
        precisions.append((hits.cumsum() / np.arange(1, len(hits) + 1))[hits].sum() / right.sum())
    recall = f"{100 * np.mean(first):.1f}"
    return f"{recall} ({100 * np.mean(precisions):.1f})" if task.nearby is None else recall


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tasks.add_arguments(parser)
    parser.add_argument("--baselines", action="store_true")
    parser.add_argument("--fit-vocabulary", action="store_true", help="also with each database's own words")
    arguments = parser.parse_args()
    print(machine())
    rows = defaultdict[str, dict[str, str]](dict)
    for task in tasks.tasks(arguments):
        methods = dict(baselines(task)) if arguments.baselines else {}
        methods |= dict(ours(task))
        if arguments.fit_vocabulary:
            methods |= {f"own words, {name}": found for name, found in ours(task, fit_vocabulary=True)}
        results = {name: result(task, rankings) for name, rankings in methods.items()}
        print(f"{task.name}, {len(task.queries)} queries in {len(task.database)} photos: {results}", flush=True)
        for name, value in results.items():
            rows[name][task.name] = value
    print_table("Recall@1 (mAP)", [{"method": name} | row for name, row in rows.items()])


if __name__ == "__main__":
    main()
