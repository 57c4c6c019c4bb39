"""Pools and backbones from outside the package."""

import copy
import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import attn_vlad as av

from .photos import frame, tiny_model, write_photos
from .test_docs import PAGES, ROOT


def small(pool, **options):
    return av.create_model("test_resnet", pool, pretrained=False, image_size=64, **options).eval()


@pytest.mark.slow
def test_the_docs_pool_trains_saves_reloads_indexes_and_exports_from_the_command_line(tmp_path):
    (tmp_path / "my_package.py").write_text(PAGES["extending.md"][0], "utf-8")
    (record := tmp_path / "my_package-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: my_package\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[attn_vlad.pools]\nattentive = my_package:AttentivePool\n")
    for split in ("train", "val"):
        for label in range(2):
            write_photos(tmp_path / "data" / split / str(label), range(4 * label, 4 * label + 4))

    def run(*arguments, installed=True):
        environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}" if installed else str(ROOT)}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=environment, cwd=tmp_path / "data", capture_output=True, text=True)

    model, query = tmp_path / "run/model", tmp_path / "data/val/1/005.png"
    options = "--pool attentive --backbone test_vit --no-pretrained --image-size 32 --batch-size 4 --workers 0"
    for arguments in (
        [
            ROOT / "examples/train_imagenet.py",
            "--data",
            ".",
            "--output",
            tmp_path / "run",
            *options.split(),
            "--epochs",
            1,
        ],
        ["-m", "attn_vlad", "export", model, "-o", tmp_path / "model.onnx"],
        ["-m", "attn_vlad", "index", "train", "-o", tmp_path / "index", "--model", model],
        ["-m", "attn_vlad", "search", tmp_path / "index", query, "--json", "--report", tmp_path / "report.html"],
    ):
        result = run(*arguments)
        assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["results"][0]["path"].endswith("005.png")
    assert json.loads((model / "config.json").read_bytes())["pool"]["name"] == "attentive"
    refused = run("-m", "attn_vlad", "search", tmp_path / "index", query, installed=False)
    assert "the pool 'attentive' is not registered" in refused.stderr
    assert "Traceback" not in refused.stderr
    assert "damaged" not in refused.stderr
    (tmp_path / "my_package.py").write_text("import a_missing_library")
    *_, last_line = run("-m", "attn_vlad", "predict", model, query).stderr.splitlines()
    assert "comes from my_package:AttentivePool, which failed to import" in last_line
    assert "damaged" not in last_line


class Tempered(av.NetVLAD):
    def __init__(self, dim, temperature=1.0, **options):
        super().__init__(dim, bias=False, **options)
        self.temperature = temperature

    def forward(self, x, mask=None):
        return super().forward(x + self.temperature, mask)


class Forwarding(av.NetVLAD):
    def __init__(self, *arguments, shift=0.5, **options):
        super().__init__(*arguments, **options)
        self.shift = shift


@pytest.mark.parametrize("given", ["name", "class", "instance"])
def test_a_subclass_of_netvlad_is_saved_with_its_own_options(given, tmp_path):
    av.register_pool("tempered")(Tempered)
    options = {"num_clusters": 3, "temperature": 2.0}
    if given == "instance":
        model = small(Tempered(96, **options))
    else:
        model = small("tempered" if given == "name" else Tempered, **options)
    images = torch.randn(4, 3, 64, 64)
    model.init_from_data(images).save_pretrained(tmp_path)
    loaded = av.load_model(tmp_path)
    assert (type(loaded.pool), loaded.pool.temperature, loaded.pool.num_clusters) == (Tempered, 2.0, 3)
    assert torch.equal(loaded(images), model(images))


def test_arguments_that_are_passed_on_by_position_are_recorded():
    pool = Forwarding(8, 5, eps=1e-3)
    for twin in (pool, copy.deepcopy(pool), pickle.loads(pickle.dumps(pool))):
        assert twin.options == {"num_clusters": 5, "shift": 0.5, "eps": 1e-3}


