"""What a score is made of: the stored patches, their evidence, and descriptors as adapted to their collection."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import interpolate, normalize

from attn_vlad.retrieval.describing import patches
from attn_vlad.retrieval.searching import codes, matching
from attn_vlad.retrieval.searching.adaptation import Adaptation
from attn_vlad.retrieval.searching.vectors import Vectors

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIDES = st.integers(1, 9)


def prepared(features):
    return matching.prepare(patches.pack_all(features[None])[0])


def evidence(query, *others):
    return matching.Query(prepared(query)).evidence([prepared(other) for other in others])


@given(height=SIDES, width=SIDES, dim=st.integers(1, 70), scale=st.sampled_from([1e-6, 1, 1e6]))
def test_stored_patches_stay_close_whatever_their_batch(height, width, dim, scale):
    torch.manual_seed(dim)
    features = scale * (torch.randn(height, width, dim) * torch.rand(dim) + 3)
    _, packed = patches.pack_all(torch.stack([torch.randn_like(features), features]))
    if dim >= 8:  # The levels suit a Gaussian, which fewer values do not resemble.
        assert (patches.unpack(packed) - features).norm() < 0.15 * features.norm()
    assert packed == patches.pack_all(features[None])[0]


@settings(max_examples=25)
@given(grids=st.lists(st.tuples(SIDES, SIDES), min_size=2, max_size=3), seed=st.integers(0, 99))
def test_evidence_equals_its_definition(grids, seed):
    torch.manual_seed(seed)
    scene = torch.randn(9, 9, 12)
    query, *others = (normalize(scene[:h, :w] + 0.6 * torch.randn(h, w, 12), dim=2) for h, w in grids)
    cells = list(np.ndindex(grids[0]))
    weights = np.array([sum(float(query[a] @ query[b]) > 0.3 for b in cells) ** -0.5 for a in cells])
    for other, found in zip(others, matching.Query(query).evidence(others), strict=True):
        partner = {a: np.unravel_index(int((other @ query[a]).argmax()), other.shape[:2]) for a in cells}
        shift = {a: np.subtract(partner[a], a) for a in cells}
        for a, weight in zip(cells, weights / weights.sum(), strict=True):
            is_mutual = cells[(query @ other[partner[a]]).argmax()] == a
            around = [b for b in cells if b != a and abs(np.subtract(a, b)).max() <= 2]
            share = sum(abs(shift[a] - shift[b]).max() <= 1 for b in around) / max(1, len(around))
            cosine = max(0, float(query[a] @ other[partner[a]])) * (1 if is_mutual else 0.25)
            assert found[a] == pytest.approx(weight * share * cosine, abs=1e-6)


@settings(max_examples=25)
@given(grids=st.lists(st.tuples(SIDES, SIDES), min_size=2, max_size=4), dim=st.sampled_from([61, 64]))
def test_candidates_that_are_compared_together_give_the_same_evidence(grids, dim):
    torch.manual_seed(dim)
    scene = torch.randn(9, 9, dim)
    maps = [scene[:h, :w] + 0.6 * torch.randn(h, w, dim) for h, w in grids + grids[1:]]
    query, *others = (patches.pack_all(features.index_fill(2, torch.tensor(3), 1)[None])[0] for features in maps)
    expected = matching.Query(matching.prepare(query)).evidence(list(map(matching.prepare, others)))
    found = matching.Query(matching.prepare_together([query], DEVICE)[0]).evidence_together(others)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_evidence_survives_a_shift_and_a_zoom_but_no_shuffle():
    features = torch.randn(12, 16, 128)
    zoomed = interpolate(features.permute(2, 0, 1)[None], scale_factor=1.25)[0].permute(1, 2, 0)
    shuffled = features.flatten(0, 1)[torch.randperm(192)].view_as(features)
    same, shifted, nearer, mixed = evidence(features, features, features.roll(3, 1), zoomed, shuffled).sum((1, 2))
    assert same == pytest.approx(1, abs=1e-4)
    assert min(shifted, nearer) > 0.8
    assert mixed < 0.1


def test_constant_channels_are_no_evidence():
    first, second = (torch.cat([torch.randn(8, 8, 32), torch.ones(8, 8, 480)], 2) for _ in range(2))
    assert (prepared(first).flatten(0, 1) @ prepared(second).flatten(0, 1).T).mean().abs() < 0.05


def test_a_score_needs_patches_descriptors_and_a_query_with_something_in_it():
    rich, blank = (matching.Query(prepared(f)) for f in (torch.randn(8, 8, 256), torch.ones(8, 8, 1) * torch.rand(9)))
    perfect, patches_only, descriptors_only = rich.scores(np.array([1, -0.5, 1]), np.array([1, 1, 0]))
    assert perfect == pytest.approx(1)
    assert max(patches_only, descriptors_only) < matching.LOOP_THRESHOLD
    two_halves = torch.randn(2, 1, 256).repeat_interleave(10, 0).expand(20, 20, 256)
    assert matching.Query(prepared(two_halves)).scores(np.ones(1), np.ones(1)) < 0.02
    assert blank.scores(np.ones(1), blank.evidence([prepared(torch.ones(8, 8, 9))]).sum((1, 2))) < 0.08


def collection(count, size):
    """Unit descriptors, and a second view of each. Both share a mean and a few strong axes, such as the weather."""
    generator = torch.Generator().manual_seed(0)
    mean, weather, places = (torch.randn(n, size, generator=generator) for n in (1, 3, count))
    views = (mean + places + torch.randn(count, 3, generator=generator) @ weather for _ in range(2))
    return [normalize(view + 0.3 * torch.randn(count, size, generator=generator)) for view in views]


class Rows:
    """A `vectors.Source` in memory."""

    def __init__(self, descriptors):
        self.held = dict(enumerate(descriptors, 1))
        self.size = descriptors.shape[1]

    def count(self):
        return len(self.held)

    def rows(self, after=0, limit=-1):
        return [row for row in self.held if row > after][: None if limit < 0 else limit]

    def existing(self, rows):
        return [row for row in rows if row in self.held]

    def descriptors(self, rows):
        return torch.stack([self.held[row] for row in rows]) if rows else torch.empty(0, self.size)


def loaded(source):
    vectors = Vectors.start(source, source.size)
    vectors.catch_up(source)
    return vectors


def test_adapted_scores_are_cosines_after_centring_and_damping():
    stored, queries = collection(128, 64)
    _, lengths, axes = torch.linalg.svd(stored.double() - stored.mean(0))
    scales = torch.ones(64, dtype=torch.float64)
    scales[:4] = (lengths[4] / lengths[:4]).sqrt()
    assert scales.min() < 0.6
    first, second = (normalize((x.double() - stored.mean(0) * 0.8) @ axes.T * scales) for x in (stored, queries))
    adaptation = Adaptation.fit(stored)
    torch.testing.assert_close(adaptation.scores(adaptation.directions(queries), stored), (first @ second.T).float())


@pytest.mark.parametrize("count", [1, 2, 600])
def test_copies_of_one_photo_still_match_it(count):
    photo, other = normalize(torch.randn(2, 256))
    source = Rows(normalize(photo + 5e-4 * torch.randn(count, 256)))
    (same,), (unrelated,) = loaded(source).search(torch.stack([photo, other]), 1, source)
    assert same[1] > 0.95
    assert unrelated[1] < 0.2


@pytest.mark.parametrize("form", [codes.Floats, codes.Signs, codes.Trained])
def test_each_form_finds_what_plain_cosines_miss_and_is_stored_whole(form, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(codes, "SIGNS_LEAST_SIZE", 300)
    monkeypatch.setattr(codes, "SIGNS_FROM_VALUES", 1000 if form is codes.Signs else 10**9)
    monkeypatch.setattr(codes, "TRAINED_FROM", 100 if form is codes.Trained else 10**9)
    monkeypatch.setattr(form, "candidates", 40)
    stored, queries = collection(400, 301)
    source = Rows(stored)
    vectors = loaded(source)
    assert type(vectors.codes) is form
    assert ("compressing" in caplog.text) == (form is codes.Trained)
    found = vectors.search(queries, 2, source)
    hits = sum(best[0] == row for row, (best, _) in enumerate(found, 1))
    assert hits > 320 > 100 > ((queries @ stored.T).argmax(1) == torch.arange(400)).sum()
    if vectors.is_compressed:
        vectors.save(tmp_path / "cache", "token")
        assert Vectors.load(tmp_path / "cache", ["token"], 400, 301).search(queries, 2, source) == found
        assert Vectors.load(tmp_path / "cache", ["token"], 2, 301) is None


def test_a_stream_adapts_seldom_and_agrees_with_a_new_process(monkeypatch):
    stored, queries = collection(300, 64)
    source, fits, fit = Rows(stored[:128]), [], Adaptation.fit
    monkeypatch.setattr(Adaptation, "fit", lambda sample: fits.append(len(sample)) or fit(sample))
    vectors = loaded(source)
    for row in range(129, 301):
        source.held[row] = stored[row - 1]
        vectors.catch_up(source)
        found = vectors.search(queries[:1], 5, source)
    assert fits == [*range(128, 256, 16), 256, 288]
    assert loaded(source).search(queries[:1], 5, source) == found
    # As many photos as before, but others.
    for row in range(1, 41):
        source.held[300 + row] = source.held.pop(row)
    vectors.catch_up(source)
    assert vectors.search(queries[:1], 5, source) == loaded(source).search(queries[:1], 5, source)
