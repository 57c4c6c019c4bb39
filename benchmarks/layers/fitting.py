"""k-means beside FAISS's on real local descriptors, and whitening at the original NetVLAD's size.

python -m benchmarks.layers.fitting PHOTOS [--whitening]
"""

import argparse
import statistics
from functools import partial
from pathlib import Path

import faiss
import torch
from torch import Tensor
from torch.nn.functional import normalize

import attn_vlad as av
from attn_vlad.layers.kmeans import kmeans, top_scores

from ..timing import machine, print_table, wall_clock

# Points and clusters. FAISS is given every point, as ours is.
SIZES, SEEDS, ITERATIONS = ((5_000, 32), (50_000, 64), (50_000, 256), (500_000, 64)), range(3), (10, 25, 50, 100)


@torch.no_grad()
def descriptors(photos: Path, count: int) -> Tensor:
    model = av.create_model("resnet18", "avg", features="layer3", image_size=320).eval()
    files, rows = av.list_photos([photos]), []
    for place in torch.randperm(len(files), generator=torch.Generator().manual_seed(0))[: count // 380]:
        rows.append(model.local_features(av.read_photo(files[place], model.preprocessing))[0].flatten(0, 2))
    rows = normalize(torch.cat(rows))
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def with_faiss(points: Tensor, clusters: int, seed: int, iterations: int) -> Tensor:
    limits = {"max_points_per_centroid": len(points), "min_points_per_centroid": 1}
    fitted = faiss.Kmeans(points.shape[1], clusters, niter=iterations, seed=seed, **limits)
    fitted.train(points.numpy())
    return torch.from_numpy(fitted.centroids)


def measure(fit: partial, points: Tensor) -> tuple[float, float]:
    """Median seconds, and the mean squared distance to the nearest centre."""
    found: list[Tensor] = []
    seconds = statistics.median(wall_clock(lambda seed=seed: found.append(fit(seed))) for seed in SEEDS)
    costs = (1 - 2 * top_scores(points, c, -c.square().sum(1) / 2, 1).values.mean() for c in found)
    return seconds, statistics.mean(map(float, costs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="1,400 or more")
    parser.add_argument("--whitening", action="store_true", help="it takes minutes, and 4 GB")
    arguments = parser.parse_args()
    print(machine())
    everything, rows = descriptors(arguments.photos, max(SIZES)[0]), []
    for count, clusters in SIZES:
        points = everything[:count]
        seconds, cost = measure(partial(kmeans, points, clusters), points)
        for iterations in ITERATIONS:  # The fewest that come within 0.1% of our cost.
            theirs, their_cost = measure(partial(with_faiss, points, clusters, iterations=iterations), points)
            if their_cost <= 1.001 * cost:
                break
        rows.append(
            {"points, K": f"{len(points)}, {clusters}", "ours, s": seconds, "FAISS, s": theirs}
            | {
                "its iterations": iterations,
                "its cost over ours": f"{their_cost / cost:.4f}",
                "ratio": theirs / seconds,
            }
        )
    print_table("k-means", rows)
    if arguments.whitening:
        data = torch.randn(10_000, 32_768).mul_(torch.linspace(1, 0.01, 32_768))
        print(f"\nWhitening 10,000 × 32,768 to 4,096: {wall_clock(lambda: av.Whitening.fit(data, 4096)):.0f} s")


if __name__ == "__main__":
    main()