def test_a_pool_that_loading_would_not_give_back_is_not_saved(tmp_path):
    with pytest.raises(TypeError, match=r"Tempered.*register_pool"):
        small(Tempered).save_pretrained(tmp_path)
    av.register_pool("tempered")(Tempered)
    with pytest.raises(TypeError, match="JSON"):
        small(Tempered, temperature={1, 2}).save_pretrained(tmp_path)
    grown = small("netvlad")
    grown.pool.extra = nn.Linear(1, 1)
    with pytest.raises(ValueError, match=r"extra\.weight"):
        grown.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_registering_refuses_what_is_no_pool_and_a_name_that_is_taken():
    with pytest.raises(TypeError, match=r"subclass of av\.Pooling"):
        av.register_pool("linear")(nn.Linear)
    with pytest.raises(ValueError, match=r"taken by .*NetVLAD"):
        av.register_pool("netvlad")(Tempered)
    with pytest.raises(TypeError, match="expected a name"):
        av.register_pool(Tempered)
    with pytest.raises(ValueError, match="not an instance"):
        small(av.NetVLAD(96), num_clusters=3)


def test_a_name_in_a_config_imports_nothing(tmp_path):
    small("avg").save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"avg"', '"this:s"'))
    with pytest.raises(ValueError, match="the pool 'this:s' is not registered"):
        av.load_model(tmp_path)
    assert "this" not in sys.modules


class Shifted(av.Pooling):
    """Fitted through `fit`."""

    def __init__(self, dim):
        super().__init__(dim)
        self.mean, self.out_features = nn.Parameter(torch.zeros(dim)), dim

    def fit(self, sample, *, seed, sharpness):
        self.mean.copy_(sample.mean(0))

    def forward(self, x, mask=None):
        return (x - self.mean).relu().flatten(1, -2).mean(1)


def test_the_index_fits_a_pool_of_ones_own(tmp_path):
    av.register_pool("shifted")(Shifted)
    index = av.Index.create(tmp_path / "index", tiny_model(pool="shifted"))
    index.add([frame(seed) for seed in range(6)], ids=list("abcdef"))
    assert index.model.pool.mean.any()
    assert av.Index.open(tmp_path / "index").search(frame(3), k=1)[0].id == "d"


class Token(av.Pooling):
    takes_class_token = True

    def __init__(self, dim):
        super().__init__(dim)
        self.out_features = 2 * dim

    def forward(self, x, mask=None, class_token=None):
        mean = x.flatten(1, -2).mean(1)
        return torch.cat([mean, torch.zeros_like(mean) if class_token is None else class_token], 1)


def test_a_pool_gets_the_class_token_and_the_patches_alone(tmp_path):
    av.register_pool("token")(Token)
    model, images = tiny_model(pool="token", features=None), torch.randn(3, 3, 48, 80)
    tokens = model.backbone.network.forward_features(images)
    expected = torch.cat([tokens[:, 1:].mean(1), tokens[:, 0]], 1)
    torch.testing.assert_close(model(images), nn.functional.normalize(expected))
    clip = model(images.transpose(0, 1)[None], torch.tensor([[1, 1, 0]]))
    assert torch.cosine_similarity(clip[0, 64:], tokens[:2, 0].mean(0), 0) > 0.99999
    assert not small("token")(images)[:, 96:].any()

    photos = write_photos(tmp_path / "photos", range(4))
    index = av.Index.create(tmp_path / "index", model)
    index.add(photos)
    assert index.search(photos / "002.png", k=1)[0].path.name == "002.png"
    own = model(av.read_photo(photos / "002.png", model.preprocessing))
    assert torch.cosine_similarity(torch.as_tensor(index.describe(photos / "002.png"))[None], own) > 0.999


@pytest.mark.parametrize("layout", ["auto", "channels_first", "channels_last"])
@pytest.mark.parametrize("as_high_as_d", [False, True])
def test_a_model_built_by_hand_reads_its_features_rightly(layout, as_high_as_d):
    backbone = av.create_model("test_resnet", pretrained=False, features="layer1").backbone.eval()
    side = backbone.dim * 4 if as_high_as_d else 64
    images = torch.randn(2, 3, side, side)
    model = av.Model(backbone, av.NetVLAD(backbone.dim, 4, layout=layout)).init_from_data(images)
    on_maps = av.NetVLAD(backbone.dim, 4)
    on_maps.load_state_dict(model.pool.state_dict())
    torch.testing.assert_close(model(images), on_maps(backbone(images)))


class Patches(av.Backbone):
    def __init__(self, width=8, pretrained=True):
        super().__init__()
        self.embed, self.was_pretrained = nn.Conv2d(3, width, 16, stride=16), pretrained

    def forward(self, images):
        return self.embed(images)


