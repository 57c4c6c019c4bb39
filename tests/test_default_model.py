"""The default model with its shipped vocabulary, on real photos."""

import numpy as np
import pytest
import torch

import attn_vlad as av
from attn_vlad.retrieval.describing import default_model
from attn_vlad.retrieval.storing import storage
from benchmarks.search.loops import SPOILERS, spoil
from tools.make_vocabulary import make_vocabulary


@pytest.fixture
def walks(data_folder):
    """The same 20 places by day and by night, ten frames apart."""
    return [av.list_photos([data_folder / "gardens_point" / name])[::10] for name in ("day_right", "night_right")]


def test_revisits_are_found_after_a_dark_start_and_outscore_spoilt_frames(walks, tmp_path, default_path_calls):
    day, night = walks
    index = av.Index.create(tmp_path / "index")
    first = index.describe(day[0])
    lens_cap = np.zeros((360, 640, 3), np.uint8)
    spoilt_scores = []
    for pair in [[lens_cap, lens_cap], *(spoil(day[3:14:10], kind) for kind in SPOILERS)]:
        index.add(pair[0])
        spoilt_scores.append(index.search(pair[1], 1)[0].score)
    index.add(day)
    assert index.describe(day[0]).equal(first)
    assert index.info()["vocabulary"] == "the model's own"
    assert default_path_calls.total()
    assert (index.path / storage.CATALOGUE).stat().st_size < 40_000 * len(index) + 100_000

    best, second = zip(*index.search(night, 2), strict=True)
    revisits = [match.score for match, photo in zip(best, day, strict=True) if match.path == photo]
    assert len(revisits) >= 19
    assert max(*spoilt_scores, *(match.score for match in second)) < av.LOOP_THRESHOLD < np.median(revisits)
    assert index.search(day[0], 1)[0].score == pytest.approx(1, abs=0.01)


def test_the_script_s_weights_fit_the_model_and_turn_its_values_onto_their_axes(walks):
    photos, model = walks[0][:2], default_model.default_architecture()
    made = make_vocabulary(photos, seed=0)
    assert not model.load_state_dict(made, strict=False).unexpected_keys
    assert not model.pool.needs_fitting
    with torch.no_grad():
        values = model.local_features(torch.cat([av.read_photo(p, model.preprocessing) for p in photos]))[0]
    covariance = torch.cov(values.flatten(0, 2).T)
    assert values.mean((0, 1, 2)).abs().max() < 1e-3
    assert (covariance - covariance.diag().diag()).abs().max() < 1e-3 * covariance[0, 0]


def test_a_facet_can_keep_its_first_channels():
    torch.manual_seed(0)
    whole = av.create_model("test_vit", pretrained=False, features="key:1").backbone
    torch.manual_seed(0)
    cut = av.create_model("test_vit", pretrained=False, features="key:1:5").backbone
    images = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(cut(images), whole(images)[:, :5])
    for channels in ("0", "65", "half"):
        with pytest.raises(ValueError, match="1 to 64 channels"):
            av.create_model("test_vit", pretrained=False, features=f"key:1:{channels}")
