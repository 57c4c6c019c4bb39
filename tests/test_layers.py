"""The layers as users call them."""

import math
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.functional import cosine_similarity, normalize

import attn_vlad as av

from .cases import LAYERS, perturb


@pytest.mark.parametrize("name", LAYERS)
def test_maps_clips_and_tokens_agree_and_have_unit_length(name):
    layer, clip = perturb(LAYERS[name](6, 4)), torch.randn(2, 6, 3, 4, 5)
    expected = layer(clip)
    assert expected.shape == (2, layer.out_features)
    torch.testing.assert_close(expected.norm(dim=1), torch.ones(2))
    image = clip.flatten(2, 3)
    for x in (image, image.contiguous(memory_format=torch.channels_last), clip.flatten(2).mT.contiguous()):
        torch.testing.assert_close(layer(x), expected)


def test_a_frame_mask_equals_the_shorter_clip():
    layer, clip = perturb(av.AttnVLAD(6, 4)), torch.randn(2, 6, 3, 4, 5)
    clip[0, :, 1:] = torch.inf
    together = layer(clip, torch.tensor([[True, False, False], [True, True, True]]))
    torch.testing.assert_close(together, torch.cat([layer(clip[:1, :, :1]), layer(clip[1:])]))


@pytest.mark.parametrize("name", ["netvlad", "ghost", "action"])
@pytest.mark.parametrize("non_local", ["dot", "softmax", "covariance"])
def test_from_netvlad_keeps_the_vlad_part(name, non_local):
    source, x = perturb(LAYERS[name](6, 4, eps=0.3)).double(), torch.randn(3, 9, 6).double()
    upgraded = av.AttnVLAD.from_netvlad(source, non_local=non_local, non_local_weight=0.7)
    torch.testing.assert_close(upgraded(x)[:, :24], source(x) / math.sqrt(1 + 0.7**2))
    assert upgraded.centroids.data_ptr() != source.centroids.data_ptr()


@pytest.mark.parametrize("name", LAYERS)
def test_options_rebuild_the_layer(name):
    layer, x = perturb(LAYERS[name](6, 4, eps=0.2, normalize_input=False)), torch.randn(2, 5, 6)
    twin = type(layer)(6, **layer.options)
    twin.load_state_dict(layer.state_dict())
    assert torch.equal(twin(x), layer(x))


def test_the_compositions_that_keep_the_spatial_gate():
    x, netvlad, spatial = torch.randn(2, 6, 4, 5), av.NetVLAD(6, 4), perturb(av.SpatialAttention(6), 2)
    torch.testing.assert_close(nn.Sequential(spatial, netvlad)(x), netvlad(x))  # The input L2 undoes the gate.

    def fused(target):
        layer = av.AttnVLAD.from_netvlad(netvlad, attention="spatial", non_local=None, spatial_target=target)
        layer.spatial.load_state_dict(spatial.state_dict())
        return layer(x)

    unnormalised = av.NetVLAD(6, 4, normalize_input=False)
    unnormalised.load_state_dict(netvlad.state_dict())
    torch.testing.assert_close(netvlad(x, weights=spatial.gate(x)), fused("assignment"))
    torch.testing.assert_close(unnormalised(spatial(normalize(x))), fused("descriptor"))
    assert not torch.allclose(fused("assignment"), netvlad(x), atol=1e-2)


def test_standalone_gates_keep_masked_nan_out_of_their_gradients():
    x, mask = torch.randn(2, 5, 6), torch.rand(2, 5) > 0.5
    x[~mask] = torch.nan
    channel, spatial = perturb(av.ChannelAttention(6)), perturb(av.SpatialAttention(6))
    av.NetVLAD(6, 4)(channel(x, mask) + spatial(x, mask), mask, spatial.gate(x, mask))[:, 0].sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in (*channel.parameters(), *spatial.parameters()))


def test_channel_attention_before_netvlad_equals_the_fused_layer():
    layer, x = perturb(av.AttnVLAD(6, 4, "channel", None)), torch.randn(2, 6, 4, 5)
    netvlad = av.NetVLAD(6, 4)
    netvlad.load_state_dict(layer.state_dict(), strict=False)
    torch.testing.assert_close(netvlad(layer.channel(x)), layer(x))


@pytest.mark.parametrize("module", [av.SpatialAttention, av.ChannelAttention])
@pytest.mark.parametrize("shape", [(2, 7, 6), (2, 6, 4, 5), (2, 6, 3, 4, 5)])
def test_gates_start_as_the_identity(module, shape):
    x = torch.randn(shape)
    assert torch.equal(module(6)(x), x)


@pytest.mark.parametrize("form", ["dot", "softmax", "covariance"])
def test_explain_agrees_with_the_standalone_modules(form):
    layer = perturb(av.AttnVLAD(6, 4, "channel" if form == "covariance" else "both", form, num_ghosts=1))
    x, mask = torch.randn(2, 6, 3, 5), torch.rand(2, 3, 5) > 0.3
    explained = layer.explain(x, mask)
    enhanced = layer.channel(x, mask)
    assert explained.assignments.shape == (2, 4, 3, 5)
    assert not explained.assignments.movedim(1, -1)[~mask].any()
    torch.testing.assert_close(explained.channel_gate, layer.channel.gate(x, mask))
    z = layer.branches[0](enhanced, explained.assignments, mask)
    torch.testing.assert_close(explained.covariance if form == "covariance" else explained.correlation, z)
    if form != "covariance":
        torch.testing.assert_close(explained.spatial_gate[mask], layer.spatial.gate(enhanced)[mask])


