"""What each stage of a training run computes and moves."""

from functools import partial

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torchvision.models import VisionTransformer

import attn_vlad as av
from attn_vlad.training import Classification, MetricLearning, Recipe, optimizers, rates, stages, train

from .runs import Pixels, interrupted, stored_model, tiny_run, tiny_vit


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, None])
@pytest.mark.parametrize("cached", [False, True])
def test_the_pool_gets_features_in_the_autocast_dtype(dtype, cached, monkeypatch):
    monkeypatch.setattr(stages, "precision", lambda *_: dtype)
    model = av.create_model("test_vit", "netvlad", pretrained=False, num_clusters=4, image_size=32)
    model.backbone.register_forward_hook(lambda _, __, output: output.float())  # As a LayerNorm does on CUDA.
    seen = []
    model.pool.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].dtype))
    x = torch.randn(2, 2, 2, 64) if cached else torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    stages.Stage(model, Recipe(), frozen=False)(x, None)[:, 0].sum().backward()
    assert seen == [dtype or torch.float32]
    assert model.pool.centroids.grad.isfinite().all()


def moved(model, **settings):
    """The names of the parameters that a run changes, beyond its initialisation."""
    tiny_run(model, frozen_epochs=1, epochs=0, pool_lr=0, gate_lr=0, head_lr=0, backbone_lr=0)
    before = {name: value.clone() for name, value in model.named_parameters()}
    tiny_run(model, **settings)
    return {name for name, value in model.named_parameters() if not torch.equal(value, before[name])}


def named(model, *prefixes):
    return {name for name, _ in model.named_parameters() if name.startswith(prefixes)}


GATES = ("pool.spatial.", "pool.channel.", "pool.branches.")


def test_a_run_learns_in_either_stage():
    assert tiny_run(tiny_vit(), frozen_epochs=8, epochs=0)["top-1"] == 100
    unmoved = {"frozen_epochs": 0, "epochs": 20, "pool_lr": 0, "gate_lr": 0, "head_lr": 0}
    assert tiny_run(tiny_vit("avg"), backbone_lr=0, **unmoved)["top-1"] < 70
    assert tiny_run(tiny_vit("avg"), backbone_lr=1e-2, **unmoved)["top-1"] == 100


def test_the_frozen_stage_moves_all_but_the_backbone_and_fine_tuning_all():
    model = stored_model()
    assert moved(model, epochs=0, cache_gb=0) == named(model, "reduce.", "pool.", "head.")
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert moved(model := stored_model()) == named(model, "")


@pytest.mark.parametrize("rate", ["backbone_lr", "pool_lr", "gate_lr", "head_lr"])
def test_each_rate_moves_its_own_parameters_alone(rate):
    model = stored_model()
    for gate in named(model, *GATES):
        torch.nn.init.normal_(model.get_parameter(gate), std=0.3)  # Their last layers start at 0.
    expected = {
        "backbone_lr": named(model, "backbone."),
        "pool_lr": named(model, "reduce.", "pool.") - named(model, *GATES),
        "gate_lr": named(model, *GATES),
        "head_lr": named(model, "head."),
    }
    assert moved(model, **dict.fromkeys(expected, 0) | {rate: 1e-2}) == expected[rate]


def test_what_the_user_froze_stays_frozen():
    model = tiny_vit()
    model.backbone.network.patch_embed.requires_grad_(False)
    assert moved(model) == named(model, "") - named(model, "backbone.network.patch_embed.")
    assert not model.backbone.network.patch_embed.proj.weight.requires_grad


def test_only_the_last_blocks_train():
    model = tiny_vit("avg")
    last = (f"backbone.network.{name}." for name in ("blocks.1", "blocks.2", "norm"))
    assert moved(model, last_blocks=2) == named(model, "head.", *last)


@pytest.mark.parametrize(
    ("name", "features", "last"),
    [
        ("test_resnet", None, ["layer4.0"]),
        ("resnet18", "layer3", ["layer3.1"]),
        ("test_efficientnet", None, ["blocks.4.0", "conv_head", "bn2"]),
        ("test_vit", "value:2", ["blocks.1", "norm"]),
        ("torchvision/resnet18", "layer2", ["layer2.1"]),
        ("torchvision/mobilenet_v3_small", None, ["features.12"]),
        ("torchvision/shufflenet_v2_x0_5", None, ["conv5"]),
    ],
)
def test_the_last_block_of_other_networks(name, features, last):
    model = av.create_model(name, "avg", pretrained=False, features=features, image_size=32)
    found = rates.parameter_rates(model, Recipe(last_blocks=1, backbone_lr=1))
    assert set(found) == named(model, *(f"backbone.network.{part}." for part in last)) != set()


