"""Photo descriptors as one would compute them without this package: Pillow, the whole backbone in fp32, matmul VLAD."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from attn_vlad.backbones import Preprocessing

BACKBONE = "vit_small_patch14_dinov2.lvd142m"


class PlainPipeline:
    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        self.network = timm.create_model(BACKBONE, pretrained=True, dynamic_img_size=True).eval()
        self.network.blocks[-1].attn.qkv.register_forward_hook(lambda _, __, qkv: setattr(self, "qkv", qkv))

    @torch.no_grad()
    def features(self, files: Sequence[Path]) -> list[Tensor]:
        """Class tokens [n,D], patch tokens [n,N,D] and the last block's values [n,N,D], at the first photo's shape."""
        rows, columns = self.preprocessing.size_for(*Image.open(files[0]).size[::-1])
        results = []
        for start in range(0, len(files), 4):
            images = [Image.open(file).convert("RGB").resize((columns, rows)) for file in files[start : start + 4]]
            pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
            tokens = self.network.forward_features(self.preprocessing.normalize(pixels))
            results.append((tokens[:, 0], tokens[:, 1:], self.qkv.chunk(3, 2)[2][:, 1:].clone()))
        return [torch.cat(parts) for parts in zip(*results, strict=True)]


def hard_vlad(features: Tensor, centres: Tensor) -> Tensor:
    """AnyLoc's recipe: each unit descriptor [n,N,D] goes whole to the centre with the largest cosine."""
    x = normalize(features, dim=2)
    assignments = one_hot((x @ normalize(centres).T).argmax(2), len(centres)).float().mT
    return normalize(normalize(assignments @ x - assignments.sum(2, keepdim=True) * centres, dim=2).flatten(1))


def drafted_batch(preprocessing: Preprocessing, files: Sequence[Path]) -> Tensor:
    """uint8 pixels [n,H,W,3] of JPEGs of one shape, each decoded at the smallest scale that suffices."""
    images = []
    for file in files:
        with Image.open(file) as image:
            size = preprocessing.size_for(image.height, image.width)[::-1]
            image.draft("RGB", size)
            images.append(image.convert("RGB").resize(size))
    return torch.from_numpy(np.stack(images))
