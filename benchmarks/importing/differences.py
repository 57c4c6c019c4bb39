"""Each import's descriptor of a real photo, beside that of its source's own code.

python -m benchmarks.importing.differences SOURCE_FOLDER... [--dinov2 FOLDER]

A source folder is a checkout of gmberton/MegaLoc, serizba/salad, amaralibey/Bag-of-Queries, Lu-Feng/SuperVLAD or
Ahmedest61/VLAD-BuFF. The script fails if a value differs by more than 1e-4.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image
from skimage import data
from torch import nn
from torchvision.transforms import Compose

import attn_vlad as av

from ..timing import print_table
from .sources import Release, releases

TOLERANCE = 1e-4


@torch.no_grad()
def randomise_head(model: nn.Module) -> None:
    """As constructed, assignments are flat, norms alike and centroids long, which would hide an import's errors."""
    for name, parameter in model.named_parameters():
        if name.startswith("backbone."):
            continue
        if name.endswith("conv.weight"):
            parameter.normal_(std=3)
        elif name.endswith(("centroids", "pca_mean", "pca_rot")):
            parameter.normal_(std=0.3 * parameter.shape[-1] ** -0.5)
        elif name.endswith("score.3.weight"):
            parameter.mul_(10)
        elif parameter.ndim < 2 and not name.startswith(("WPCA", "aggregator.linear")):
            parameter.add_(torch.randn_like(parameter), alpha=0.1)


@torch.no_grad()
def compare(release: Release, folder: Path) -> dict[str, object]:
    """Ours is imported from the file, saved and loaded again, and reads the photo itself."""
    randomise_head(release.model.eval())
    torch.save(release.content(release.model.state_dict()), folder / "release.pth")
    av.import_checkpoint(folder / "release.pth").save_pretrained(folder / "model")
    ours = av.load_model(folder / "model")
    Image.fromarray(data.coffee()).save(photo := folder / "photo.jpg")
    gaps = []
    for size in release.sizes:
        expected = release.describe(Compose(release.transform(size))(Image.open(photo))[None])
        rule = ours.preprocessing if size == release.sizes[0] else replace(ours.preprocessing, size=size)
        gaps.append(ours(av.read_photo(photo, rule)) - expected)
    return {
        "Model": release.name,
        "Values": ours.descriptor_size,
        "Sizes": ", ".join(f"{height}×{width}" for height, width in release.sizes),
        "Largest difference": f"{torch.cat(gaps).abs().max():.1e}",
        "Largest distance": f"{torch.cat(gaps).norm(dim=1).max():.1e}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", type=Path, nargs="+")
    parser.add_argument("--dinov2", type=Path, help="a checkout of facebookresearch/dinov2")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    rows = []
    for source in arguments.sources:
        for release in releases(source.resolve(), arguments.dinov2):
            with tempfile.TemporaryDirectory() as folder:
                rows.append(compare(release, Path(folder)))
    print_table("Imported descriptors less their sources'", rows)
    if failed := [row["Model"] for row in rows if not float(str(row["Largest difference"])) <= TOLERANCE]:
        raise SystemExit(f"beyond {TOLERANCE}: {failed}")


if __name__ == "__main__":
    main()