def test_the_last_block_of_a_torchvision_vit_takes_its_norm_and_no_embedding():
    network = VisionTransformer(8, 4, num_layers=2, num_heads=1, hidden_dim=8, mlp_dim=8)
    model = av.replace_pooling(network, "avg", num_classes=0)
    found = rates.parameter_rates(model, Recipe(last_blocks=1, backbone_lr=1))
    last = (f"backbone.network.encoder.0.{part}." for part in ("layers.encoder_layer_1", "ln"))
    assert set(found) == named(model, *last) != set()


def test_last_blocks_are_refused_where_they_are_unknown():
    with pytest.raises(ValueError, match="needs a timm or torchvision backbone"):
        tiny_run(av.create_model("five_conv", "avg", 3, False), last_blocks=1)


@pytest.mark.parametrize(("epochs", "freeze", "changes"), [(0, False, False), (1, True, False), (1, False, True)])
def test_batch_statistics_change_only_where_they_should(epochs, freeze, changes):
    model = av.create_model("test_resnet", "avg", 3, False)
    norm = model.backbone.network.bn1
    tiny_run(model, epochs=0, cache_gb=0)  # Initialisation gives new batch norms their first statistics.
    before = norm.running_mean.clone()
    tiny_run(model, epochs=epochs, freeze_batch_norm=freeze, cache_gb=0)
    assert torch.equal(before, norm.running_mean) != changes


def test_weight_decay_is_on_the_matrices_of_the_backbone_and_the_head():
    model = stored_model()
    found = rates.parameter_rates(model, Recipe(weight_decay=0.25, backbone_lr=1, pool_lr=1, head_lr=1))
    groups = optimizers.create_optimizer(model, found).param_groups
    decay = {id(parameter): group["weight_decay"] for group in groups for parameter in group["params"]}
    for name in ("backbone.network.blocks.0.mlp.fc1.weight", "head.weight"):
        assert decay[id(model.get_parameter(name))] == 0.25
    for name in (
        "backbone.network.norm.weight",
        "backbone.network.pos_embed",
        "head.bias",
        *named(model, "pool.", "reduce."),
    ):
        assert decay[id(model.get_parameter(name))] == 0


class Projected(av.Pooling):
    def __init__(self, dim):
        super().__init__(dim)
        self.out_features, self.offset = 5, torch.nn.Parameter(torch.ones(1, dim))
        self.projection, self.gate = torch.nn.Linear(dim, 5), torch.nn.Linear(dim, 1)

    def forward(self, x, mask=None):
        return (self.projection(x - self.offset) * self.gate(x).sigmoid()).flatten(1, -2).mean(1)

    def parameter_roles(self):
        return super().parameter_roles() | {"gate.weight": "gate", "gate.bias": "gate"}


def test_a_pool_of_the_user_s_own_trains_by_its_roles():
    model = tiny_vit(Projected)
    found = rates.parameter_rates(model, Recipe(backbone_lr=1, pool_lr=2, gate_lr=3, head_lr=4, weight_decay=0.5))
    names = ("offset", "projection.weight", "projection.bias", "gate.weight")
    assert [found[f"pool.{name}"] for name in names] == [(2, 0), (2, 0.5), (2, 0), (3, 0)]
    assert tiny_run(model, frozen_epochs=15, epochs=10, backbone_lr=1e-2)["top-1"] == 100


@pytest.mark.parametrize("pool", av.list_pools())
def test_each_registered_pool_is_fitted_trained_and_saved(pool, tmp_path):
    # The classes differ in their mean alone, which a covariance leaves out. Chance is 33.
    least = 80 if pool == "covariance" else 90
    assert tiny_run(tiny_vit(pool), tmp_path, frozen_epochs=4, epochs=8, backbone_lr=1e-2)["top-1"] > least
    assert not av.load_model(tmp_path / "model").needs_fitting


@pytest.mark.parametrize(
    ("name", "pool", "pretrained", "expected"),
    [
        ("test_resnet", "attn_vlad", True, (1e-4, 1e-2, 1e-2)),
        ("test_vit", "attn_vlad", True, (1e-5, 1e-2, 1e-2)),
        ("test_convnext", "avg", True, (1e-5, 1e-2, 1e-2)),
        ("test_resnet", "netvlad", False, (2e-3, 1e-3, 5e-2)),
        ("test_resnet", "avg", False, (2e-3, 1e-3, 1e-2)),
        ("test_resnet", "next_vlad", True, (1e-4, 1e-2, 1e-3)),
        ("test_resnet", "next_vlad", False, (2e-3, 1e-3, 1e-3)),
    ],
)
def test_the_default_rates_are_those_in_the_docs(name, pool, pretrained, expected):
    model = av.create_model(name, pool, pretrained=False, image_size=32)
    recipe = rates.with_default_rates(Recipe(pretrained=pretrained), model, {})
    assert (recipe.backbone_lr, recipe.pool_lr, recipe.head_lr) == expected


