"""Other projects' checkpoints."""

import os
import pickle
import zipfile

import cv2
import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file
from torchvision.transforms import functional as tv

import attn_vlad as av
from attn_vlad.models.importing.reading import read_checkpoint

from .checkpoints import CLUSTERS, Original
from .photos import frame, write_photos

IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
MATCONVNET = ((123.68 / 255, 116.779 / 255, 103.939 / 255), (1 / 255,) * 3)
RECALLS = {"recalls": {1: np.float64(0.8)}, "best_score": np.float32(0.9), "more": np.arange(3.0), "epoch": np.int64(3)}

FORMATS = {
    # How the original is made, its prefixes, and what wraps its state dict.
    "pytorch-netvlad": ({}, ("encoder.", "pool."), "state_dict"),
    "pytorch-netvlad v2": ({"name": "alexnet", "bias": True}, ("encoder.module.", "pool.module."), "state_dict"),
    "patch-netvlad": ({"whitening": True}, ("encoder.", "pool.", "WPCA.0."), "state_dict"),
    "lyakaap": ({"name": "resnet18", "bias": True}, ("embed_net.base_model.", "embed_net.net_vlad."), None),
    "openibl": ({"whitening": True}, ("base_model.base.", "net_vlad.", "pca_layer."), None),
    "hloc": ({"whitening": True, "d_major": True}, ("backbone.", "netvlad.", "whiten."), None),
    "hloc unwhitened": ({"d_major": True}, ("backbone.", "netvlad."), None),
    "dvg": ({"name": "resnet50-conv4"}, ("module.backbone.", "module.aggregation."), "model_state_dict"),
    "dvg projected": ({"name": "resnet18", "whitening": True}, ("backbone.", "aggregation.0.", "aggregation.1."), None),
}


def save(name, path):
    options, prefixes, wrapper = FORMATS[name]
    original = Original.random(**options)
    state = original.state(*prefixes)
    torch.save(state if wrapper is None else {wrapper: state} | RECALLS, path)
    return original


def their_input(name, file):
    image = Image.open(file)
    if name.startswith("hloc"):
        pixels = cv2.imread(str(file), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)[..., ::-1].astype(np.float32)
        if max(image.size) > 1024:
            size = [round(side * 1024 / max(image.size)) for side in image.size]
            pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
        return tv.normalize(tv.to_tensor(pixels) / 255, *MATCONVNET)[None]
    if name in ("patch-netvlad", "openibl"):
        image = tv.resize(image, (480, 640))
    x = tv.normalize(tv.to_tensor(image), *(MATCONVNET if name == "openibl" else IMAGENET))
    return (tv.resize(x, (480, 640)) if name.startswith("dvg") else x)[None]


def same(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_its_project_s_pixels_and_descriptors(name, tmp_path, caplog, default_path_calls):
    caplog.set_level("INFO", "attn_vlad")
    original, x = save(name, tmp_path / "weights.pth"), torch.randn(2, 3, 70, 90)
    model = av.import_checkpoint(tmp_path / "weights.pth")
    assert f"as {name.split()[0]}'s" in caplog.text
    same(model(x), original.describe(x))
    assert default_path_calls.total() == 1
    exif = Image.Exif()
    exif[274] = 6
    for size in ((1500, 1001), (90, 70)):
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)).save(
            tmp_path / "photo.jpg", exif=exif
        )
        expected = their_input(name, tmp_path / "photo.jpg")
        same(av.read_photo(tmp_path / "photo.jpg", model.preprocessing), expected, 2e-6 * expected.abs().max())
        same(av.read_photo(Image.open(tmp_path / "photo.jpg"), model.preprocessing), expected, 1e-3)


@pytest.mark.parametrize(("bias", "whitening"), [(False, True), (True, False)])
def test_the_matlab_struct_negates_its_centres_and_lists_channels_first(bias, whitening, tmp_path):
    original, x = Original.random(bias=bias, whitening=whitening, d_major=True), torch.randn(1, 3, 48, 64)
    original.save_matlab(tmp_path / "net.mat", (120, 110, 100))
    model = av.import_checkpoint(tmp_path / "net.mat")
    same(model(x), original.describe(x))
    assert model.preprocessing.mean == pytest.approx([120 / 255, 110 / 255, 100 / 255])
    (tmp_path / "net.mat").write_bytes((tmp_path / "net.mat").read_bytes()[:100_000])
    with pytest.raises(ValueError, match="truncated"):
        av.import_checkpoint(tmp_path / "net.mat")
    original._replace(trunk=original.trunk[:20]).save_matlab(tmp_path / "net.mat", (0, 0, 0))
    with pytest.raises(ValueError, match=r"net.layers\[\d+\].weights is missing"):
        av.import_checkpoint(tmp_path / "net.mat")


