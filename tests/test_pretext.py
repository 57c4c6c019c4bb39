"""The self-supervised objectives."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.feature import hog as skimage_hog
from torch.nn.functional import normalize

import attn_vlad as av
from attn_vlad.data.samples import Features
from attn_vlad.training import MixedRotations, Recipe, Rotation, RotationAndColour, train
from attn_vlad.training.hog import hog

ORDERS = list(itertools.permutations(range(3)))


class Pixels:
    def __init__(self, values):
        self.values, self.labels = values, torch.zeros(len(values))

    def __len__(self):
        return len(self.values)

    def load(self, index, augment):
        return self.values[index], None


def noise(count, side=6):
    return torch.randint(256, (count, 3, side, side), dtype=torch.uint8)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def test_hog_equals_scikit_image_s_histograms():
    images = noise(3, 32)
    for image, found in zip(images, hog(images), strict=True):
        grey = image.double().mean(0).numpy()
        cells = skimage_hog(grey, 9, (8, 8), (4, 4), block_norm="L1")
        assert found @ normalize(torch.from_numpy(np.sqrt(cells)).float(), dim=0) > 0.9995


def test_the_joint_label_names_the_turn_and_the_order_and_the_cluster_ignores_both():
    images = noise(300)
    objective = RotationAndColour(Pixels(images), clusters=5)
    posed, targets = objective.pose(images, seeded(0))
    assert targets[:, 0].unique().tolist() == list(range(24))
    for image, altered, label in zip(images, posed, targets[:, 0].tolist(), strict=True):
        assert torch.equal(altered, image.rot90(label // 6, (1, 2))[list(ORDERS[label % 6])])
    assert torch.equal(objective.pose(images, seeded(1))[1][:, 1], targets[:, 1])
    assert len(targets[:, 1].unique()) == 5


@settings(max_examples=30)
@given(st.integers(0, 10_000), st.booleans())
def test_a_mix_shows_which_image_came_first(seed, swap):
    images = torch.zeros(2, 3, 6, 6, dtype=torch.uint8)
    images[0, :, 0, 1], images[1, :, 1, 2] = 200, 190  # One dot each, on rings that no turn joins.
    mixed, targets = MixedRotations().pose(images.flip(0) if swap else images, seeded(seed))
    for picture, label in zip(mixed.float(), targets[:, 0].tolist(), strict=True):
        first, second = (image.rot90(turns, (1, 2)) > 0 for image, turns in zip(images, divmod(label, 4), strict=True))
        assert picture[first].min() > 1.2 * picture[second].max() > 0
        assert not picture[~(first | second)].any()


@pytest.mark.parametrize("kind", [Rotation, RotationAndColour, MixedRotations])
def test_each_objective_is_learnt_in_the_one_loop(kind):
    images = noise(256, 8) // 4
    for channel in range(3):
        images[:, channel, channel, 3:] += 90 + 40 * channel
    data = Pixels(images)
    objective = kind(data, 4) if kind is RotationAndColour else kind()
    options = {"backbone_options": {"widths": [32, 64, 64]}, "image_size": 8}
    model = av.create_model("five_conv", "avg", objective.num_classes, False, **options)
    recipe = Recipe(frozen_epochs=1, epochs=12, batch_size=32, backbone_lr=3e-3, mixed_precision=False)
    assert next(iter(train(model, objective, data, data, None, recipe).values())) > 80


def test_wrong_use_is_refused():
    model, data = av.create_model("five_conv", "avg", 3, False), Pixels(noise(4))
    features = Features(torch.ones(4, 1, 1, 256), None, torch.zeros(4))
    for samples, message in ((data, "num_classes=4"), (Pixels(noise(4)[..., 1:]), "square"), (features, "pixels")):
        with pytest.raises(ValueError, match=message):
            train(model, Rotation(), samples, samples, None, Recipe(frozen_epochs=1, epochs=0))
