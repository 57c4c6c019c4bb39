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


def write_video(file, seeds, fps=2):
    """One `frame` for each seed."""
    import cv2

    file.parent.mkdir(parents=True, exist_ok=True)
    video = cv2.VideoWriter(
        str(file), cv2.VideoWriter_fourcc(*"MJPG" if file.suffix == ".avi" else "mp4v"), fps, (96, 64)
    )
    for seed in seeds:
        video.write(cv2.cvtColor(frame(seed), cv2.COLOR_RGB2BGR))
    video.release()
    return file


def swap(first, second):
    spare = first.rename(first.with_name("spare"))
    second.rename(first)
    spare.rename(second)


def tiny_model(**options):
    torch.manual_seed(0)
    defaults = {"num_clusters": 4, "features": "value:1", "image_size": 80}
    return av.create_model("test_vit", pretrained=False, **defaults | options).eval()


def fitted_model(**options):
    """With a vocabulary of its own."""
    model = tiny_model(**options)
    pixels = [av.read_photo(frame(seed), model.preprocessing) for seed in range(900, 908)]
    return model.init_from_data(torch.cat(pixels))


def count_backbone_photos(index):
    """A list that grows by one for each photo that the index's backbone sees from now on."""
    seen = []
    index.encoder().model.backbone.register_forward_hook(lambda _, inputs, __: seen.extend([None] * len(inputs[0])))
    return seen
