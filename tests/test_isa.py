"""Stacked ISA."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attn_vlad as av
from attn_vlad.backbones import subspaces

from .cases import perturb


def test_planted_subspaces_are_found():
    basis = torch.linalg.qr(torch.randn(8, 8)).Q
    sources = torch.randn(20_000, 2, 4) * torch.randn(20_000, 1, 4).exp()  # A pair shares its strength.
    filters = subspaces.fit_subspaces(
        (sources / sources.std()).flatten(1) @ basis, 150, torch.Generator().manual_seed(1)
    )
    torch.testing.assert_close(filters @ filters.T, torch.eye(8), atol=1e-5, rtol=0)
    overlap = (filters @ basis.T).square().view(2, 4, 2, 4).sum((0, 2)) / 2
    assert (overlap.amax(1) > 0.99).all()


@settings(max_examples=10)
@given(st.integers(1, 5000), st.integers(1, 6))
def test_the_gradient_is_that_of_the_summed_pair_norms(count, pairs):
    white, filters = torch.randn(count, 2 * pairs).double(), torch.randn(2 * pairs, 2 * pairs).double().requires_grad_()
    cost = ((white @ filters.T).view(count, 2, pairs).square().sum(1) + subspaces.SMOOTHING).sqrt().sum() / count
    found, gradient = subspaces._cost_and_gradient(white, filters.detach(), paired=True)
    assert found == pytest.approx(cost.item())
    torch.testing.assert_close(gradient, torch.autograd.grad(cost, filters)[0])


def drifting_gratings(count, frames=12, side=28):
    """uint8 clips [count,3,T,side,side]."""
    t, y, x = torch.meshgrid(torch.arange(frames), torch.arange(side), torch.arange(side), indexing="ij")
    angle, phase = torch.randint(4, (count, 1, 1, 1)) * math.pi / 4, torch.rand(count, 1, 1, 1) * 2 * math.pi
    waves = torch.cos(0.9 * (x * angle.cos() + y * angle.sin() - t) + phase)
    noise = torch.randn(waves.shape)
    return (128 + 100 * torch.rand(count, 1, 1, 1) * waves + noise).byte()[:, None].expand(-1, 3, -1, -1, -1)


@pytest.fixture(scope="module")
def isa():
    torch.manual_seed(0)
    return av.StackedISA(4, 8, (8, 6), drop=0.3, image_size=28).fit(drifting_gratings(100).split(25))


def test_pairs_learnt_from_gratings_ignore_the_phase_and_pick_an_orientation(isa):
    random = av.StackedISA(4, 8, (8, 6)).fit(clips := drifting_gratings(100), steps=0)

    def measures(backbone):
        responses = backbone.first_responses(clips[:, :1] / 255).flatten(2)
        strongest = responses[torch.arange(100), responses.mean(2).argmax(1)]
        steadiness = strongest.amin(1) / strongest.amax(1)
        return steadiness.median(), (strongest.mean(1) / responses.mean(2).sum(1)).median()

    assert min(measures(isa)) > 0.8 > max(measures(random))


def test_the_convolution_equals_both_layers_on_each_window(isa):
    clip = torch.rand(1, 3, 12, 28, 36)
    features = isa(clip)
    assert features.shape == (1, 7, 2, 3, 4)
    torch.testing.assert_close(features[:, :, 1:, 1:2, 2:3], isa(clip[:, :, 4:12, 8:20, 16:28]))
    torch.testing.assert_close(isa(clip + 0.3), features, atol=1e-4, rtol=0)


@pytest.mark.parametrize("pool", ["action_vlad", "attn_vlad", "netvlad"])
def test_weak_positions_and_padded_frames_stay_out_of_the_pooling(pool, isa, tmp_path):
    clips = drifting_gratings(40) / 255
    model = av.create_model(isa, pool, num_clusters=3).init_from_data(clips)
    features, _ = model.local_features(clips)
    assert 0.1 < 1 - isa.informative(features).float().mean() < 0.5
    strong = clips[isa.informative(features).flatten(1).all(1)][:1]
    beside_flat = torch.cat([features[isa.informative(features).flatten(1).all(1)][:1], torch.zeros(1, 2, 3, 3, 7)], 3)
    torch.testing.assert_close(model.describe_features(beside_flat), model(strong))
    torch.testing.assert_close(model(strong, torch.arange(12)[None] < 11), model(strong[:, :, :11]))
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(av.load_model(tmp_path)(clips), model(clips))


def test_still_images_and_their_clips(tmp_path):
    images = drifting_gratings(60)[:, :, 0]
    isa = av.StackedISA(1, 8, (8, 4), drop=0.5, image_size=36).fit(images, steps=5)
    model = perturb(av.create_model(isa, "netvlad", num_clusters=2), 0.001)
    assert model.local_features(images / 255)[0].shape == (60, 3, 3, 6)
    clip = (images[:4] / 255).transpose(0, 1)[None]
    torch.testing.assert_close(model(clip, torch.tensor([[True, True, True, False]])), model(clip[:, :, :3]))


def test_wrong_use_is_refused():
    isa = av.StackedISA(4, 8, (8, 6))
    for call, message in {
        lambda: av.create_model(isa): "fit",
        lambda: isa.fit(torch.randn(4, 3, 12, 28, 28)): "from 0 to 1",
        lambda: isa.fit(torch.rand(4, 3, 7, 28, 28)): r"at least \[8, 12, 12\]",
        lambda: isa.fit(torch.rand(1, 3, 8, 12, 12)): "more than 8 patches",
        lambda: av.StackedISA(filters=(7, 4)): "even",
        lambda: av.StackedISA(drop=1): "drop",
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
