"""Pooling put into timm and torchvision models, and models on disk."""

import json
from unittest import mock

import pytest
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import normalize

import attn_vlad as av
from attn_vlad.backbones import Backbone, Preprocessing, UnsupportedModelError
from attn_vlad.models import saving


def small(name="test_resnet", **options):
    return av.create_model(name, pretrained=False, **{"num_clusters": 4, "image_size": 64} | options)


NETWORKS = {
    # The network, and the shape of its local descriptors for one input.
    "resnet": (lambda: timm.create_model("test_resnet"), (5, 5, 96)),
    "convnext": (lambda: timm.create_model("test_convnext"), (5, 5, 64)),
    "efficientnet": (lambda: timm.create_model("test_efficientnet"), (5, 5, 256)),
    "mobilenet": (lambda: timm.create_model("mobilenetv3_small_050"), (7, 7, 288)),
    "vit": (lambda: timm.create_model("test_vit", img_size=64, in_chans=1, global_pool="avg"), (4, 4, 64)),
    "distilled": (lambda: timm.create_model("deit_tiny_distilled_patch16_224", img_size=32), (2, 2, 192)),
    "swin": (lambda: timm.create_model("swin_tiny_patch4_window7_224"), (7, 7, 768)),
    "pit": (lambda: timm.create_model("pit_ti_224"), (7, 7, 256)),
    "crossvit": (lambda: timm.create_model("crossvit_tiny_240"), (14, 14, 192)),
    "tv-resnet": (lambda: torchvision.models.resnet18(num_classes=5), (7, 7, 512)),
    "tv-shufflenet": (torchvision.models.shufflenet_v2_x0_5, (7, 7, 1024)),
    "tv-googlenet": (lambda: torchvision.models.googlenet(init_weights=False, transform_input=True), (7, 7, 1024)),
    "tv-swin": (torchvision.models.swin_t, (7, 7, 768)),
    "tv-video": (torchvision.models.video.r3d_18, (2, 7, 7, 512)),
}


@pytest.mark.filterwarnings("error:this backbone differs")
@pytest.mark.parametrize("name", NETWORKS)
def test_replace_pooling_uses_every_parameter_and_saves(name, tmp_path):
    build, shape = NETWORKS[name]
    network = build()
    keys = list(network.state_dict())
    model = av.replace_pooling(network, num_clusters=2, num_classes=3)
    assert list(network.state_dict()) == keys
    x = model.backbone.example()
    features, _ = model.local_features(x)
    assert features.shape[1:] == shape
    model.classify_features(features)[0, 0].backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []
    model.eval().save_pretrained(tmp_path)
    with torch.no_grad():
        torch.testing.assert_close(av.load_model(tmp_path)(x), model(x))


@pytest.mark.parametrize("name", ["densenet121", "mobilenet_v2", "squeezenet1_1"])
@torch.no_grad()
def test_torchvision_models_that_pool_inside_forward_give_what_their_classifier_reads(name):
    network, x = torchvision.models.get_model(name).eval(), torch.randn(1, 3, 64, 64)
    model = av.replace_pooling(network, "avg")
    assert model.num_classes == 1000
    features = model.backbone(x)
    logits = network.classifier(features if name == "squeezenet1_1" else features.mean((2, 3)))
    torch.testing.assert_close(logits.flatten(1), network(x))


def test_a_torchvision_vit_loses_its_class_token():
    network = torchvision.models.VisionTransformer(32, 8, 1, 2, 16, 32)
    assert av.replace_pooling(network).local_features(torch.randn(2, 3, 32, 32))[0].shape == (2, 16, 16)


class CustomResNet(torchvision.models.ResNet):
    def __init__(self):
        super().__init__(torchvision.models.resnet.BasicBlock, [1] * 4)


def class_token_only():
    network = timm.create_model("test_vit")
    network.forward_features = lambda x: torch.zeros(len(x), 1, 64)
    network.forward_intermediates = None
    return network


@pytest.mark.parametrize(
    ("build", "name"), [(CustomResNet, "CustomResNet"), (nn.Identity, "Identity"), (class_token_only, "test_vit")]
)
def test_a_model_that_cannot_be_handled_is_refused_by_name(build, name):
    with pytest.raises(UnsupportedModelError, match=name):
        av.replace_pooling(build())


