"""What each stage of a training run computes and moves."""

import pytest
import torch

import attn_vlad as av
from attn_vlad.training import Recipe, stages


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
