"""Losses, metrics, and which photos count as matches."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize, one_hot

from attn_vlad.training import Classification, MetricLearning, Recipe, matches, train
from attn_vlad.training.mixing import mixed

from .runs import Pixels, tiny_run, tiny_vit


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def on_a_circle(*degrees):
    angles = torch.tensor(degrees).deg2rad()
    return torch.stack([angles.cos(), angles.sin()], 1)


def listed(mask):
    return [tuple(pair) for pair in mask.nonzero().tolist()]


def test_top_1_and_top_5():
    logits, labels = -torch.arange(8.0).expand(4, 8), torch.tensor([0, 1, 4, 5])
    assert Classification().metrics(logits, labels, torch.arange(4)) == {"top-1": 25, "top-5": 75}


def test_the_classifier_s_loss_is_smoothed_by_a_fifth():
    loss = Classification().loss(torch.tensor([[0.75, 0.25]]).log(), torch.tensor([0]))
    assert float(loss) == pytest.approx(-0.9 * math.log(0.75) - 0.1 * math.log(0.25))


def test_no_photo_finds_itself():
    metrics = MetricLearning().metrics(on_a_circle(0.0, 10, 30, 90), torch.tensor([0, 0, 1, 2]), torch.arange(4))
    assert metrics == {"recall@1": 50, "recall@5": 50}


def test_queries_search_the_database_alone_and_are_right_within_25_m():
    is_query = torch.tensor([False, True, False, False, True, True])
    positions = torch.tensor([[0, 0], [100, 0], [0, 24], [0, 26]]).double() + 4.5e6
    readable = torch.tensor([0, 2, 4, 5])
    metrics = MetricLearning(is_query).metrics(on_a_circle(0.0, 90, 20, 21), positions, readable)
    assert metrics == {"recall@1": 50, "recall@5": 50}


def test_views_match_if_they_are_near_and_face_the_same_way():
    poses = torch.tensor([[0, 0, 350], [5, 0, 20], [5, 0, 170], [20, 0, 0], [100, 0, 0]]).double()
    matching, differing = matches.pairs(on_a_circle(0.0, 90, 0, 0, 0), poses + torch.tensor([4.5e6, 4.5e6, 0]))
    assert listed(matching) == [(0, 1), (1, 0)]
    assert listed(differing.triu()) == [(0, 4), (1, 4), (2, 4), (3, 4)]


def test_without_headings_only_the_most_similar_neighbour_matches():
    positions = torch.tensor([[0, 0], [1, 0], [2, 0], [3, 0], [100, 0]]).double()
    matching, _ = matches.pairs(on_a_circle(0.0, 90, 10, 80, 1), positions)
    assert listed(matching) == [(0, 2), (1, 3), (2, 0), (3, 1)]


def test_the_loss_is_multi_similarity_on_the_right_pairs():
    descriptors, labels = on_a_circle(0.0, 40, 50, 90), [0, 0, 1, 1]
    expected = 0
    for anchor, cosines in enumerate((descriptors @ descriptors.T).tolist()):
        pulled = math.exp(-cosines[anchor ^ 1])
        pushed = sum(math.exp(50 * cosines[other]) for other in range(4) if labels[other] != labels[anchor])
        expected += (math.log1p(pulled) + math.log1p(pushed) / 50) / 4
    assert float(MetricLearning().loss(descriptors, torch.tensor(labels))) == pytest.approx(expected, rel=1e-5)


def test_the_loss_pushes_apart_descriptors_whose_cosines_are_as_low_as_vlad_s():
    descriptors = on_a_circle(0.0, 75).requires_grad_()
    twins = torch.cat([descriptors, descriptors.detach()])  # A pair that coincides pulls neither way.
    MetricLearning().loss(twins, torch.tensor([0, 1, 0, 1])).backward()
    moved = normalize(descriptors - 0.1 * descriptors.grad).detach()
    assert moved[0] @ moved[1] < math.cos(math.radians(76))


def test_the_miner_keeps_the_hard_pairs_alone():
    mined, labels = MetricLearning(miner_margin=0.1), torch.tensor([0, 0, 1, 1])
    easy, hard = on_a_circle(0.0, 20, 100, 120), on_a_circle(0.0, 40, 50, 90)
    assert mined.loss(easy, labels) == 0 < MetricLearning().loss(easy, labels)
    assert mined.loss(hard, labels) > 0
    with pytest.raises(ValueError, match="miner needs classes"):
        mined.batches(torch.zeros(4, 2), 8, seeded())


@given(st.lists(st.integers(1, 11), min_size=2, max_size=12), st.integers(8, 20), st.integers(0, 99))
def test_an_epoch_holds_every_photo_beside_a_match(counts, size, seed):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    batches = MetricLearning().batches(labels, size, seeded(seed))
    assert torch.cat(batches).unique().tolist() == list(range(len(labels)))
    assert sum(map(len, batches)) <= len(labels) + 3 * len(counts)
    assert all(len(batch) <= size for batch in batches[:-1])
    for batch in batches:
        for label, count in zip(*labels[batch].unique(return_counts=True), strict=True):
            assert count >= min(4, counts[label])


def panoramas(headings):
    """15 positions, each visited twice, with 8 unrelated views. Also each photo's view, of which there are 120."""
    views = torch.arange(240) // 2
    labels = torch.stack([100 * (views // 8) + torch.arange(240) % 2, 0 * views, 45 * (views % 8)], 1).double()
    data = Pixels(240)
    data.values = torch.randint(256, (120, 3, 8, 8), generator=seeded(), dtype=torch.uint8)[views]
    data.labels = labels if headings else labels[:, :2].contiguous()
    return data, views


@pytest.mark.parametrize("headings", [True, False])
def test_unrelated_views_from_one_spot_are_never_pulled_together(headings, tmp_path, monkeypatch):
    data, views = panoramas(headings)
    objective, pulled, original = MetricLearning(), [], matches.pairs

    def pairs(descriptors, labels):
        matching, differing = original(descriptors, labels)
        batch = views[data.augmented[-len(labels) :]]
        pulled.extend(batch[matching.nonzero()].tolist())
        return matching, differing

    monkeypatch.setattr(matches, "pairs", pairs)
    train(tiny_vit(num_classes=0), objective, data, data, tmp_path, recipe := Recipe(0, 1, 32, workers=0))
    assert sorted(pulled) == [[view, view] for view in views.tolist()]
    monkeypatch.setattr(matches, "most_alike_views", None)  # A resumed run has them from its checkpoint.
    train(tiny_vit(num_classes=0), again := MetricLearning(), data, data, tmp_path, recipe)
    torch.testing.assert_close(again.most_alike, None if headings else torch.arange(240) ^ 1)


def test_a_broken_photo_is_nobody_s_most_similar_neighbour():
    descriptors, readable = normalize(torch.tensor([[1.0, 0], [1, 0], [1, 1]])), torch.tensor([True, False, True])
    assert matches.most_alike_views(descriptors, readable, torch.zeros(3, 2).double()).tolist() == [2, -1, 0]


@pytest.mark.parametrize("shape", [(3, 16, 16), (3, 2, 16, 16)])
@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_a_mixed_label_has_the_shares_of_the_pixels(kind, shape):
    labels = torch.tensor([0, 1, 2])
    pixels = (255 * one_hot(labels)).byte().view(3, 3, *[1] * (len(shape) - 1)).expand(3, *shape)
    result, shares = mixed(pixels, labels, 3, Recipe(**{kind: 5.0}), seed=1)
    assert 0.05 < shares[0, 0] < 0.95
    torch.testing.assert_close(result.flatten(2).float().mean(2) / 255, shares, atol=1 / 255, rtol=0)
    assert (result.unique().tolist() == [0, 255]) == (kind == "cutmix")


def test_the_loop_learns_from_mixed_labels(monkeypatch):
    targets, original = [], Classification.loss
    monkeypatch.setattr(Classification, "loss", lambda *given: targets.append(given[2]) or original(*given))
    assert tiny_run(tiny_vit(), frozen_epochs=0, epochs=10, mixup=2.0)["top-1"] == 100
    assert all(target.shape == (8, 3) and target.amax(1).min() < 1 for target in targets)