class Colours(av.Backbone):
    def forward(self, images):
        return nn.functional.avg_pool2d(images, 8).flatten(2).transpose(1, 2)


@pytest.mark.parametrize("given", ["name", "class", "instance", "without weights"])
def test_a_backbone_of_ones_own_saves_loads_and_indexes(given, tmp_path):
    av.register_backbone("patches")(Patches)
    av.register_backbone("colours")(Colours)
    sources = {"name": "patches", "class": Patches, "instance": Patches(12), "without weights": "colours"}
    options = {"backbone_options": {"width": 12}} if given in ("name", "class") else {}
    model, images = av.create_model(sources[given], "netvlad", num_clusters=3, **options), torch.randn(4, 3, 64, 96)
    model.init_from_data(images).save_pretrained(tmp_path / "model")
    loaded = av.load_model(tmp_path / "model")
    assert torch.equal(loaded(images), model(images))
    assert not getattr(loaded.backbone, "was_pretrained", False)
    index = av.Index.create(tmp_path / "index", tmp_path / "model")
    index.add([frame(seed) for seed in range(4)], ids=list("abcd"))
    assert index.search(frame(2), k=1)[0].id == "c"


def test_a_backbone_that_loading_would_not_give_back_is_not_saved(tmp_path):
    with pytest.raises(TypeError, match=r"Patches.*register_backbone"):
        av.create_model(Patches, "avg").save_pretrained(tmp_path)
    av.register_backbone("patches")(Patches)
    model = av.create_model(Patches, "avg")
    model.backbone.embed.stride = (8, 8)
    with pytest.raises(ValueError, match="another network"):
        model.save_pretrained(tmp_path)


def _train(layer):
    layer(torch.randn(2, 9, 8))[:, 0].sum().backward()
    torch.optim.Adam(layer.parameters()).step()


@pytest.mark.parametrize(
    ("change", "still_needs"),
    [
        (lambda layer: layer.half().bfloat16().float(), True),
        (lambda layer: layer(torch.randn(1, 3, 8)).sum().backward(), True),
        (lambda layer: layer.init_from_data(torch.randn(2, 30, 8)).reset_parameters(), True),
        (lambda layer: layer.init_from_data(torch.randn(2, 30, 8)), False),
        (_train, False),
        (lambda layer: layer.centroids.data.copy_(torch.eye(4, 8)), False),
        (lambda layer: layer.load_state_dict(av.AttnVLAD(8, 4).state_dict()), False),
        (lambda layer: setattr(layer, "needs_fitting", False), False),
    ],
)
def test_a_layer_needs_fitting_until_it_has_other_weights(change, still_needs):
    layer = av.AttnVLAD(8, 4)
    change(layer)
    assert layer.needs_fitting == copy.deepcopy(layer).needs_fitting == still_needs


@pytest.mark.parametrize("pool", ["netvlad", "avg"])
@pytest.mark.parametrize("state", ["new", "fitted", "declared fitted"])
@pytest.mark.parametrize("released", [False, True])
def test_whether_a_model_needs_fitting_is_saved(pool, state, released, tmp_path):
    model = small(pool, reduce_dim=8, num_clusters=2, num_classes=2)
    model.class_names = ["cat", "Straße"]
    if state == "fitted":
        model.init_from_data(torch.randn(8, 3, 64, 64))
    elif state == "declared fitted":
        model.pool.needs_fitting = model.reduce.needs_fitting = False
    model.save_pretrained(tmp_path)
    if released:  # Its configs have neither key.
        config = json.loads((tmp_path / "config.json").read_bytes())
        del config["needs_fitting"], config["class_names"]
        (tmp_path / "config.json").write_text(json.dumps(config))
    loaded = av.load_model(tmp_path)
    assert loaded.needs_fitting == (state == "new" or (released and state == "declared fitted"))
    assert loaded.head.needs_fitting == (state != "fitted")
    assert loaded.class_names == (None if released else model.class_names)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_a_pool_s_annotations_may_name_what_is_not_defined_yet():
    class Distilled(av.NetVLAD):
        def __init__(self, dim: int, teacher: Distilled | None = None, **options):  # noqa: F821
            super().__init__(dim, **options)

    pool = small(Distilled, num_clusters=3).pool
    assert (pool.num_clusters, pool.arguments["teacher"]) == (3, None)
