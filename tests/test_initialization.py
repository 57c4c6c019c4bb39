"""`init_from_data`, k-means and whitening."""

import math
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize
from torch.utils.data import DataLoader, TensorDataset

import attn_vlad as av
from attn_vlad.layers import pca, vocabulary
from attn_vlad.layers.kmeans import kmeans
from attn_vlad.layers.vocabulary import sample_rows
from benchmarks.timing import peak_bytes

from .cases import LAYERS


@pytest.mark.parametrize("name", LAYERS)
def test_the_best_assignment_is_100_times_the_second(name, real_features):
    layer = LAYERS[name](real_features.shape[1], 16)
    assert layer.needs_fitting
    layer.init_from_data(real_features.split(3))
    assert not layer.needs_fitting
    top = layer.assign(normalize(real_features).movedim(1, -1)).topk(2).values
    assert (top[..., 0] - top[..., 1]).mean().item() == pytest.approx(math.log(100), rel=1e-3)


def test_a_given_alpha_and_sharpness_scale_the_textbook_weights():
    layer = av.NetVLAD(8, 4, alpha=10).init_from_data(torch.randn(5, 40, 8), sharpness=3)
    torch.testing.assert_close(layer.assign.weight, 60 * layer.centroids)
    torch.testing.assert_close(layer.assign.bias, -30 * layer.centroids.square().sum(1))


def test_the_seed_decides_the_weights_and_the_global_generator_is_untouched():
    x, layers = torch.randn(6, 50, 8), [av.NetVLAD(8, 8) for _ in range(3)]
    state = torch.get_rng_state()
    for layer, seed in zip(layers, (1, 1, 2), strict=True):
        layer.init_from_data(x, seed=seed)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(layers[0].centroids, layers[1].centroids)
    assert not torch.equal(layers[0].centroids, layers[2].centroids)


def test_labels_are_ignored_and_masks_obeyed():
    x, mask = torch.randn(6, 50, 8), torch.rand(6, 50) > 0.5
    expected = av.NetVLAD(8, 4).init_from_data(x[mask][None]).centroids
    x[~mask] = torch.nan
    loader = DataLoader(TensorDataset(x, torch.arange(6), mask), batch_size=4)
    torch.testing.assert_close(av.NetVLAD(8, 4).init_from_data(loader).centroids, expected)


def test_the_ghost_takes_the_descriptors_most_like_the_average():
    directions = torch.cat([torch.eye(4), torch.full((1, 4), 0.5)])
    x = directions.repeat(1, 40, 1) + 0.01 * torch.randn(1, 200, 4)
    kept = av.GhostVLAD(4, 4).init_from_data(x).explain(directions[None]).assignments.sum(2)[0]
    assert kept[:4].min() > 0.9
    assert kept[4] < 0.1


def test_the_projections_become_the_principal_axes():
    x = torch.randn(4, 200, 8) * torch.tensor([9.0, 5, 1, 1, 1, 1, 1, 1])
    layer = av.AttnVLAD(8, 4, non_local=["dot", "covariance"], non_local_dim=2).init_from_data(x)
    for branch in layer.branches:
        assert branch.projection[:, :2].norm(dim=1).min() > 0.99


@pytest.mark.parametrize(
    ("clusters", "x"), [(1, torch.randn(1, 9, 4)), (3, torch.ones(1, 9, 4)), (3, torch.zeros(1, 3, 4))]
)
def test_degenerate_data_gives_finite_weights(clusters, x):
    layer = av.AttnVLAD(4, clusters).init_from_data(x)
    assert layer(torch.randn(2, 5, 4)).isfinite().all()
    assert layer.assign.weight.abs().max() < 100


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "got none"),
        (torch.ones(1, 3, 4), "at least 4 descriptors.*got 3"),
        (torch.full((1, 9, 4), torch.nan), "NaN"),
    ],
)
def test_unusable_data_is_refused_and_changes_nothing(batches, message):
    layer = av.NetVLAD(4, 4)
    with pytest.raises(ValueError, match=message):
        layer.init_from_data(batches)
    assert layer.needs_fitting


@given(limit=st.integers(1, 60), sizes=st.lists(st.integers(1, 80), min_size=1, max_size=8))
def test_the_sample_does_not_depend_on_how_rows_are_batched(limit, sizes):
    rows = torch.arange(float(sum(sizes)))[:, None]
    sample = sample_rows(rows.split(sizes), limit, seed=0)
    assert len(sample.unique()) == len(sample) == min(limit, len(rows))
    assert torch.equal(sample, sample_rows([rows], limit, seed=0))