def test_openibl_s_separate_whitening(tmp_path):
    original = Original.random()
    axes, variances, mean = torch.randn(CLUSTERS * 512, 4), torch.rand(4) + 0.1, torch.randn(CLUSTERS * 512, 1) / 99
    torch.save({"state_dict": original.state("module.base_model.base.", "module.net_vlad.")}, tmp_path / "run.pth.tar")
    with h5py.File(tmp_path / "pca.h5", "w") as file:
        file.update({"U": axes, "lams": variances, "mu": mean, "Utmu": axes.T @ mean})
    model, x = av.import_checkpoint(tmp_path / "run.pth.tar", whitening=tmp_path / "pca.h5"), torch.randn(1, 3, 32, 32)
    same(model(x), torch.nn.functional.normalize((original.describe(x) - mean.T) @ axes / variances.sqrt()))


@pytest.fixture(scope="module")
def small():
    torch.manual_seed(0)
    return Original.random("alexnet", bias=True, whitening=True)


@pytest.mark.parametrize("prefix", ["", "module.", "pool.", "pool.module.", "net_vlad.", "aggregation."])
def test_a_file_with_only_a_pooling_layer_gives_a_layer(prefix, small, tmp_path):
    save_file({key: value.clone() for key, value in small.state(None, prefix).items()}, tmp_path / "layer.safetensors")
    layer, x = av.import_checkpoint(tmp_path / "layer.safetensors"), torch.randn(2, 256, 3, 4)
    assert isinstance(layer, av.NetVLAD)
    same(layer(x), small.pool(x))


def test_hloc_s_layer_takes_its_own_layout(small, tmp_path):
    original, x = small._replace(d_major=True, bias=None), torch.randn(2, 256, 256)
    torch.save(original.state(None, ""), tmp_path / "layer.pth")
    same(av.import_checkpoint(tmp_path / "layer.pth")(x), original.pool(x))


def test_an_unknown_backbone_is_refused_but_its_layer_can_be_had(small, tmp_path):
    state = small.state(None, "aggregation.") | {"backbone.tokenizer.weight": torch.ones(3)}
    torch.save(state, tmp_path / "cct.pth")
    with pytest.raises(ValueError, match=r"missing: backbone.0.weight.*unexpected: backbone.tokenizer.*layer_only"):
        av.import_checkpoint(tmp_path / "cct.pth")
    assert av.import_checkpoint(tmp_path / "cct.pth", layer_only=True).num_clusters == CLUSTERS


def test_a_patch_netvlad_training_file_is_told_from_pytorch_netvlad_s(small, tmp_path):
    def resize(beside, **options):
        torch.save({"state_dict": small.state("encoder.", "pool.")} | beside, tmp_path / "run.pth")
        return av.import_checkpoint(tmp_path / "run.pth", **options).preprocessing.size_for(300, 300)

    assert resize({}) == (300, 300)
    assert resize({"not_improved": 0}) == resize({}, source="patch-netvlad") == (480, 640)
    assert resize({}, image_size=64) == (64, 64)
    with pytest.raises(ValueError, match=r"missing: WPCA\.0\.weight"):
        resize({"num_pcs": 5})


