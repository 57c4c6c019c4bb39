"""Every pool and model gives on a GPU what it gives on the CPU."""

import copy

import pytest
import torch

import attn_vlad as av
from attn_vlad.layers import POOLS

from .cases import LAYERS, assert_same, perturb, run
from .kernels.examples import DEVICE, clustered, needs_gpu

pytestmark = [needs_gpu, pytest.mark.filterwarnings("error:attn_vlad takes its slower")]


def with_a_mask(pool, x, mask, weights):
    return pool(x, mask)


@pytest.mark.parametrize("name", av.list_pools())
def test_each_pool_is_fitted_and_trained_on_the_gpu(name):
    fitted, x = clustered(6, 70, 32).unflatten(1, (7, 10)).relu().add(0.1).split([4, 2])
    pool = POOLS[name].for_model(32, num_clusters=4).to(DEVICE).init_from_data(fitted)
    pool, mask = perturb(pool, 0.02).eval(), torch.rand(2, 7, 10) > 0.2
    expected = run(copy.deepcopy(pool).cpu(), "reference", x.cpu(), mask, dtype=torch.float64, form=with_a_mask)
    found = run(pool, "auto", x, mask.to(DEVICE), form=with_a_mask)
    assert_same({key: value.cpu() for key, value in found.items()}, expected, 2e-3, floor=0.1)

    narrow = run(pool, "auto", x.bfloat16(), mask.to(DEVICE), form=torch.autocast(DEVICE, torch.bfloat16)(with_a_mask))
    assert torch.cosine_similarity(narrow["output"].cpu().double(), expected["output"]).min() > 0.99
    assert all(value.isfinite().all() for value in narrow.values())


@pytest.mark.parametrize("name", LAYERS)
def test_the_pytorch_path_and_explanations(name):
    layer, x = perturb(LAYERS[name](16, 4)), torch.randn(2, 16, 5, 7)
    expected, assignments = run(layer, "reference", x, dtype=torch.float64), layer.explain(x).assignments
    found = run(layer.to(DEVICE), "torch", x.to(DEVICE))
    assert_same({key: value.cpu() for key, value in found.items()}, expected, 2e-3, floor=0.1)
    torch.testing.assert_close(layer.explain(x.to(DEVICE)).assignments.cpu(), assignments)


def test_a_clip_in_pieces_equals_the_whole_clip():
    layer, clip, state = perturb(av.AttnVLAD(16, 4)).to(DEVICE), torch.randn(2, 16, 6, 5, 5, device=DEVICE), None
    for frames in clip.split(2, dim=2):
        state = layer.accumulate(frames, state=state)
    torch.testing.assert_close(layer.finish(state), layer(clip), atol=1e-4, rtol=0)


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_a_model_that_was_fitted_on_the_gpu_loads_on_the_cpu(backbone, tmp_path):
    model = av.create_model(backbone, pretrained=False, num_clusters=4, image_size=96).to(DEVICE).eval()
    photos = torch.nn.functional.interpolate(torch.randn(40, 3, 6, 6), 96, mode="bicubic")
    with torch.no_grad(), torch.backends.cudnn.flags(allow_tf32=False):
        model.init_from_data(photos[:32].to(DEVICE)).fit_whitening(photos[:32].to(DEVICE), 8).save_pretrained(tmp_path)
        found, expected = model(photos[32:].to(DEVICE)).cpu(), av.load_model(tmp_path)(photos[32:])
    assert torch.cosine_similarity(found, expected).min() > 0.999
