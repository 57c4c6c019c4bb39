"""From files to batches: augmentation, validation views and workers."""

import multiprocessing
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import attn_vlad as av
from attn_vlad.data.samples import Clips, Features, Images, WholePhotos
from attn_vlad.data.splits import Labelled
from attn_vlad.training import Classification, Recipe, batches, evaluate, train
from attn_vlad.training.batches import Loader, create_accelerator
from attn_vlad.training.workers import Workers

from .photos import frame, tiny_model
from .runs import Pixels, tiny_vit
from .test_datasets import write_video

RULE = av.Preprocessing((0,) * 3, (1,) * 3, (32, 32))


@pytest.fixture
def ramp(tmp_path):
    """Red rises to the right, green downwards, and blue is 128."""
    right, down = np.meshgrid(np.arange(256), np.arange(256))
    Image.fromarray(np.dstack([right, down, 0 * right + 128]).astype(np.uint8)).save(tmp_path / "ramp.png")
    return Labelled([tmp_path / "ramp.png"] * 4, torch.arange(4), list("abcd"))


def draws(samples, count=100):
    return torch.stack([samples.load(0, True)[0] for _ in range(count)]).float()


def spans(pixels):
    """The signed share of the photo's width and height that each crop of the ramp covers."""
    scale = 32 / 31 / 256
    return (pixels[:, 0, 0, -1] - pixels[:, 0, 0, 0]) * scale, (pixels[:, 1, -1, 0] - pixels[:, 1, 0, 0]) * scale


def test_objects_are_cropped_and_mirrored_and_keep_their_colours(ramp):
    widths, heights = spans(pixels := draws(Images(ramp, RULE)))
    assert 30 < (widths < 0).sum() < 70
    assert (heights > 0).all()
    areas = widths.abs() * heights
    assert 0.33 < areas.min() < 0.42 < 0.85 < areas.max()
    assert (pixels[:, 2] == 128).all()


def test_places_are_never_mirrored_and_vary_in_colour(ramp):
    places = replace(ramp, are_places=True)
    assert (spans(draws(Images(places, RULE, colour=0)))[0] > 0).all()
    assert draws(Images(places, RULE))[:, 2].mean((1, 2)).std() > 15


def test_rand_augment_changes_more_than_the_crop(ramp):
    assert (draws(Images(ramp, RULE, rand_augment=9))[:, 2] != 128).flatten(1).any(1).sum() > 50


def test_an_oblong_crop_is_not_squeezed(ramp):
    pixels = draws(Images(ramp, RULE.resized((32, 64)), 0.1, mirror=False))
    widths, heights = spans(pixels)
    assert pixels.shape[2:] == (32, 64)
    assert 1.4 < (widths / heights).min() < (widths / heights).max() < 2.8


def test_a_grey_model_gets_one_channel_of_luminance(ramp):
    samples = Images(ramp, av.Preprocessing((0,), (1,), (32, 32)))
    assert samples.load(0, True)[0].shape == (1, 32, 32)
    assert samples.load(0, False)[0][0, 0, -1] == pytest.approx(0.299 * 236 + 0.587 * 20 + 0.114 * 128, abs=4)


def test_a_classifier_is_validated_on_the_centre(ramp):
    pixels = Images(ramp, RULE).load(0, False)[0][None].float()
    assert [float(span) for span in spans(pixels)] == pytest.approx([0.875, 0.875], abs=0.02)
    assert float(pixels.mean()) == pytest.approx(128, abs=3)


def test_augmentation_differs_by_sample_and_epoch_but_not_by_batch(ramp):
    loader = Loader(Images(ramp, RULE), create_accelerator(), 0)

    def load(size, seed):
        return torch.cat([batch.x for batch in loader.load(torch.arange(4).split(size), seed)])

    assert torch.equal(load(4, 0), load(3, 0))
    assert len(torch.cat([load(4, 0), load(4, 1)]).unique(dim=0)) == 8


class Recording(Classification):
    def metrics(self, outputs, labels, numbers):
        self.outputs, self.labels = outputs, labels
        return {}


