"""Loading gives the model that was saved, or an error that names the file."""

import http.client
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import timm
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from timm.models._hub import save_for_hf
from torch import nn

import attn_vlad as av
from attn_vlad.data.samples import Features
from attn_vlad.models.saving import model_config
from attn_vlad.training import Classification, Recipe, train

from .photos import frame

STORED = Path(__file__).parent / "stored/1"
FOREIGN = {
    # The architecture, its `model_args`, and changes to the rest of its config.
    "activation": ("test_resnet", {"act_layer": "gelu"}, {}),
    "stride": ("test_resnet", {"output_stride": 16}, {}),
    "grey": ("test_resnet", {"in_chans": 1}, {}),
    "own tag": ("test_resnet", {}, {"tag": "my_weights"}),
    "vit": ("vit_tiny_patch16_224", {"depth": 3, "embed_dim": 24, "num_heads": 4, "img_size": 64}, {}),
}


def small(name="five_conv", **options):
    return av.create_model(name, pretrained=False, **{"num_clusters": 4, "image_size": 64} | options).eval()


def publish(folder, architecture, arguments, changes):
    network = timm.create_model(architecture, **arguments).eval()
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.2)  # A new ResNet's branches are all zero.
    network.pretrained_cfg |= changes
    save_for_hf(network, folder, model_args=arguments, safe_serialization=True)
    return network


@pytest.mark.filterwarnings("error:this backbone differs")
@pytest.mark.parametrize("case", FOREIGN)
@pytest.mark.parametrize("source", ["local-dir", "hf-hub", "multi-scale"])
@torch.no_grad()
def test_a_backbone_from_another_party_s_config_reloads_as_itself_without_it(case, source, tmp_path):
    publish(theirs := tmp_path / "theirs", *FOREIGN[case])
    name = "hf-hub:someone/theirs" if source == "hf-hub" else f"local-dir:{theirs}"
    with mock.patch("timm.models._hub.hf_hub_download", lambda _=None, filename=None, **__: str(theirs / filename)):
        model = av.create_model(av.MultiScale(name) if source == "multi-scale" else name, num_clusters=4).eval()
    shutil.rmtree(theirs)
    model.save_pretrained(tmp_path / "ours")
    loaded, x = av.load_model(tmp_path / "ours"), model.backbone.example()
    torch.testing.assert_close(loaded(x), model(x))
    assert model_config(loaded) == model_config(model)


def test_an_index_describes_with_the_foreign_backbone_that_it_was_given(tmp_path):
    network = publish(tmp_path / "theirs", *FOREIGN["activation"])
    model = av.create_model(f"local-dir:{tmp_path / 'theirs'}", "avg")
    x = av.read_photo(frame(0), model.preprocessing)
    expected = nn.functional.normalize(network.forward_features(x).mean((2, 3)))
    with av.Index.create(tmp_path / "index", model, full_precision=True) as index:
        torch.testing.assert_close(torch.as_tensor(index.describe([frame(0)])), expected)


def test_a_foreign_vit_takes_an_image_size(tmp_path):
    publish(tmp_path, *FOREIGN["vit"])
    assert av.create_model(f"local-dir:{tmp_path}", image_size=96).backbone(torch.zeros(1, 3, 96, 96)).shape[2] == 6


def _with_unit_stride(network):
    network.conv1[0].stride = (1, 1)
    return network


@pytest.mark.parametrize("change", ["edited", "class as option"])
@torch.no_grad()
def test_what_a_config_cannot_hold_loads_only_with_the_same_network(change, tmp_path):
    if change == "edited":
        model, same = small("test_resnet"), _with_unit_stride(timm.create_model("test_resnet"))
        _with_unit_stride(model.backbone.network)
    else:
        model = small("test_resnet", backbone_options={"act_layer": nn.SiLU})
        same = timm.create_model("test_resnet", act_layer=nn.SiLU)
    with pytest.warns(UserWarning, match="network="):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="network="):
        av.load_model(tmp_path)
    with pytest.raises(ValueError, match="computes something else"):
        av.load_model(tmp_path, network=timm.create_model("test_resnet"))
    x = model.backbone.example()
    torch.testing.assert_close(av.load_model(tmp_path, network=same)(x), model(x))


def _zero(path, share):
    content = bytearray(path.read_bytes())
    start = int(share * (len(content) - 4096))
    content[start : start + 4096] = bytes(4096)
    path.write_bytes(content)


