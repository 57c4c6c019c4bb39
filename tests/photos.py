"""Small synthetic photos and a small model, for tests of the index."""

import numpy as np
import torch
from PIL import Image

import attn_vlad as av


def frame(seed, size=(96, 64)):
    """Smooth random colours [H,W,3]."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 9, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC))


def write_photos(folder, seeds):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        Image.fromarray(frame(seed)).save(folder / f"{seed:03}.png")
    return folder


def swap(first, second):
    spare = first.rename(first.with_name("spare"))
    second.rename(first)
    spare.rename(second)


def tiny_model(**options):
    torch.manual_seed(0)
    defaults = {"num_clusters": 4, "features": "value:1", "image_size": 80}
    return av.create_model("test_vit", pretrained=False, **defaults | options).eval()
