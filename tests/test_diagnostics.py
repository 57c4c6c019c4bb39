"""Distances within and between classes, their correlation with the inputs', and the embedding."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist

import attn_vlad as av
from attn_vlad.retrieval.measuring import diagnostics


@given(st.lists(st.sampled_from("abc"), min_size=4, max_size=40), st.sampled_from([0, 1000]))
def test_the_figures_equal_those_of_all_pairs(labels, offset):
    descriptors, inputs = (
        torch.randn(len(labels), 5) + offset,
        torch.randint(256, (len(labels), 3, 2), dtype=torch.uint8),
    )
    distances, same = pdist(descriptors), np.array([a == b for a, b in itertools.combinations(labels, 2)])
    found = av.diagnose(descriptors, labels, inputs.numpy())
    assert found.within == pytest.approx(distances[same].mean(), abs=1e-3)
    assert found.between == (None if same.all() else pytest.approx(distances[~same].mean(), abs=1e-3))
    assert found.correlation == pytest.approx(np.corrcoef(distances, pdist(inputs.flatten(1)))[0, 1], abs=1e-3)


@pytest.mark.filterwarnings("error")
def test_two_descriptors_have_a_distance_and_no_correlation():
    assert av.diagnose(torch.tensor([[0.0], [2.0]]), ["a", "b"], torch.eye(2)) == diagnostics.Diagnostics(None, 2, None)


def test_a_large_set_is_sampled_with_its_labels_and_inputs(monkeypatch):
    monkeypatch.setattr(diagnostics, "MAX_SAMPLES", 20)
    labels = torch.arange(500) % 2
    found = av.diagnose(3.0 * labels[:, None], labels, labels)
    assert (found.within, found.between, found.correlation) == pytest.approx((0, 3, 1))


def test_the_embedding_shows_any_name_as_text(tmp_path):
    av.plot_embedding(torch.randn(6, 4), ["_hidden", r"$\bad{$", "plain"] * 2, tmp_path / "classes.svg")
    picture = (tmp_path / "classes.svg").read_text()
    assert all(name in picture for name in ("_hidden", "bad{", "plain"))


@pytest.mark.parametrize(
    "arguments",
    [
        (torch.ones(3, 2), [0, 1]),
        (torch.ones(1, 2), [0]),
        (torch.ones(2, 2) / 0, [0, 1]),
        (torch.eye(2), [0, 1], torch.eye(3)),
    ],
)
def test_wrong_input_is_refused(arguments):
    with pytest.raises(ValueError, match="expected"):
        av.diagnose(*arguments)