def test_retrieval_is_validated_on_the_descriptors_that_an_index_would_hold(tmp_path):
    files = [tmp_path / f"{number}.png" for number in range(7)]
    for number, size in enumerate([(128, 72), (72, 128), (90, 90), (128, 72), (72, 128), (128, 72)]):
        Image.fromarray(frame(number, size)).save(files[number])
    files[6].touch()
    model, data = tiny_model(image_size=48), Labelled(files[::-1], torch.arange(7), [])
    training, whole = Images(data, model.preprocessing), WholePhotos(data, model.preprocessing)
    recipe, objective = Recipe(1, 0, 5, mixed_precision=False), Recording()
    assert train(model, objective, training, whole, None, recipe) == {"skipped": 1}
    expected = torch.cat([model(av.read_photo(file, model.preprocessing)) for file in data.files[1:]])
    torch.testing.assert_close(objective.outputs, expected, atol=1e-5, rtol=0)
    assert objective.labels.tolist() == [1, 2, 3, 4, 5, 6]


def test_test_clips_lie_evenly_in_time_and_their_logits_are_averaged(tmp_path):
    model = tiny_model(pool="avg", num_classes=2, image_size=32)
    data = Labelled([write_video(tmp_path / "a.avi", 60)], torch.zeros(1).long(), [])
    clips = Clips(data, model.preprocessing, 2, test_clips=3)
    pixels = torch.stack([view.load(0, False)[0] for view in clips.views()])
    numbers = pixels[:, 0].float().mean((2, 3)) / 4
    torch.testing.assert_close(numbers, torch.tensor([[5.0, 35], [15, 45], [25, 55]]), atol=1.5, rtol=0)
    evaluate(model, objective := Recording(), clips, Recipe(mixed_precision=False))
    torch.testing.assert_close(objective.outputs[0], model(model.preprocessing.normalize(pixels)).mean(0))


def test_a_model_that_was_never_fitted_is_not_evaluated(ramp):
    with pytest.raises(ValueError, match="init_from_data"):
        evaluate(tiny_model(num_classes=4), Classification(), Images(ramp, RULE))


class Signed(Pixels):
    """Leaves a file named for each process that reads it."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def load(self, index, augment):
        (self.folder / str(os.getpid())).touch()
        return super().load(index, augment)


@pytest.mark.filterwarnings("ignore:This DataLoader")
def test_one_set_of_workers_serves_a_whole_run_and_ends_with_it(tmp_path, monkeypatch):
    recipe, others = Recipe(1, 2, 8, mixed_precision=False, workers=0), set(multiprocessing.active_children())
    train(alone := tiny_vit("avg"), Classification(), Pixels(), Pixels(), None, recipe)
    monkeypatch.setattr(batches, "_workers_for", lambda _, __, most: Workers(most, pin=False))
    data = Signed(tmp_path), Signed(tmp_path)
    train(helped := tiny_vit("avg"), Classification(), *data, None, replace(recipe, workers=2))
    assert len({file.name for file in tmp_path.iterdir()} - {str(os.getpid())}) == 2
    assert set(multiprocessing.active_children()) <= others
    torch.testing.assert_close(helped.state_dict(), alone.state_dict(), atol=0, rtol=0)


def test_a_job_that_is_held_to_a_few_cores_starts_no_more_workers(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    assert batches._workers_for(Pixels(), torch.device("cuda"), 16).count == 3


def test_a_reading_that_another_has_replaced_does_not_go_on_with_the_others_batches():
    loader = Loader(Pixels(), create_accelerator(), 0)
    next(first := loader.in_order(4))
    next(loader.in_order(2))
    with pytest.raises(RuntimeError, match="other batches"):
        next(first)


UNGUARDED_SCRIPT = """
import torch
from attn_vlad.data.samples import Features
from attn_vlad.training.batches import Loader, create_accelerator
class Mine(Features):
    def load(self, index, augment):
        assert torch.utils.data.get_worker_info() or index == 0
        return super().load(index, augment)
loader = Loader(Mine(torch.arange(600.0)[:, None], None, torch.zeros(600)), create_accelerator(), 1)
loader.workers.count = 1
print(sum(int(batch.x.sum()) for batch in loader.in_order(2)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a script needs its guard")
def test_workers_do_not_run_the_user_s_script_again(tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == [str(sum(range(600)))], result.stderr


@pytest.mark.filterwarnings("ignore:This DataLoader")
def test_workers_that_are_spawned_read_an_epoch_of_many_batches(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda: "spawn")
    loader = Loader(Features(torch.arange(600.0)[:, None], None, torch.zeros(600)), create_accelerator(), 1)
    loader.workers.count, others = 1, set(multiprocessing.active_children())
    assert sum(int(batch.x.sum()) for batch in loader.in_order(2)) == sum(range(600))
    (worker,) = set(multiprocessing.active_children()) - others
    assert isinstance(worker, multiprocessing.get_context("spawn").Process)
    loader.workers.stop()
