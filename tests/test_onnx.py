"""Layers and models under ONNX Runtime."""

import json

import onnxruntime
import pytest
import torch

import attn_vlad as av
from attn_vlad.layers import GeM
from attn_vlad.models import exporting

from .cases import LAYERS, perturb
from .photos import frame

EVERY_LAYER = LAYERS | {
    "gem": lambda dim, _: GeM(dim),
    "d-major": lambda dim, k: av.AttnVLAD(dim, k, order="d_major"),
    "burstiness": lambda dim, k: av.NetVLAD(dim, k, burstiness=True),
}


def check(path, module, *inputs):
    session = onnxruntime.InferenceSession(path)
    (found,) = session.run(None, {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)})
    torch.testing.assert_close(torch.from_numpy(found), module(*inputs), atol=5e-5, rtol=0)
    return session


@pytest.mark.parametrize("masked", [False, True], ids=["plain", "masked"])
@pytest.mark.parametrize("name", EVERY_LAYER)
def test_plain_onnx_export_of_a_layer_runs_at_other_sizes(name, masked, tmp_path):
    def inputs(*sizes):
        x, mask = torch.randn(sizes[0], 6, *sizes[1:]), torch.rand(sizes) > 0.3
        mask[1:2] = False
        return (x.masked_fill(~mask[:, None], torch.nan), mask) if masked else (x,)

    layer = perturb(EVERY_LAYER[name](6, 4)).eval()
    axes = [{0: "batch", 2: "height", 3: "width"}, {0: "batch", 1: "height", 2: "width"}][: 1 + masked]
    torch.onnx.export(layer, inputs(2, 3, 4), tmp_path / "layer.onnx", dynamic_shapes=axes, verbose=False)
    for sizes in ((1, 1, 1), (3, 9, 5)):
        check(tmp_path / "layer.onnx", layer, *inputs(*sizes))


def fitted(name, **options):
    model = av.create_model(name, pretrained=False, num_clusters=3, **options)
    return model.init_from_data(torch.randn(8, 3, *model.preprocessing.size), sharpness=0.2).eval()


MODELS = {
    "cnn": lambda: fitted("five_conv", features=2).fit_whitening(torch.randn(8, 3, 32, 32), 4),
    "vit": lambda: fitted("test_vit", features="value:1", image_size=64, non_local="softmax", num_classes=3),
    "multi-scale": lambda: fitted(av.MultiScale("five_conv", pretrained=False)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_one_file_that_takes_any_size(name, tmp_path):
    av.export_onnx(model := MODELS[name](), tmp_path / "model.onnx")
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    for shape in ((1, 3, 64, 64), (3, 3, 80, 208), (1, 3, 256, 96)):
        session = check(tmp_path / "model.onnx", model, torch.randn(shape))
    stored = json.loads(session.get_modelmeta().custom_metadata_map["attn_vlad.preprocessing"])
    assert av.Preprocessing(**stored) == model.preprocessing


def test_clips_with_a_mask_and_tokens(tmp_path):
    av.export_onnx(model := fitted("five_conv", features=2), tmp_path / "clips.onnx", clips=True, mask=True)
    check(tmp_path / "clips.onnx", model, torch.randn(1, 3, 5, 40, 24), torch.arange(5)[None] < 3)
    layer = av.GhostVLAD(6, 4, layout="channels_last").init_from_data(torch.randn(2, 50, 6))
    av.export_onnx(layer, tmp_path / "tokens.onnx", mask=True)
    check(tmp_path / "tokens.onnx", layer, torch.randn(1, 11, 6), torch.rand(1, 11) > 0.5)


def test_a_combined_model_exports_at_its_own_size(tmp_path):
    model = av.combine_models([fitted("five_conv", features=2, image_size=size) for size in (32, 64)])
    av.export_onnx(model, tmp_path / "model.onnx")
    check(tmp_path / "model.onnx", model, av.read_photo(frame(0), model.preprocessing))


def test_a_video_backbone_exports_with_a_mask_for_any_length(tmp_path):
    clips = torch.rand(8, 3, 30, 28, 28)
    model = av.create_model(av.StackedISA(18, 8, (8, 4), 0.2).fit(clips, steps=2), "action_vlad", num_clusters=2)
    av.export_onnx(model.init_from_data(clips, sharpness=0.1), tmp_path / "model.onnx", mask=True)
    check(tmp_path / "model.onnx", model, torch.rand(1, 3, 41, 20, 36), torch.arange(41)[None] < 33)


def test_an_export_that_would_be_wrong_leaves_the_old_file(tmp_path, monkeypatch):
    (path := tmp_path / "layer.onnx").write_text("old")
    with pytest.raises(ValueError, match="random"):
        av.export_onnx(layer := av.NetVLAD(6, 4), path)
    monkeypatch.setattr(exporting, "_TOLERANCE", -1)
    with pytest.raises(ValueError, match="differs"):
        av.export_onnx(perturb(layer), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("even_only", [False, True])
def test_a_graph_that_takes_only_some_sizes_says_so(even_only, tmp_path, caplog):
    model = fitted("five_conv", features=0)
    if even_only:
        model.backbone.register_forward_pre_hook(
            lambda _, x: x[0].unflatten(2, (-1, 2)).sum(3) if x[0].shape[2] % 2 == 0 else x
        )
    av.export_onnx(model, tmp_path / "model.onnx")
    assert ("multiples of 32" in caplog.text) == even_only
