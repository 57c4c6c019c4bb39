"""The classes of photos and videos, by a trained classifier."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from timm.data import ImageNetInfo
from torch import Tensor

from .data.folders import is_listed
from .data.images import PhotoError
from .data.labelled import Labelled
from .data.layouts import walk_files
from .data.samples import Clips, Images, Item, default_frames
from .data.videos import is_video
from .models import Model

_BATCH = 32


class Guess(NamedTuple):
    name: str
    probability: float
    description: str | None
    """In words, if the name is one of ImageNet's synsets."""


def list_photos_and_videos(sources: Iterable[Path]) -> list[Path]:
    """The given files, and the photos and videos below the given folders."""
    files = []
    for source in sources:
        if source.is_dir():
            found = [file for file in walk_files(source) if is_listed(file.name) or is_video(file)]
            if not found:
                raise FileNotFoundError(f"there are no photos or videos in {source}")
            files += found
        elif source.exists():
            files.append(source)
        else:
            raise FileNotFoundError(f"there is no file or folder {source}")
    return files


def predict(
    model: Model, files: Sequence[Path], count: int = 5, frames: int | None = None
) -> Iterator[list[Guess] | PhotoError]:
    """Each file's `count` likeliest classes, or why it cannot be read. It is prepared as validation prepares it."""
    if model.head is None:
        raise ValueError("this model gives descriptors and has no classes; use it with `attn-vlad index --model`")
    names = model.class_names or [str(number) for number in range(model.num_classes)]
    words = ImageNetInfo().label_descriptions(as_dict=True)
    assert isinstance(words, dict)
    data = Labelled(list(files), torch.zeros(len(files)), [])
    photos = None if model.backbone.takes_clips else Images(data, model.preprocessing)
    load = partial(_load, photos, Clips(data, model.preprocessing, frames or default_frames(model.backbone)))
    model.eval()
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(files), _BATCH):
            items = list(pool.map(load, range(len(files))[start : start + _BATCH]))
            stills = [item[0] for item in items if not isinstance(item, PhotoError) and item[1] is None]
            of_stills: Iterator[Tensor] = iter(_probabilities(model, torch.stack(stills), None) if stills else [])
            for item in items:
                if isinstance(item, PhotoError):
                    yield item
                    continue
                x, mask = item
                probabilities = next(of_stills) if mask is None else _probabilities(model, x[None], mask[None])[0]
                best = probabilities.topk(min(count, len(names))).indices.tolist()
                yield [Guess(names[n], float(probabilities[n]), words.get(names[n])) for n in best]


def _load(photos: Images | None, clips: Clips, number: int) -> Item | PhotoError:
    samples = clips if is_video(clips.files[number]) else photos
    if samples is None:
        return PhotoError(f"{clips.files[number]}: this model takes videos alone")
    try:
        return samples.load(number, False)
    except PhotoError as error:
        return error


@torch.no_grad()
def _probabilities(model: Model, pixels: Tensor, mask: Tensor | None) -> Tensor:
    like = model.backbone.like_weights()
    x = model.preprocessing.normalize(pixels.to(like.device)).to(like)
    return model(x, None if mask is None else mask.to(like.device)).float().softmax(1).cpu()