@pytest.mark.parametrize("share", [0, 0.3, 0.7, 1])
def test_weights_with_a_zeroed_block_are_named_as_damaged(share, tmp_path):
    small().save_pretrained(tmp_path)
    _zero(tmp_path / "model.safetensors", share)
    with pytest.raises(ValueError, match=r"model.safetensors is damaged"):
        av.load_model(tmp_path)


@pytest.fixture
def run(tmp_path):
    """Trains for an epoch in tmp_path, or resumes there. It has run once."""
    data = Features(torch.randn(8, 2, 2, 256), None, torch.arange(8) % 2)

    def run():
        train(small(num_classes=2), Classification(), data, data, tmp_path, Recipe(frozen_epochs=1, epochs=0))

    run()
    return run


@pytest.mark.parametrize("damage", ["weights", "moments", "epoch", "name"])
def test_a_damaged_checkpoint_is_named(damage, run, tmp_path):
    path = tmp_path / "checkpoint.safetensors"
    if damage in ("weights", "moments"):
        _zero(path, 0.3 if damage == "weights" else 0.99)
    else:
        old, new = (rb"\"epoch\": 1", rb"\"epoch\": 0") if damage == "epoch" else (b"optimizer/head", b"optimizer/tail")
        assert old in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ValueError, match=r"checkpoint.safetensors is damaged"):
        run()


@pytest.mark.parametrize("change", [{"version": "one"}, {"version": "0"}, {"state": "{"}, {"state": "{}"}])
def test_a_checkpoint_without_a_checksum_is_still_checked_for_sense(change, run, tmp_path):
    path = tmp_path / "checkpoint.safetensors"
    with safe_open(path, "pt") as file:
        header = {key: file.metadata()[key] for key in ("format", "version", "state")}
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, header | change)
    with pytest.raises(ValueError, match=r"checkpoint.safetensors is damaged"):
        run()


def _edited(folder, config, keys, value):
    edited = part = json.loads(json.dumps(config))
    for key in keys[:-1]:
        part = part[key]
    part[keys[-1]] = value
    (folder / "config.json").write_text(json.dumps(edited))
    return folder


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        ("backbone.name", "resnet81", "no backbone 'resnet81'"),
        ("backbone.kind", "keras", "kind.*'keras'"),
        ("whitening", -3, "whitening.*-3"),
        ("version", "1", "version as a number such as 1, got '1'"),
        ("version", 0, "version as a number"),
        ("pool.name", "max", "pool 'max' is not registered"),
        ("preprocessing.std", [0, 0, 0], "non-zero std"),
        ("preprocessing.mean", [0.5], "each channel"),
        ("preprocessing.multiple", 0, "multiple"),
        ("preprocessing.use_exif", "false", "use_exif"),
    ],
)
def test_a_wrong_value_in_a_config_is_named(keys, value, message, tmp_path):
    (model := small()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"config.json.*{message}"):
        av.load_model(_edited(tmp_path, model_config(model), keys.split("."), value))


def _places(value, keys=()):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*keys, key)
            yield from _places(inner, (*keys, key))


def test_no_value_in_a_config_ends_in_a_raw_error(tmp_path):
    folder = shutil.copytree(STORED / "index/network", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    for keys in _places(config):
        for value in (-3, None, "text", []):
            try:
                model = av.load_model(_edited(folder, config, keys, value))
            except ValueError as error:
                assert "config.json" in str(error), (keys, value)  # noqa: PT017
            else:
                assert model(av.read_photo(frame(0), model.preprocessing)).isfinite().all(), (keys, value)


@pytest.mark.parametrize(
    ("load", "name", "download"),
    [
        (av.load_model, "someone/model", "huggingface_hub.snapshot_download"),
        (av.create_model, "test_resnet", "timm.models._hub.hf_hub_download"),
        (av.create_model, "hf-hub:someone/model", "timm.models._hub.hf_hub_download"),
        (av.MultiScale, "test_resnet", "timm.models._hub.hf_hub_download"),
        (av.create_model, "torchvision/squeezenet1_1", "torchvision.models._api.load_state_dict_from_url"),
    ],
)
def test_a_download_that_breaks_off_names_the_model(load, name, download):
    broken = mock.patch(download, side_effect=http.client.IncompleteRead(b"", 9))
    with broken, pytest.raises(OSError, match=f"{name.removeprefix('torchvision/')}.*IncompleteRead"):
        load(name)


def test_an_unknown_tag_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"test_resnet.r160_in1k"):
        av.create_model("test_resnet.typo")