@pytest.fixture
def steps():
    """The first group's rate and the gradient's norm at each step of any optimiser."""
    seen = []

    def record(optimizer, *_):
        gradients = [parameter.grad for group in optimizer.param_groups for parameter in group["params"]]
        seen.append((optimizer.param_groups[0]["lr"], float(torch.nn.utils.get_total_norm(gradients))))

    with register_optimizer_step_pre_hook(record):
        yield seen


def test_each_stage_warms_up_and_then_follows_a_cosine(steps):
    tiny_run(tiny_vit("avg"), frozen_epochs=20, epochs=20, head_lr=1e-2, backbone_lr=1e-3)
    assert len(steps) == 120
    for stage, peak in ((steps[:60], 1e-2), (steps[60:], 1e-3)):
        shares = [stage[step][0] / peak for step in (0, 1, 2, 20, 30, 40, 59)]
        assert shares == pytest.approx([1 / 3, 2 / 3, 1, 0.75, 0.5, 0.25, 0], abs=3e-3)


def test_gradients_are_fresh_in_each_step_and_clipped(steps, monkeypatch):
    still = {"frozen_epochs": 3, "epochs": 0, "batch_size": 24, "head_lr": 0}
    tiny_run(tiny_vit("avg"), **still)
    assert [norm for _, norm in steps] == pytest.approx([steps[0][1]] * 3, rel=1e-4)
    monkeypatch.setattr(Classification, "loss", lambda _, outputs, labels: 1e4 * outputs.sum())
    tiny_run(tiny_vit("avg"), **still)
    assert steps[-1][1] == pytest.approx(5)


def test_accumulated_batches_equal_one_large_batch(steps):
    tiny_run(large := tiny_vit("avg"), batch_size=12)
    tiny_run(accumulated := tiny_vit("avg"), batch_size=4, accumulate=3)
    assert len(steps) == 12
    torch.testing.assert_close(steps[6:], steps[:6], atol=0, rtol=1e-4)
    torch.testing.assert_close(accumulated.head.weight, large.head.weight)


def test_each_epoch_augments_each_sample_once_in_a_new_order_and_validation_none():
    training, validation = Pixels(), Pixels(seed=1)
    train(tiny_vit(), Classification(), training, validation, None, Recipe(0, 2, 8, workers=0))
    first, second = training.augmented[:24], training.augmented[24:]
    assert sorted(first) == sorted(second) == list(range(24))
    assert first != second
    assert not validation.augmented


def test_the_metrics_are_of_the_validation_data_without_dropout(monkeypatch):
    validation = Pixels(seed=1)
    validation.labels[:6] = (validation.labels[:6] + 1) % 3
    recipe = Recipe(12, 0, 8, dropout=0.8, mixed_precision=False)
    seen, metrics = [], Classification.metrics
    monkeypatch.setattr(Classification, "metrics", lambda *given: seen.append(given[1]) or metrics(*given))
    model = tiny_vit()
    assert train(model, Classification(), Pixels(), validation, None, recipe)["top-1"] == 75
    torch.testing.assert_close(seen[-1], model(model.preprocessing.normalize(validation.values)), atol=1e-4, rtol=0)


def test_the_moving_average_is_what_is_saved(tmp_path):
    model, history = tiny_vit("avg"), []
    with register_optimizer_step_post_hook(lambda *_: history.append(model.head.weight.detach().clone())):
        tiny_run(model, tmp_path, ema=0.3)
    expected = history[0]
    for weight in history[1:]:
        expected = 0.3 * expected + 0.7 * weight
    assert not torch.allclose(expected, history[-1])
    torch.testing.assert_close(av.load_model(tmp_path / "model").head.weight, expected)


def test_a_compiled_run_goes_through_the_graph_and_ends_alike(monkeypatch):
    runs = []

    def backend(graph, _):
        return lambda *inputs: runs.append(None) or graph(*inputs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    tiny_run(plain := tiny_vit("netvlad"))
    assert not runs
    tiny_run(compiled := tiny_vit("netvlad"), compile=True)
    assert len(runs) == 9
    torch.testing.assert_close(compiled.head.weight, plain.head.weight, atol=1e-4, rtol=0)


def test_a_run_that_ends_lower_than_it_began_says_so(tmp_path, caplog):
    tiny_run(model := tiny_vit(), frozen_epochs=8)
    assert "worse" not in caplog.text
    ruinous = {"frozen_epochs": 8, "backbone_lr": 30.0}
    interrupted(26, tiny_vit(), tmp_path, **ruinous)
    end = tiny_run(tiny_vit(), tmp_path, **ruinous)["top-1"]
    assert f"fine-tuning made the model worse: top-1 fell from 100.00 to {end:.2f}" in caplog.text
    train(model.reset_head(0), MetricLearning(), Pixels(), Pixels(seed=1), None, Recipe(0, 2, 8, backbone_lr=30.0))
    assert "training made the model worse: recall@1 fell from 100.00" in caplog.text
