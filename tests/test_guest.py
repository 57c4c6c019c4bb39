"""The layers and models inside other libraries, and under their conventions."""

import peft
import pytest
import timm.optim
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import attn_vlad as av

from .cases import assert_same, perturb, run

MODULES = {
    "spatial": lambda: av.SpatialAttention(8),
    "channel": lambda: av.ChannelAttention(8),
    "non-local": lambda: av.NonLocalCorrelation(8),
    "whitening": lambda: av.Whitening(8, 3),
    "all gates": lambda: av.AttnVLAD(8, 3, "both"),
    "isa": lambda: av.StackedISA(1, 8, (20, 10)),
    "multi-scale": lambda: av.MultiScale("test_resnet", pretrained=False),
    "resnet model": lambda: av.create_model("test_resnet", pretrained=False, num_classes=3, reduce_dim=8),
    "timm's layer scale": lambda: av.create_model("test_convnext", "avg", pretrained=False),
    "torchvision's": lambda: av.create_model(
        "torchvision/convnext_tiny", "avg", pretrained=False, features="features.1"
    ),
    "combined": lambda: av.combine_models([av.create_model("test_resnet", "gem", pretrained=False)]),
    "vit model": lambda: av.create_model("test_vit", pretrained=False, num_clusters=2),
}


def emptied(module):
    for tensor in module.to("meta").to_empty(device="cpu").state_dict().values():
        tensor.fill_(777)
    return module


@pytest.mark.parametrize("name", MODULES)
def test_reset_parameters_leaves_nothing_of_empty_memory(name):
    module, new = emptied(MODULES[name]()), MODULES[name]()
    module.reset_parameters()
    for key, value in module.state_dict().items():
        assert not (value == 777).any(), key
        assert value.any() == new.state_dict()[key].any(), key


def test_modules_may_be_reset_one_by_one_from_the_outside_in():
    """As FSDP materialises them."""
    with torch.device("meta"):
        layer = av.AttnVLAD(8, 3, "both")
    for module in layer.modules():
        if list(module.parameters(recurse=False)):
            module.to_empty(device="cpu", recurse=False).reset_parameters()
    explained = layer.explain(torch.randn(2, 5, 8))
    assert (explained.spatial_gate == 1).all()
    assert (explained.channel_gate == 1).all()
    assert layer(torch.randn(2, 5, 8)).isfinite().all()


