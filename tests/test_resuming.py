"""A resumed run ends as it would have without the break, whichever release began it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import attn_vlad as av
from attn_vlad.training import Classification, MetricLearning, Recipe, loop, train
from attn_vlad.training.checkpoints import load_checkpoint
from attn_vlad.training.upgrading import from_version_1

from .runs import Pixels, interrupted, stored_model, tiny_run, tiny_vit

STORED = sorted(Path(__file__).parent.glob("stored/*/fine_tuning"))


@pytest.mark.parametrize("stored", STORED, ids=lambda folder: folder.parent.name)
def test_a_stored_run_keeps_its_rates_and_its_moments(stored, tmp_path, monkeypatch):
    """Version 1 began with a backbone rate of 1e-4, ten times today's for this model, and decayed embeddings."""
    monkeypatch.setattr(loop, "initialize", None)
    folder = shutil.copytree(stored, tmp_path / "run")
    interrupted(1, stored_model(), folder)  # Which rewrites it in today's version.
    tiny_run(model := stored_model(), folder)
    rates = load_checkpoint(folder / "checkpoint.safetensors", model).progress.rates
    assert rates["backbone.network.pos_embed"] == {"1": (1e-4, 0.05), "2": (1e-5, 0)}[stored.parent.name]
    found, expected = model.state_dict(), load_file(stored / "expected.safetensors")
    for name, value in expected.items():
        # A key's bias has no gradient but rounding noise, which Adam scales up to a full step.
        if not name.endswith("qkv.bias"):
            tolerance = 2e-6 if name.startswith("backbone.") else 1e-4
            torch.testing.assert_close(found[name], value, atol=tolerance, rtol=0, msg=lambda m, n=name: f"{n}: {m}")


@pytest.mark.parametrize("stored", STORED, ids=lambda folder: folder.parent.name)
@pytest.mark.parametrize("setting", [{"backbone_lr": 0.5}, {"last_blocks": 1}, {"ema": 0.5}])
def test_a_stored_run_refuses_another_setting(stored, setting, tmp_path):
    with pytest.raises(ValueError, match=f"of a run with {next(iter(setting))}="):
        tiny_run(stored_model(), shutil.copytree(stored, tmp_path / "run"), **setting)


def test_a_next_vlad_run_keeps_the_head_rate_that_it_began_with(tmp_path):
    interrupted(1, tiny_vit("next_vlad"), tmp_path, head_lr=1e-2)
    tiny_run(model := tiny_vit("next_vlad"), tmp_path)
    progress = load_checkpoint(tmp_path / "checkpoint.safetensors", model).progress
    assert (progress.epoch, progress.rates["head.weight"][0]) == (3, 1e-2)


def test_a_retrieval_run_keeps_its_loss_and_version_1_had_the_library_s(tmp_path):
    with safe_open(STORED[0] / "checkpoint.safetensors", "pt") as file:
        state = json.loads(file.metadata()["state"])
    state["run"]["objective"] = "MetricLearning"
    first, resumed = MetricLearning(), MetricLearning()
    first.loss_settings = from_version_1({}, state, stored_model())[1]["run"]["loss"]
    for objective in (first, resumed):
        train(tiny_vit(num_classes=0), objective, Pixels(), Pixels(), tmp_path, Recipe(0, 1, 24, workers=0))
    assert resumed.loss_settings == {"alpha": 2, "beta": 50, "base": 0.5}


def channels_last():
    torch.manual_seed(0)
    model = av.create_model("five_conv", "avg", 3, False, backbone_options={"widths": [4, 6]})
    return model.to(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("build", "steps", "settings"),
    [
        (channels_last, 4, {}),
        (tiny_vit, 3, {"ema": 0.8, "accumulate": 2, "mixup": 1.0, "last_blocks": 1, "dropout": 0.2}),
    ],
)
def test_a_run_resumes_bit_for_bit(build, steps, settings, tmp_path):
    tiny_run(whole := build(), **settings)
    interrupted(steps, build(), tmp_path, **settings)
    tiny_run(resumed := build(), tmp_path, **settings)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_a_run_resumes_although_an_epoch_now_has_fewer_batches(tmp_path, monkeypatch):
    interrupted(2, tiny_vit(), tmp_path, epochs=0, frozen_epochs=12)
    monkeypatch.setattr(Classification, "batches", lambda *_: [torch.arange(24)])
    assert tiny_run(tiny_vit(), tmp_path, epochs=0, frozen_epochs=12)["top-1"] > 90