@pytest.mark.parametrize(("facet", "third", "block"), [("value", 2, -1), ("key:2", 1, 2), ("query:-2", 0, -2)])
def test_facets_equal_the_attention_s_own(facet, third, block):
    network, x = timm.create_model("test_vit", reg_tokens=2).eval(), torch.randn(2, 3, 160, 160)
    model, captured = av.replace_pooling(network, features=facet), []
    network.blocks[block].attn.qkv.register_forward_hook(lambda _, __, output: captured.append(output))
    network(x)
    torch.testing.assert_close(model.local_features(x)[0].flatten(1, 2), captured[0].chunk(3, 2)[third][:, 3:])


def test_a_stage_by_name_or_number():
    network, x = timm.create_model("resnet18").eval(), torch.randn(1, 3, 64, 64)
    expected = network.forward_intermediates(x, intermediates_only=True)[3]
    for features in ("layer3", -2, 3):
        model = av.replace_pooling(network, features=features)
        assert not any("layer4" in name for name in model.state_dict())
        torch.testing.assert_close(model.backbone(x), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "resnet81"}, "similar.*resnet18"),
        ({"pool": "max"}, "attn_vlad"),
        ({"features": "layer9"}, "layer4"),
        ({"features": "value"}, "not a plain ViT"),
        ({"name": "test_vit", "features": "value:6"}, "block from -6 to 5"),
        ({"reduce_dim": 999}, "at most.*96"),
        ({"image_size": 0}, "positive"),
        ({"name": "alexnet", "image_size": 24}, "too small"),
        ({"name": __file__}, "attn-vlad import"),
        ({"name": "five_conv", "features": "logits"}, "no classifier"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        small(**options)


def test_only_a_classifier_reduces_by_default_and_by_pca():
    assert small("test_efficientnet").reduce is None
    model, images = small("test_efficientnet", num_classes=5), torch.randn(40, 3, 64, 64)
    model.init_from_data([(images, torch.zeros(40))])
    assert model.training
    assert not model.pool.needs_fitting
    torch.testing.assert_close(model.reduce.weight @ model.reduce.weight.T, torch.eye(128), atol=1e-4, rtol=0)


def test_init_from_data_leaves_pretrained_batch_norms_alone(photos):
    model = av.create_model("resnet18", num_clusters=4)
    before = {name: value.clone() for name, value in model.backbone.state_dict().items()}
    model.init_from_data(model.preprocessing.normalize(photos))
    torch.testing.assert_close(model.backbone.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("pool", av.list_pools())
@pytest.mark.parametrize("training", [False, True])
def test_a_padded_clip_equals_the_clip_alone(pool, training):
    model, clip = small(pool=pool).train(training), torch.randn(1, 3, 4, 64, 64)
    for part in model.pool.modules():
        if isinstance(part, torch.nn.Dropout):
            part.eval()
    alone = model(clip[:, :, :2])
    clip[:, :, 2:] = torch.nan
    torch.testing.assert_close(model(clip, torch.tensor([[True, True, False, False]])), alone)
    torch.testing.assert_close(alone.norm(), torch.tensor(1.0))


def test_netvlad_averages_frames_where_actionvlad_pools_them_at_once():
    clip, netvlad, action = torch.randn(1, 3, 4, 64, 64), small(pool="netvlad").eval(), small(pool="action_vlad").eval()
    frames = clip[0].transpose(0, 1)
    torch.testing.assert_close(netvlad(clip), normalize(netvlad(frames).sum(0, keepdim=True)))
    torch.testing.assert_close(action(clip), action.pool(action.local_features(frames)[0][None]))


@pytest.mark.parametrize("pool", av.list_pools())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_saved_model_comes_back_whole_and_offline(pool, dtype, tmp_path):
    images = torch.randn(12, 3, 48, 80)
    model = small("test_vit", pool=pool, features="value:3", reduce_dim=16).eval().init_from_data(images)
    model.whitening = av.Whitening.fit(model(images), 5)
    model.to(dtype).to(memory_format=torch.channels_last).save_pretrained(tmp_path)
    with mock.patch("timm.models._builder.load_pretrained", side_effect=AssertionError):
        loaded = av.load_model(tmp_path)
    assert saving.model_config(loaded) == saving.model_config(model)
    torch.testing.assert_close(
        loaded(images.to(dtype)), model(images.to(dtype)), atol=2e-2 if dtype == torch.bfloat16 else 1e-5, rtol=0
    )
    assert all(parameter.requires_grad for parameter in loaded.parameters())


def test_a_model_built_or_loaded_in_inference_mode_keeps_its_parameters(tmp_path):
    with torch.inference_mode():
        small().save_pretrained(tmp_path)
        assert len(list(av.load_model(tmp_path).parameters())) == len(list(small().parameters())) > 20


def test_a_vit_that_drops_patches_trains():
    model = small("test_vit", backbone_options={"patch_drop_rate": 0.5})
    assert model.local_features(torch.randn(2, 3, 64, 64))[0].shape == (2, 8, 64)


def test_init_from_data_never_leaves_batch_norm_a_lone_image():
    assert not small().init_from_data(torch.randn(33, 3, 32, 32)).pool.needs_fitting


def test_a_hub_name_downloads_the_two_files(tmp_path):
    small().save_pretrained(tmp_path)
    with mock.patch("huggingface_hub.snapshot_download", return_value=str(tmp_path)) as download:
        assert av.load_model("someone/model").pool.num_clusters == 4
        with pytest.raises(FileNotFoundError, match="no model folder"):
            av.load_model(str(tmp_path / "typo"))
    download.assert_called_once_with("someone/model", allow_patterns=["config.json", "model.safetensors"])


def test_a_customised_backbone_is_saved_and_loads_with_its_network(tmp_path):
    network, x = timm.create_model("test_resnet", output_stride=16), torch.randn(1, 3, 64, 64)
    model = av.replace_pooling(network, num_clusters=2).eval()
    with pytest.warns(UserWarning, match="network="):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="network="):
        av.load_model(tmp_path)
    torch.testing.assert_close(av.load_model(tmp_path, network=network)(x), model(x))


def _edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _rename_key(folder):
    tensors = {
        key.replace("centroids", "centres"): value.clone()
        for key, value in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_rename_key, r"(?s)Missing.*pool.centroids.*Unexpected.*pool.centres"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"12345678"), "damaged"),
        (lambda folder: (folder / "config.json").write_text("{"), "damaged"),
        (lambda folder: _edit_config(folder, pool={}), "damaged"),
        (lambda folder: _edit_config(folder, version=99), "upgrade"),
        (lambda folder: _edit_config(folder, format="other"), "not written by attn_vlad"),
    ],
)
def test_a_damaged_or_foreign_folder_is_refused(damage, message, tmp_path):
    small().save_pretrained(tmp_path)
    damage(tmp_path)
    with pytest.raises(ValueError, match=message):
        av.load_model(tmp_path)