def test_the_sample_is_uniform_and_lets_go_of_the_batches():
    alive = []

    def blocks():
        for index in range(100):
            block = torch.full((500, 1), float(index))
            alive.append(weakref.ref(block.untyped_storage()))
            assert sum(reference() is not None for reference in alive) <= 2
            yield block

    assert sample_rows(blocks(), 2000, seed=0).histc(4, 0, 100).tolist() == pytest.approx([500] * 4, abs=70)


@given(seed=st.integers(0, 1000), clusters=st.integers(1, 12))
def test_kmeans_finds_separated_clusters(seed, clusters):
    torch.manual_seed(seed)
    points = 10 * torch.eye(12)[:clusters, None] + 0.05 * torch.randn(clusters, 20, 12)
    centres = kmeans(points.flatten(0, 1), clusters, seed)
    torch.testing.assert_close(centres[centres.argmax(1).argsort()], points.mean(1))


@pytest.mark.parametrize("shape", [(300, 20), (20, 300), (1500, 1100)])
def test_full_whitening_gives_an_identity_covariance(shape):
    data = torch.randn(shape).double() * torch.linspace(1, 3, shape[1]) + 5
    whitening = av.Whitening.fit(data.split(7), 8, shrinkage=0)
    covariance = (data @ whitening.weight.T + whitening.bias).T.cov()
    torch.testing.assert_close(covariance / covariance[0, 0], torch.eye(8).double())
    torch.testing.assert_close(whitening(data).norm(dim=1), torch.ones(len(data)).double())


def test_full_shrinkage_is_plain_pca():
    data = torch.randn(50, 32768)
    whitening = av.Whitening.fit(data, 49, shrinkage=1)
    centred = normalize(data - data.mean(0))
    torch.testing.assert_close(whitening(data) @ whitening(data).T, centred @ centred.T, atol=1e-4, rtol=0)


def test_axes_beyond_the_rank_of_the_data_are_dropped():
    whitening = av.Whitening.fit(torch.randn(3, 100).repeat(10, 1), 8, shrinkage=0)
    assert whitening.weight.any(1).tolist() == [True] * 2 + [False] * 6


@pytest.mark.parametrize(
    ("data", "message"),
    [(torch.randn(8, 99), "more than 8 descriptors"), (torch.ones(20, 9), "differ"), (torch.ones(20, 9) / 0, "finite")],
)
def test_whitening_refuses_what_it_cannot_fit(data, message):
    with pytest.raises(ValueError, match=message):
        av.Whitening.fit(data, 8)


def test_whitening_long_descriptors_builds_no_covariance_and_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(pca, "_LONG", 1e7)
    descriptors = torch.randn(50, 32_768)
    assert peak_bytes(lambda: av.Whitening.fit(descriptors, 16)) < 4 * descriptors.nbytes
    assert capsys.readouterr().err.count("whitening 50 descriptors") == 3


@pytest.mark.parametrize("bias", [False, True])
def test_alpha_is_positive_whatever_the_order_of_rows_and_centres(bias):
    sample = torch.nn.functional.normalize(torch.randn(500, 32))
    alphas = [
        vocabulary.fit_alpha(
            sample[torch.randperm(500)], *vocabulary.assignment_weights(sample[torch.randperm(16)], bias)
        )
        for _ in range(4)
    ]
    assert min(alphas) == pytest.approx(max(alphas))
    assert min(alphas) > 1


def test_few_axes_of_a_large_matrix_come_from_a_subspace_and_still_whiten_exactly(monkeypatch):
    data = torch.randn(900, 700) * torch.arange(1, 701) ** -0.5 + 3
    best = torch.linalg.svdvals(data - data.mean(0))[:8].square().sum()
    monkeypatch.setattr(pca, "_LONG", 1e9)
    with mock.patch("torch.linalg.eigh", wraps=torch.linalg.eigh) as eigh:
        plain, white = (av.Whitening.fit(data, 8, shrinkage=shrinkage) for shrinkage in (1, 0))
    assert [call.args[0].shape for call in eigh.call_args_list] == [(16, 16)] * 2
    assert (data @ plain.weight.T + plain.bias).square().sum() > 0.999 * best
    covariance = torch.cov((data @ white.weight.T).T)
    torch.testing.assert_close(covariance / covariance[0, 0], torch.eye(8), atol=1e-3, rtol=0)