class Sentences(transformers.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert, self.pool = transformers.BertModel(config), av.AttnVLAD(config.hidden_size, 4)
        self.post_init()

    def forward(self, input_ids, attention_mask):
        return self.pool(self.bert(input_ids, attention_mask).last_hidden_state, attention_mask)


def test_in_a_transformers_model_a_new_layer_starts_as_new_and_a_saved_one_is_kept(tmp_path):
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    model = Sentences.from_pretrained(tmp_path / "bert")
    torch.testing.assert_close(model.pool.centroids.norm(dim=1), torch.ones(4))
    torch.testing.assert_close(model.pool.assign.weight, 8 * model.pool.centroids)
    assert not model.pool.spatial.score.weight.any()

    tokens, mask = torch.randint(50, (3, 9)), (torch.arange(9) < torch.tensor([[9], [4], [6]])).long()
    model.pool.init_from_data([(model.bert(tokens, mask).last_hidden_state, mask)])
    descriptors = perturb(model, 0.01)(tokens, mask)
    torch.testing.assert_close(descriptors[1], model(tokens[1:2, :4], mask[1:2, :4])[0], atol=1e-4, rtol=0)
    model.save_pretrained(tmp_path / "sentences")
    assert torch.equal(Sentences.from_pretrained(tmp_path / "sentences")(tokens, mask), descriptors)

    # A checkpoint from before the layer had its gate and branches.
    model.pool = perturb(av.NetVLAD(16, 4))
    model.save_pretrained(tmp_path / "plain")
    upgraded = Sentences.from_pretrained(tmp_path / "plain").pool
    assert torch.equal(upgraded.centroids, model.pool.centroids)
    assert torch.equal(upgraded.assign.weight, model.pool.assign.weight)
    assert not upgraded.spatial.score.weight.any()
    torch.testing.assert_close(upgraded.branches[1].projection.norm(dim=1), torch.ones(16))


@pytest.mark.parametrize("labels", [torch.tensor([[0, 1, 0]] * 2), torch.arange(12).view(2, 6), torch.tensor([0, 1])])
def test_labels_are_not_taken_for_a_mask(labels):
    x = torch.randn(2, 6, 8)
    with_labels, alone = (av.NetVLAD(8, 2).init_from_data(batches) for batches in ([(x, labels)], x))
    assert torch.equal(with_labels.centroids, alone.centroids)


def test_timms_optimiser_factory_decays_the_networks_matrices_alone():
    model = av.create_model("test_vit", pretrained=False, num_classes=3, num_clusters=2, reduce_dim=8)
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", weight_decay=0.1)
    decaying = {id(p) for group in optimizer.param_groups if group["weight_decay"] for p in group["params"]}
    names = {name for name, parameter in model.named_parameters() if id(parameter) in decaying}
    assert {"head.weight", "backbone.network.blocks.0.attn.qkv.weight"} <= names
    assert not [name for name in names if name.startswith(("pool.", "reduce.")) or "pos_embed" in name]
    alone = timm.optim.create_optimizer_v2(model.pool, "adamw", weight_decay=0.1)
    assert not [group for group in alone.param_groups if group["weight_decay"] and group["params"]]


def test_timms_data_config_is_the_models_preprocessing():
    model = av.create_model("test_vit", pretrained=False, image_size=(48, 80))
    config = timm.data.resolve_model_data_config(model)
    assert (config["input_size"], config["mean"]) == ((3, 48, 80), model.preprocessing.mean)


def test_gradient_checkpointing_recomputes_the_backbone_for_the_same_gradients():
    model, images = av.create_model("test_vit", pretrained=False, num_clusters=2), torch.randn(2, 3, 32, 32)
    calls, gradients = [], []
    model.backbone.network.blocks[0].norm1.register_forward_hook(lambda *_: calls.append(None))
    for enable in (False, True):
        model.set_grad_checkpointing(enable)
        gradients.append(torch.autograd.grad(model(images)[:, 0].sum(), list(model.parameters())))
    assert len(calls) == 3
    torch.testing.assert_close(*gradients)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight

    def right_inverse(self, weight):
        return weight / 2


def test_parametrised_weights_are_fitted_and_saved(tmp_path):
    def build():
        torch.manual_seed(0)
        return av.create_model("test_resnet", pretrained=False, num_clusters=3, reduce_dim=16).eval()

    plain, model, images = build(), build(), torch.randn(8, 3, 96, 96)
    parametrizations.weight_norm(model.pool.assign)
    parametrize.register_parametrization(model.pool, "centroids", Doubled())
    parametrize.register_parametrization(model.pool.branches[1], "projection", nn.Identity())
    assert model.needs_fitting
    model.init_from_data(images).save_pretrained(tmp_path)
    torch.testing.assert_close(model.pool.assign.weight, plain.init_from_data(images).pool.assign.weight)
    for found in (model, av.load_model(tmp_path)):
        torch.testing.assert_close(found(images), plain(images), atol=1e-3, rtol=0)
    assert model.pool.parameter_roles()["parametrizations.centroids.original"] == "vocabulary"


@pytest.mark.parametrize("target", ["assign", "score", "excite"])
def test_a_lora_adapter_takes_effect_and_learns(target, tmp_path):
    model = av.create_model("test_resnet", pretrained=False, num_clusters=3, reduce_dim=8, attention="both")
    x, layer = torch.randn(2, 9, 8), perturb(model.pool)
    before = layer(x)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=[target], init_lora_weights=False))
    found = run(layer, "auto", x)
    assert (found["output"] - before).norm() > 1e-3
    assert all(gradient.any() for name, gradient in found.items() if "lora" in name)
    assert sum("lora" in name for name in found) == 2
    with pytest.raises(ValueError, match="merge it first"):
        model.save_pretrained(tmp_path)
    assert_same({"output": found["output"]}, {"output": adapted.merge_and_unload().pool(x)}, 1e-4)


class Wrapped(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_any_other_wrapper_raises():
    subclassed, patched, adapted = (av.NetVLAD(8, 2) for _ in range(3))
    subclassed.assign, patched.assign.forward = Wrapped(8, 2), lambda x: x
    for layer in (subclassed, patched):
        with pytest.raises(TypeError, match=r"`assign`.*forward of its own"):
            layer(torch.randn(1, 3, 8))
    peft.get_peft_model(adapted, peft.LoraConfig(r=1, target_modules=["assign"]))
    with pytest.raises(TypeError, match="under its adapter"):
        adapted.init_from_data(torch.randn(1, 30, 8))
