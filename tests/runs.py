"""A tiny model and data set for tests of the training loop.

`python -m tests.runs FOLDER` writes an interrupted run for tests/stored. It needs only what version 1's release had.
"""

import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

import attn_vlad as av
from attn_vlad.training import Classification, Recipe, loop, train


class Pixels:
    """Noise, with the channel of its class brighter. It records which samples were loaded with augmentation."""

    def __init__(self, count=24, seed=0, side=8):
        self.labels, self.augmented = torch.arange(count) % 3, []
        noise = torch.randint(160, (count, 3, side, side), generator=torch.Generator().manual_seed(seed))
        self.values = (noise + 60 * torch.eye(3)[self.labels, :, None, None]).byte()

    def __len__(self):
        return len(self.values)

    def load(self, index, augment):
        self.augmented += [index] if augment else []
        return self.values[index], None


def tiny_vit(pool="attn_vlad", num_classes=3, **options):
    torch.manual_seed(0)
    sizes = {"embed_dim": 8, "depth": 3, "num_heads": 1, "patch_size": 2, "mlp_ratio": 1, "img_size": 8}
    return av.create_model(
        "test_vit", pool, num_classes, False, num_clusters=3, image_size=8, backbone_options=sizes, **options
    )


def tiny_run(model, output=None, **settings):
    """Three batches in each epoch."""
    recipe = Recipe(**{"frozen_epochs": 1, "epochs": 2, "batch_size": 8, "mixed_precision": False} | settings)
    return train(model, Classification(), Pixels(), Pixels(seed=1), output, recipe)


def interrupted(steps, model, output, **settings):
    """Leaves the checkpoint after that many steps."""
    original, calls = loop.set_rates, []

    def set_rates(*arguments):
        if len(calls) == steps:
            raise KeyboardInterrupt
        calls.append(original(*arguments))

    with mock.patch.object(loop, "set_rates", set_rates), pytest.raises(KeyboardInterrupt):
        tiny_run(model, output, checkpoint_minutes=0, **settings)


def stored_model():
    return tiny_vit(reduce_dim=6, attention="both", non_local=["dot", "covariance"], non_local_dim=4)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    tiny_run(whole := stored_model())
    interrupted(4, stored_model(), folder)
    shutil.rmtree(folder / "logs")
    save_file({name: value.contiguous() for name, value in whole.state_dict().items()}, folder / "expected.safetensors")
