"""Importing MegaLoc, SALAD, BoQ, SuperVLAD and VLAD-BuFF."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save, save_file
from torchvision.transforms import functional as tv

import attn_vlad as av
from attn_vlad.backbones import dinov2

from . import hub, releases
from .photos import frame, write_photos
from .test_importing import IMAGENET, same

RELEASES = {
    "megaloc": releases.megaloc,
    "megaloc older": partial(releases.megaloc, "backbone.model."),
    "salad": releases.salad,
    "salad cm": releases.salad_cm,
    "boq": releases.boq,
    "boq resnet": partial(releases.boq, on_resnet=True),
    "supervlad": releases.supervlad,
    "supervlad 1-cluster": partial(releases.supervlad, 1, 2),
    "vlad-buff": releases.vlad_buff,
    "vlad-buff reduced": partial(releases.vlad_buff, reduced=True),
}


def their_input(name, file, size):
    image = Image.open(file)
    if name.startswith(("salad", "vlad-buff")):
        return tv.normalize(tv.to_tensor(tv.resize(image, size)), *IMAGENET)[None]
    mode = tv.InterpolationMode("bicubic" if name.startswith("boq") else "bilinear")
    resized = tv.resize(tv.to_tensor(image), size, mode, antialias=not name.startswith("supervlad"))
    return tv.normalize(resized, *IMAGENET)[None]


@pytest.fixture
def imported(tmp_path):
    def run(content, **options):
        torch.save(content, tmp_path / "release.ckpt")
        return av.import_checkpoint(tmp_path / "release.ckpt", **options)

    return run


@pytest.mark.parametrize("name", RELEASES)
@torch.no_grad()
def test_each_release_gives_its_project_s_pixels_and_descriptors(name, imported, tmp_path, caplog, photos):
    caplog.set_level("INFO", "attn_vlad")
    release = RELEASES[name]()
    imported(release.content).save_pretrained(tmp_path / "model")
    assert f"as {name.split()[0]}'s" in caplog.text
    model = av.load_model(tmp_path / "model")
    assert not model.needs_fitting
    x = model.preprocessing.normalize(photos[:2, :, 50:106, 50:134])
    same(model(x), release.describe(x), 2e-5)
    Image.fromarray(frame(0, (50, 45)).repeat(9, 0).repeat(13, 1)).save(photo := tmp_path / "photo.jpg")
    size = (384, 384) if "resnet" in name else (322, 322)
    same(av.read_photo(photo, model.preprocessing), their_input(name, photo, size))


@settings(max_examples=30)
@given(st.integers(1, 90), st.integers(1, 90))
@example(37, 37)
@example(37, 20)
def test_the_position_grid_is_resampled_by_meta_s_rule(rows, columns):
    grid = torch.randn(37, 37, 2, dtype=torch.float64)
    same(dinov2.resample(grid, rows, columns), releases.meta_positions(grid, rows, columns), 1e-12)


def test_the_position_rule_exports_to_onnx_for_any_size_and_refuses_other_networks(tmp_path):
    options = {"position_grid": "dinov2", "unit_tokens": True}
    model = av.create_model("test_vit", "avg", pretrained=False, backbone_options=options | {"depth": 1})
    av.export_onnx(model, tmp_path / "model.onnx")  # It compares ONNX Runtime's output at another size.
    with pytest.raises(ValueError, match="plain ViT"):
        av.create_model("test_resnet", pretrained=False, backbone_options=options)


@torch.no_grad()
def test_another_image_size_is_rounded_to_whole_patches_and_survives_the_index(imported, tmp_path):
    release, photos = releases.salad(), write_photos(tmp_path / "photos", range(2))
    av.Index.build(photos, tmp_path / "index", imported(release.content, image_size=(60, 80)), full_precision=True)
    found = av.Index.open(tmp_path / "index", full_precision=True).describe(photos / "001.png")
    same(found, release.describe(their_input("salad", photos / "001.png", (56, 84)))[0], 2e-5)


@pytest.mark.parametrize(
    ("name", "kind"), [("megaloc", av.SALAD), ("boq", av.BoQ), ("supervlad", av.SuperVLAD), ("vlad-buff", av.NetVLAD)]
)
def test_the_layer_can_be_had_alone(name, kind, imported):
    content, x = RELEASES[name]().content, torch.randn(2, releases.DIM, 3, 4)
    layer = imported(content, layer_only=True)
    assert type(layer) is kind
    same(layer(x), imported(content).pool(x.permute(0, 2, 3, 1)))


def test_supervlad_across_the_batch_is_refused_and_unknown_ghosts_are_asked_for(imported):
    content = releases.supervlad().content
    content["model_state_dict"]["module.encoder.layers.0.linear1.weight"] = torch.ones(2, 2)
    with pytest.raises(ValueError, match=r"other photos in the batch.*without cross-image encoder"):
        imported(content)
    release, x = releases.supervlad(6, 2), torch.randn(1, 3, 28, 42)
    with pytest.raises(ValueError, match=r"how many of the 8 clusters.*num_ghosts"):
        imported(release.content)
    same(imported(release.content, num_ghosts=2)(x), release.describe(x), 2e-5)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("megaloc", "aggregator.linear.weight"),
        ("megaloc", "backbone.blocks.11.ls2.gamma"),
        ("salad", "aggregator.score.3.weight"),
        ("boq", "aggregator.boqs.1.cross_attn.in_proj_bias"),
        ("supervlad", "module.aggregation.conv.weight"),
        ("vlad-buff", "aggregator.ab_params"),
        ("vlad-buff reduced", "aggregator.pca_mean"),
        ("vlad-buff", "WPCA_5.0.weight"),
    ],
)
def test_a_missing_or_spoilt_tensor_is_refused_by_name(name, key, imported):
    content = RELEASES[name]().content
    state = content.get("state_dict", content.get("model_state_dict", content))
    state[key] = state[key] * torch.nan
    with pytest.raises(ValueError, match=f"not finite: {key.removeprefix('module.')}"):
        imported(content)
    del state[key]
    with pytest.raises(ValueError, match=f"missing: {key.removeprefix('module.')}"):
        imported(content, source=name.split()[0])


def test_a_downloaded_folder_loads_and_turns_photos_upright(tmp_path):
    save_file(releases.megaloc().content, tmp_path / "model.safetensors")
    model = av.load_model(tmp_path)
    assert isinstance(model.pool, av.SALAD)
    assert model.preprocessing.use_exif


@torch.no_grad()
def test_the_index_command_downloads_and_converts_megaloc(tmp_path):
    release, photos = releases.megaloc(), write_photos(tmp_path / "photos", range(2))
    files = {"model.safetensors": save(release.content), "config.json": b'{"feat_dim": 7}', "megaloc_model.py": b"1/0"}
    command = [sys.executable, "-m", "attn_vlad", "index", photos, "-o", tmp_path / "index", "--full-precision"]
    with hub.serving("gberton/MegaLoc", files) as (address, downloaded):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "cache"), "no_proxy": "127.0.0.1"}
        for seed in (2, 3):  # The second run updates the index, and has to know the model again.
            write_photos(photos, [seed])
            result = subprocess.run([*command, "--model", "gberton/MegaLoc"], env=environment, capture_output=True)
            assert result.returncode == 0, result.stderr
    assert sorted(downloaded) == ["config.json", "model.safetensors"]
    index, photo = av.Index.open(tmp_path / "index", full_precision=True), photos / "003.png"
    assert len(index) == 4
    same(index.describe(photo), release.describe(their_input("megaloc", photo, (322, 322)))[0], 2e-5)
