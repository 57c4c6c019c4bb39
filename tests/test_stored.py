"""What each version of the stored formats wrote still opens, whole.

`python -m tests.test_stored FOLDER` writes a new set. Add one under tests/stored for each new version, and never
change an old one.
"""

import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import attn_vlad as av
from attn_vlad.data.samples import Features
from attn_vlad.training import Classification, Recipe, loop, train

from .photos import frame

VERSIONS = sorted((Path(__file__).parent / "stored").iterdir())
SMALL = {"pretrained": False, "backbone_options": {"widths": [4, 6]}}
POOL = {"num_clusters": 3, "attention": "both", "non_local": ["dot", "softmax", "covariance"], "non_local_dim": 4}
RATES = {"pool_lr": 1e-2, "gate_lr": 1e-3, "head_lr": 1e-2, "weight_decay": 0.05, "sharpness": 0.25, "dropout": 0.0}


def run(folder, tensors):
    torch.manual_seed(0)
    model, data = (
        av.create_model("five_conv", num_classes=2, **SMALL, **POOL),
        Features(tensors["x"], None, tensors["y"]),
    )
    recipe = Recipe(frozen_epochs=3, epochs=0, batch_size=8, mixed_precision=False, **RATES)
    train(model, Classification(), data, data, folder, recipe)
    return model.head.weight.detach()


def write(folder):
    torch.manual_seed(0)
    images = torch.rand(12, 3, 32, 32)
    isa = av.StackedISA(1, 4, (4, 2), drop=0.2, image_size=32).fit(images, steps=4)
    members = [av.create_model(source, **POOL) for source in (av.MultiScale("five_conv", [0], **SMALL), isa)]
    model = av.combine_models([member.init_from_data(images) for member in members]).fit_whitening(images, 5)
    model.reset_head(2).eval().save_pretrained(folder / "model")
    tensors = {
        "images": images[:2],
        "logits": model(images[:2]),
        "x": torch.randn(16, 2, 2, 6),
        "y": torch.arange(16) % 2,
    }

    with av.Index.create(folder / "index", av.create_model("five_conv", **SMALL, **POOL), full_precision=True) as index:
        index.add([frame(seed) for seed in range(3)], ["é", 7, "third"], [{"pose": [1.5]}, None, "text"])
        tensors["scores"] = torch.tensor([match.score for match in index.search(frame(1))])

    tensors["head"] = run(folder / "whole", tensors)
    with mock.patch.object(loop._Run, "_report", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        run(folder / "run", tensors)
    for leftover in ("whole", "run/logs"):
        shutil.rmtree(folder / leftover)
    save_file({name: tensor.detach().clone() for name, tensor in tensors.items()}, folder / "expected.safetensors")


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "copy"), load_file(request.param / "expected.safetensors")


def test_a_saved_model_gives_the_same_outputs(stored):
    folder, expected = stored
    torch.testing.assert_close(
        av.load_model(folder / "model")(expected["images"]), expected["logits"], atol=1e-3, rtol=0
    )


def test_an_index_gives_the_same_matches_and_grows(stored):
    folder, expected = stored
    index = av.Index.open(folder / "index", full_precision=True)
    assert {photo.id: photo.metadata for photo in index} == {"é": {"pose": [1.5]}, 7: None, "third": "text"}
    assert [match.score for match in index.search(frame(1))] == pytest.approx(expected["scores"].tolist(), abs=0.02)
    index.add([frame(seed) for seed in range(3, 8)])
    assert index.search(frame(1))[0].id == 7


def test_a_checkpoint_resumes_to_the_same_weights(stored, monkeypatch):
    folder, expected = stored
    monkeypatch.setattr(loop, "initialize", None)  # A run that began anew would call it.
    torch.testing.assert_close(run(folder / "run", expected), expected["head"], atol=1e-4, rtol=0)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