def test_saving_spares_another_program_s_config(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FileExistsError):
        small().save_pretrained(tmp_path)
    assert (tmp_path / "config.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("photo", "size"),
    [((540, 960), (224, 392)), ((960, 540), (392, 224)), ((1, 1), (294, 294)), ((10, 9000), (98, 896))],
)
def test_the_area_rule_keeps_the_aspect_ratio(photo, size):
    assert Preprocessing((0,), (1,), (296, 296), multiple=14).size_for(*photo) == size


@given(st.integers(1, 40), st.integers(1, 40))
def test_a_video_backbone_s_frame_counts_if_any_of_its_inputs_does(frames, length):
    mask = torch.rand(3, frames) > 0.7
    assert torch.equal(Backbone().frame_mask(mask, length), nn.functional.adaptive_max_pool1d(mask.float(), length) > 0)


def test_a_shared_backbone_takes_another_size_only_if_it_can():
    first = small()
    second = av.create_model(first.backbone, image_size=96)
    assert (first.preprocessing.size, second.preprocessing.size) == ((64, 64), (96, 96))
    assert next(first.parameters()) is next(second.parameters())
    with pytest.raises(ValueError, match="alone"):
        av.create_model(
            av.replace_pooling(timm.create_model("test_vit", dynamic_img_size=False)).backbone, image_size=96
        )
