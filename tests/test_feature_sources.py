"""Multi-scale fusion, a classifier's own outputs, and several models as one."""

import pytest
import timm
import torch
import torchvision
from torch.nn.functional import group_norm, interpolate, normalize

import attn_vlad as av

from .cases import perturb
from .photos import tiny_model, write_photos


@pytest.mark.parametrize("name", ["five_conv", "test_resnet", "test_convnext", "test_vit", "test_efficientnet"])
@pytest.mark.parametrize("merge", ["concat", "add"])
def test_a_multi_scale_model_uses_every_parameter_and_saves(name, merge, tmp_path):
    backbone = av.MultiScale(name, (-3, -2), merge, pretrained=False, image_size=64)
    model, x = av.create_model(backbone, num_classes=3, num_clusters=2).eval(), torch.randn(2, 3, 64, 96)
    perturb(backbone.attention, 0.1)
    model(x)[0, 0].backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(av.load_model(tmp_path)(x), model(x))


def test_the_stages_take_the_size_of_the_first_listed_and_attention_starts_as_the_identity():
    backbone, x = av.MultiScale("test_resnet", ["layer3", "layer1"], pretrained=False).eval(), torch.randn(2, 3, 64, 96)
    first, third = backbone.network.forward_intermediates(x, indices=[1, 3], stop_early=True, intermediates_only=True)
    expected = torch.cat([interpolate(group_norm(first, 1), (4, 6), mode="bilinear"), group_norm(third, 1)], 1)
    torch.testing.assert_close(backbone(x), expected)


def test_self_attention_carries_one_position_to_all_others():
    attention = perturb(av.MultiScale("five_conv", [0], pretrained=False).attention, 0.1)
    changed = (x := torch.randn(1, 32, 4, 5)).clone()
    changed[:, :, 0, 0] += 1
    assert (attention(changed) != attention(x)).any(1).all()
    torch.testing.assert_close(attention(x.flip(3)), attention(x).flip(3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("test_resnet", ["layer1", 1]), "each stage once"),
        (("test_resnet", []), "at least 1"),
        (("test_resnet", ["layer9"]), "layer4"),
        (("test_resnet", [1], "max"), "concat"),
        (("r3d_18",), "timm"),
    ],
)
def test_wrong_stages_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        av.MultiScale(*arguments, pretrained=False)


@pytest.mark.filterwarnings("error:this backbone differs")
@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_a_classifier_s_last_two_layers_are_descriptors(library, tmp_path):
    is_timm, x = library == "timm", torch.randn(2, 3, 64, 64)
    network = (
        timm.create_model("mobilenetv3_small_050", num_classes=7)
        if is_timm
        else torchvision.models.mobilenet_v3_small()
    )
    hidden, logits = (
        av.replace_pooling(network.eval(), "avg", num_classes=0, features=f) for f in ("pre_logits", "logits")
    )
    torch.testing.assert_close(logits.backbone(x).flatten(1), network(x))
    last = network.classifier if is_timm else network.classifier[-1]
    torch.testing.assert_close(last(hidden.backbone(x).flatten(1)), network(x))
    for model in (hidden, logits):
        model.save_pretrained(tmp_path)
        torch.testing.assert_close(av.load_model(tmp_path)(x), model(x))


@pytest.fixture
def members():
    vit = tiny_model(image_size=64).init_from_data(torch.randn(4, 3, 64, 64))
    return [vit, av.create_model("test_resnet", "avg", 3, False, features="logits", image_size=32).eval()]


def test_each_member_gets_its_own_size_and_normalisation(members):
    pixels, model = torch.rand(2, 3, 64, 64), av.combine_models(members)
    inputs = (pixels, interpolate(pixels, 32, mode="bilinear", antialias=True))
    parts = [
        member.describe(member.preprocessing.normalize(255 * x)) for member, x in zip(members, inputs, strict=True)
    ]
    torch.testing.assert_close(model(model.preprocessing.normalize(255 * pixels)), normalize(torch.cat(parts, 1)))
    assert members[1].num_classes == 3


def test_a_combined_model_is_reduced_saved_and_indexes_photos(members, tmp_path):
    photos, model = write_photos(tmp_path / "photos", range(12)), av.combine_models(members)
    images = torch.cat([av.read_photo(file, model.preprocessing) for file in av.list_photos([photos])])
    model.fit_whitening(images, 8, shrinkage=1).save_pretrained(tmp_path / "model")
    torch.testing.assert_close(av.load_model(tmp_path / "model")(images), model(images))
    assert model(images).shape == (12, 8)
    best = av.Index.build(photos, tmp_path / "index", tmp_path / "model").search(photos / "005.png")[0]
    assert (best.id, best.score) == ("005.png", pytest.approx(1, abs=0.01))


def test_members_without_a_vocabulary_are_refused(members):
    with pytest.raises(ValueError, match="model 2 has random centroids"):
        av.combine_models([*members, tiny_model()])
