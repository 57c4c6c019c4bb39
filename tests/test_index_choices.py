"""An index that fits its own vocabulary, and one without patches."""

import pytest
import torch

import attn_vlad as av
from attn_vlad.retrieval.storing import vocabulary

from .photos import count_backbone_photos, fitted_model, frame, tiny_model, write_photos, write_video


@pytest.fixture(scope="module")
def model():
    return fitted_model(image_size=48)


def test_a_vocabulary_is_fitted_over_the_model_s_own_on_request(tmp_path, model):
    photos = [frame(seed) for seed in range(4)]
    own = av.Index.build(photos, tmp_path / "own", model)
    fitted = av.Index.build(photos, tmp_path / "fitted", model, fit_vocabulary=True)
    assert not model.needs_fitting
    assert own.model.pool.centroids.equal(model.pool.centroids)
    assert not fitted.model.pool.centroids.allclose(model.pool.centroids, atol=1e-2)
    seen = fitted.encode(frame(9))
    av.Index.create(fitted.path, model).add(photos)  # It refits, and needs no second asking.
    assert fitted.info()["vocabulary"].startswith("from 8 photos")
    torch.testing.assert_close(fitted.describe(seen), fitted.describe(frame(9)))
    with pytest.raises(ValueError, match="its model's own vocabulary"):
        av.Index.create(own.path, fit_vocabulary=True)


def test_a_model_that_cannot_take_another_vocabulary_says_so(tmp_path):
    whitened = fitted_model(image_size=48).fit_whitening(torch.randn(6, 3, 48, 48), 3)
    for model, cause in ((tiny_model(pool="gem"), "no vocabulary"), (whitened, "whitening")):
        with pytest.raises(ValueError, match=cause):
            av.Index.create(tmp_path / "index", model, fit_vocabulary=True)
    assert not (tmp_path / "index").exists()


@pytest.mark.parametrize("given", ["list", "folder", "video"])
@pytest.mark.parametrize("settled", [16, 99])
def test_the_vocabulary_is_fitted_to_a_sample_of_all_photos(given, settled, tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "SETTLED", settled)
    index = av.Index.build([frame(0), frame(1)], tmp_path / "index", tiny_model(image_size=48), full_precision=True)
    calls, fits, sample_rows = count_backbone_photos(index), [], vocabulary.sample_rows
    monkeypatch.setattr(
        vocabulary, "sample_rows", lambda maps, *rest: fits.append([*maps]) or sample_rows(fits[-1], *rest)
    )
    if given == "folder":
        index.update(photos := write_photos(tmp_path / "photos", range(2, 50)))
    else:
        photos = [frame(seed) for seed in range(2, 50)]
        index.add(photos := photos if given == "list" else write_video(tmp_path / "clip.avi", range(2, 50), fps=1))
    assert len(calls) == 48
    assert index.info()["vocabulary"].startswith("from 50 photos")
    features = torch.stack([seen.features.flatten(0, 1) for seen in index.encode(photos)])
    sampled = {place for place, own in enumerate(features) if any(own.allclose(one, atol=1e-4) for one in fits[-1])}
    assert len(fits[-1]) == min(settled, 50)
    assert {place // 16 for place in sampled} == {0, 1, 2}
    stored = index.catalogue.descriptors(index.catalogue.rows())
    assert torch.cosine_similarity(stored[2:], index.describe(photos)).min() > 0.999
    assert torch.cosine_similarity(stored[0], index.describe(frame(0)), dim=0) > 0.999


def test_a_first_fit_is_redone_for_the_rest_of_its_photos(tmp_path):
    index = av.Index.build([frame(seed) for seed in range(33)], tmp_path / "index", tiny_model(image_size=48))
    assert index.info()["vocabulary"].startswith("from 33 photos")


def test_photos_that_are_added_again_do_not_settle_the_vocabulary(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "SETTLED", 8)
    index = av.Index.build(write_photos(tmp_path / "photos", range(6)), tmp_path / "index", tiny_model(image_size=48))
    index.add(index.folder, metadata=range(6))
    assert index.catalogue.setting("generation") == 1


def count_patches(index):
    return index.catalogue.one("SELECT count(*) FROM patches")


def test_an_index_without_patches_ranks_by_descriptors(tmp_path, model):
    photos = [frame(seed) for seed in range(5)]
    full = av.Index.build(photos, tmp_path / "full", model)
    av.Index.build(photos[:4], tmp_path / "small", model, patches=False)
    small = av.Index.create(tmp_path / "small")
    small.add(small.encode(photos[4]))
    assert (count_patches(small), small.info()["patches"], full.info()["patches"]) == (0, False, True)
    assert small.search(frame(9)) == full.search(frame(9), rerank=False) != full.search(frame(9))
    assert small.search(next(iter(small)))[0].id == 0
    with pytest.raises(ValueError, match="keeps patches"):
        av.Index.create(full.path, patches=False)


def test_patches_are_dropped_once_no_refit_needs_them(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "SETTLED", 4)
    path, counts = av.Index.create(tmp_path / "index", tiny_model(image_size=48), patches=False).path, []
    for seed in range(5):
        (index := av.Index.open(path)).add(frame(seed))
        counts.append(count_patches(index))
    assert counts == [1, 2, 3, 0, 0]
    assert [best.id for (best,) in index.search(map(frame, range(5)), 1)] == [*range(5)]