@settings(max_examples=20)
@given(st.data())
def test_any_missing_misshapen_renamed_or_spoilt_tensor_is_refused_by_name(small, tmp_path_factory, data):
    state, path = small.state("encoder.", "pool.", "WPCA.0."), tmp_path_factory.getbasetemp() / "partial.pth"
    # Without its bias, the layer is a valid one of the other kind.
    key = data.draw(st.sampled_from([key for key in state if key != "pool.conv.bias"]))
    tensor = state.pop(key)
    state |= data.draw(st.sampled_from([{}, {key: tensor[None]}, {f"{key}_": tensor}, {key: tensor * torch.nan}]))
    torch.save(state, path)
    with pytest.raises(ValueError, match=f"Expected keys that are .*{key}.*Found"):
        av.import_checkpoint(path)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_unknown_truncated_and_scripted_files_are_refused(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(small.state("trunk.", "vlad."), "unknown.pth")
    torch.save({"state_dict": small.state(None, "pool."), "hook": Payload()}, "scripted.pth")
    torch.save(small.trunk, "whole.pth")
    torch.save({"hook": Payload()}, "old scripted.pth", _use_new_zipfile_serialization=False)
    torch.save(small.trunk, "old whole.pth", _use_new_zipfile_serialization=False)
    torch.save({"model": small.state(None, "pool.")}, "wrapped.pth")
    (tmp_path / "pickle.pth").write_bytes(pickle.dumps(Payload(), 2))
    (tmp_path / "cut.pth").write_bytes((tmp_path / "unknown.pth").read_bytes()[:-999])
    (tmp_path / "empty.pth").touch()
    messages = {
        "unknown": r"Expected one of the keys pool.centroids.*Found trunk.0.weight",
        "scripted": "code would have to run.*mkdir",
        "old scripted": "code would have to run.*mkdir",
        "old whole": "code would have to run",
        "pickle": "code would have to run",
        "whole": "code would have to run.*Sequential",
        "wrapped": r"state_dict.*found \['model'\]",
        "cut": "truncated",
        "empty": "truncated",
    }
    for name, message in messages.items():
        with pytest.raises(ValueError, match=message):
            av.import_checkpoint(f"{name}.pth")
    assert not (tmp_path / "ran").exists()


def test_the_old_format_keeps_dtypes_views_and_parameters(tmp_path):
    shared = torch.randn(4, 6)
    state = {"turned": shared.T, "part": shared[1:, ::2], "learnt": torch.nn.Parameter(torch.randn(3))}
    state |= {"none": torch.ones(0), "steps": torch.tensor(7)}
    state |= {str(dtype): torch.arange(3).to(dtype) for dtype in (torch.half, torch.bfloat16, torch.double, torch.bool)}
    content = {"state_dict": state, "num_pcs": 5, "optimizer": {"state": {0: {"moment": shared}}}} | RECALLS
    torch.save(content, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    found = read_checkpoint(tmp_path / "old.pth")
    torch.testing.assert_close(found.tensors, state, atol=0, rtol=0)
    assert found.beside["num_pcs"] == 5

    whole = (tmp_path / "old.pth").read_bytes()
    for length in range(0, len(whole), 7):
        (tmp_path / "cut.pth").write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"truncated|damaged"):
            read_checkpoint(tmp_path / "cut.pth")


def test_files_from_numpy_1_and_in_torch_s_old_format(small, tmp_path):
    content = {"state_dict": small.state(None, "pool.")} | RECALLS
    torch.save(content, tmp_path / "new.pth")
    torch.save(content, tmp_path / "legacy.pth", _use_new_zipfile_serialization=False)
    with zipfile.ZipFile(tmp_path / "new.pth") as new, zipfile.ZipFile(tmp_path / "old.pth", "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))
    assert b"numpy.core.multiarray" in (tmp_path / "old.pth").read_bytes()
    for name in ("old.pth", "legacy.pth"):
        assert torch.equal(av.import_checkpoint(tmp_path / name).centroids, small.centres)


def test_an_imported_model_is_saved_indexes_photos_and_upgrades_to_the_same_descriptors(small, tmp_path):
    original = small._replace(d_major=True, bias=None)
    torch.save(original.state("backbone.", "netvlad.", "whiten."), tmp_path / "hloc.pth")
    av.import_checkpoint(tmp_path / "hloc.pth").save_pretrained(tmp_path / "model")
    photos = write_photos(tmp_path / "photos", range(4))
    Image.fromarray(frame(9, (5, 3))).save(photos / "tiny.png")
    index = av.Index.build(photos, tmp_path / "index", tmp_path / "model", full_precision=True)
    assert len(index) == 5
    assert index.search(photos / "002.png")[0].id == "002.png"
    x = their_input("hloc", photos / "002.png")
    same(av.Index.open(tmp_path / "index", full_precision=True).describe(photos / "002.png"), original.describe(x)[0])

    upgraded = av.upgrade_model(index.model, attention="both")
    assert len(upgraded.pool.branches) == 2
    same(upgraded(x), original.describe(x))
    upgraded(x)[0, 0].backward()
    assert upgraded.whitening.weight.grad[:, CLUSTERS * 256 :].any()
    assert upgraded.pool.spatial.score.weight.grad.any()


@pytest.mark.parametrize("classes", [0, 4])
def test_an_upgrade_without_whitening_keeps_the_outputs_too(classes):
    x = torch.randn(6, 3, 64, 64)
    model = av.create_model("test_resnet", "ghost_vlad", classes, False, num_clusters=3).init_from_data(x).eval()
    upgraded = av.upgrade_model(model)
    assert isinstance(upgraded.pool, av.AttnVLAD)
    assert isinstance(model.pool, av.GhostVLAD)
    same(upgraded(x), model(x))
