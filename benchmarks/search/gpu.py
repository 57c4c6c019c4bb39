"""Indexing beside a plain DataLoader and beside the backbone alone, and the time of a query, on a GPU.

    python -m benchmarks.search.gpu

It needs no network: the default model has random weights, and the JPEGs are made here. The plain pipeline decodes with
Pillow's `draft` in workers that are already running, ends at the index's own backbone, and stores nothing. `Index.add`
also hashes each file, pools, packs the patches and commits. Each rate is from one pass. No query is asked twice.
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import attn_vlad as av
from attn_vlad.retrieval.describing.default_model import SHARPNESS, default_architecture
from attn_vlad.retrieval.describing.encoder import Encoder
from attn_vlad.retrieval.describing.loading import CHUNK, chunks

from ..jpegs import summary, write_jpegs
from ..timing import machine, print_table, wall_clock
from .plain_pipeline import drafted_batch

SMALL, LARGE = (960, 540), (4000, 3000)
_DIFFERENT_LARGE = 16


def random_default_model(examples: Sequence[Path]) -> av.Model:
    torch.manual_seed(0)
    model = default_architecture(pretrained=False)
    images = torch.cat([av.read_photo(file, model.preprocessing) for file in examples])
    return model.init_from_data(images, sharpness=SHARPNESS)


@torch.no_grad()
def run_backbone(encoder: Encoder, pixels: torch.Tensor) -> None:
    """On uint8 pixels [B,H,W,3]."""
    pixels = pixels.to(encoder.device, non_blocking=True).permute(0, 3, 1, 2)
    encoder.model.backbone(encoder.model.preprocessing.normalize(pixels).to(encoder.dtype))


def plain_rate(encoder: Encoder, files: list[Path], workers: int) -> float:
    batches = list(chunks(range(len(files)), CHUNK))
    sampler = [[0]] * workers  # A first pass, which only starts the workers.
    loader = DataLoader(
        files,
        batch_sampler=sampler,
        collate_fn=partial(drafted_batch, encoder.model.preprocessing),
        num_workers=workers,
        persistent_workers=True,
        pin_memory=encoder.device.type == "cuda",
    )
    list(loader)
    sampler[:] = batches
    return len(files) / wall_clock(lambda: [run_backbone(encoder, pixels) for pixels in loader])


@torch.no_grad()
def backbone_rate(encoder: Encoder, example: Path, batch: int, rounds: int) -> float:
    images = av.read_photo(example, encoder.model.preprocessing).repeat(batch, 1, 1, 1)
    forward = partial(encoder.model.backbone, images.to(encoder.device, encoder.dtype))
    wall_clock(forward)
    return rounds * batch / wall_clock(lambda: [forward() for _ in range(rounds)])


def indexing_row(index: av.Index, files: list[Path], workers: int) -> dict[str, object]:
    encoder, first = index.encoder(), files[:CHUNK]
    index.encode(first)  # Compiles the kernels for this shape.
    alone = backbone_rate(encoder, files[0], len(first), rounds=min(40, len(files) // len(first)))
    plain = plain_rate(encoder, files, workers)
    ours = len(files) / wall_clock(partial(index.add, files))
    assert len(index) == len(files)
    return {
        "photos": f"{len(files)} of {summary(files[0])}",
        "Index.add": ours,
        "plain": plain,
        "backbone alone": alone,
        "add / plain": ours / plain,
        "add / backbone": ours / alone,
    }


def query_rows(index: av.Index, queries: list[Path]) -> list[dict[str, object]]:
    """A GPU keeps the descriptors that it has scored, so the first queries are slower than the later ones."""
    rows = []
    for rerank, files in ((True, queries[::2]), (False, queries[1::2])):
        index.searcher.forget()
        index.search(files[0], rerank=rerank)
        singly, together = files[1 : -len(files) // 4], files[-len(files) // 4 :]
        times = [1e3 * wall_clock(partial(index.search, file, rerank=rerank)) for file in singly]
        index.encode(together)
        in_one_call = 1e3 * wall_clock(partial(index.search, together, rerank=rerank))
        later = times[len(times) // 2 :]
        rows.append(
            {
                "re-ranked": rerank,
                "singly, median of the first 5": statistics.median(times[:5]),
                f"of the last {len(later)}": statistics.median(later),
                f"{len(together)} together": in_one_call / len(together),
            }
        )
    return rows


def measure(scratch: Path, small_count: int, large_count: int, query_count: int, workers: int) -> None:
    files = write_jpegs(scratch / "small", small_count + 2 * query_count, SMALL)
    small, queries = files[:small_count], files[small_count:]
    model = random_default_model(small[:4])
    with av.Index.create(scratch / "small index", model) as index:
        print_table("Photos per second", [indexing_row(index, small, workers)])
        print_table(f"ms per query among {len(index)} photos", query_rows(index, queries))
    large = write_jpegs(scratch / "large", large_count, LARGE, min(large_count, _DIFFERENT_LARGE))
    with av.Index.create(scratch / "large index", model) as index:
        print_table("Photos per second", [indexing_row(index, large, workers)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", type=int, default=6144, help="photos of 960×540")
    parser.add_argument("--large", type=int, default=512, help="photos of 12 megapixels")
    parser.add_argument("--queries", type=int, default=128, help="for each row")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="of the plain pipeline")
    parser.add_argument("--keep", type=Path, help="a new folder in which the photos and the indices stay")
    arguments = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as temporary:
        scratch = arguments.keep or Path(temporary)
        measure(scratch, arguments.small, arguments.large, arguments.queries, arguments.workers)


if __name__ == "__main__":
    main()