def test_netvlad_assignments_sum_to_one_in_the_layout_of_x():
    assignments = av.NetVLAD(6, 4).explain(torch.randn(2, 7, 6)).assignments
    torch.testing.assert_close(assignments.sum(2), torch.ones(2, 7))


@pytest.mark.parametrize(
    "layer", [av.ActionVLAD(6, 4), av.GhostVLAD(6, 4), av.AttnVLAD(6, 4, "spatial", ["dot", "covariance"])]
)
def test_a_video_fed_in_pieces_equals_the_whole(layer):
    video, mask = torch.randn(2, 6, 10, 3, 3), torch.rand(2, 10) > 0.3
    perturb(layer)
    state = None
    for frames, kept in zip(video.split(3, 2), mask.split(3, 1), strict=True):
        state = layer.accumulate(frames, kept, state=state)
    torch.testing.assert_close(layer.finish(state), layer(video, mask))
    with pytest.raises(ValueError, match=r"\[2, 4, 6\], got \[1, 4, 6\]"):
        layer.accumulate(video[:1], state=state)


@pytest.mark.parametrize("options", [{"attention": "channel"}, {"attention": None, "non_local": "softmax"}])
def test_layers_that_need_all_positions_refuse_pieces(options):
    with pytest.raises(ValueError, match="all positions at once"):
        av.AttnVLAD(6, 4, **options).accumulate(torch.randn(1, 3, 6))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(2, 6),), ValueError, r"\[B,N,D\].*got shape \[2, 6\]"),
        ((torch.ones(1, 6, 1, 1, 1, 1),), ValueError, r"\[B,D,T,H,W\].*got shape \[1, 6, 1, 1, 1, 1\]"),
        ((torch.ones(2, 5, 3, 3),), ValueError, r"expected 6 channels on axis 1, got 5"),
        ((torch.ones(2, 6, 9),), ValueError, r'expected 6 channels on the last axis, got 9.*"channels_first"'),
        ((torch.ones(2, 3, 6).long(),), TypeError, r"float32.*got torch.int64"),
        (([1.0],), TypeError, r"expected a tensor.*got list"),
        ((torch.ones(2, 3, 6), torch.ones(2, 4).bool()), ValueError, r"mask of shape \[2, 3\].*got \[2, 4\]"),
        ((torch.ones(2, 3, 6), torch.ones(2, 3)), TypeError, r"torch.bool.*got torch.float32"),
        ((torch.ones(2, 3, 6), None, torch.ones(3)), ValueError, r"weights of shape \[2, 3\].*got \[3\]"),
        ((torch.ones(2, 3, 6), None, torch.ones(2, 3).bool()), TypeError, r"floating-point weights, got torch.bool"),
        ((torch.ones(2, 3, 6, device="meta"),), ValueError, r"on cpu.*on meta"),
    ],
)
@pytest.mark.parametrize("layer", [av.NetVLAD(6, 4), av.AttnVLAD(6, 4)], ids=["netvlad", "attn"])
def test_a_wrong_input_names_what_was_expected_and_what_came(layer, arguments, error, message):
    with pytest.raises(error, match=message):
        layer(*arguments)


@pytest.mark.parametrize(
    "option",
    [
        {"num_clusters": 0},
        {"num_clusters": 2.5},
        {"num_ghosts": -1},
        {"alpha": -1},
        {"eps": 0},
        {"layout": "nchw"},
        {"backend": "cuda"},
        {"attention": "all"},
        {"non_local": "gaussian"},
        {"non_local": ["dot", "dot"]},
        {"non_local_weight": -1},
        {"non_local_weight": {"softmax": 1}},
        {"spatial_target": "both"},
    ],
    ids=str,
)
def test_a_wrong_option_is_refused(option):
    with pytest.raises(ValueError, match=r"expected .*, got"):
        av.AttnVLAD(6, **option)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_learns(name):
    patterns, labels = torch.randn(4, 8), torch.arange(64) % 4
    x = torch.randn(64, 10, 8)
    x[:, :3] += 2 * patterns[labels, None]
    layer = LAYERS[name](8, 4).init_from_data(x)
    targets, optimizer = torch.randn(4, layer.out_features)[labels], torch.optim.Adam(layer.parameters(), 0.05)
    before = cosine_similarity(layer(x), targets).mean()
    for _ in range(40):
        optimizer.zero_grad()
        (-cosine_similarity(layer(x), targets).mean()).backward()
        optimizer.step()
    assert cosine_similarity(layer(x), targets).mean() > before + 0.05


def test_the_layers_load_torch_alone():
    program = (
        "import sys, attn_vlad as av; assert 'torch' not in sys.modules; import torch;"
        "av.AttnVLAD(4, 2)(torch.ones(1, 3, 4)).sum().backward();"
        "assert not {'faiss', 'timm', 'accelerate', 'triton', 'torchvision'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", LAYERS)
def test_d_major_order_transposes_the_vlad_part_alone(name):
    layer, x = perturb(LAYERS[name](6, 4)), torch.randn(2, 5, 6)
    twin = type(layer)(6, **layer.options | {"order": "d_major"})
    twin.load_state_dict(layer.state_dict())
    y = layer(x)
    assert torch.equal(twin(x), torch.cat([y[:, :24].view(2, 4, 6).mT.flatten(1), y[:, 24:]], 1))
