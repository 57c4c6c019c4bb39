"""Videos in an index, and as queries."""

import os
import shutil
from fractions import Fraction

import numpy as np
import pytest

import attn_vlad as av
from attn_vlad.data.images import PhotoError
from attn_vlad.retrieval import Summary

from .photos import count_backbone_photos, fitted_model, frame, swap, write_photos, write_video


@pytest.fixture(scope="module")
def model():
    return fitted_model(image_size=48)


@pytest.fixture
def index(tmp_path, model):
    """Of two photos, in a folder that also has a video of three seconds."""
    write_video(tmp_path / "photos/walk.avi", range(10, 16))
    return av.Index.build(write_photos(tmp_path / "photos", range(2)), tmp_path / "index", model)


def frames(index):
    assert len(index) == len(list(index))
    return sorted(photo.id for photo in index if photo.time is not None)


def best(index, seed):
    match = index.search(frame(seed))[0]
    return match.path.name, match.time, match.metadata


@pytest.mark.parametrize("suffix", [".avi", ".mp4", ".mkv"])
@pytest.mark.parametrize(
    ("own", "fps", "numbers"),
    [(10, 1, [0, 10]), (10, 4, [0, 3, 5, 8, 10]), (10, 99, range(12)), (30, 30, range(12)), (30, 10, [0, 3, 6, 9])],
)
def test_frames_come_at_the_rate_with_their_times(own, fps, numbers, suffix, tmp_path):
    found = list(av.video_frames(write_video(tmp_path / f"clip{suffix}", range(12), own), fps))
    assert [one.time for one in found] == [round(number / own, 3) for number in numbers]
    assert max(np.abs(one.pixels - frame(n).astype(int)).mean() for one, n in zip(found, numbers, strict=True)) < 10


def test_videos_beside_photos_wait_for_a_frame_rate_which_is_then_remembered(index):
    assert (len(index), index.update()) == (2, Summary())
    assert index.add(index.folder).added == len(index.search(index.folder)) == 2
    assert index.update(fps=1) == Summary(added=3)
    assert frames(index) == ["walk.avi#t=0.000", "walk.avi#t=1.000", "walk.avi#t=2.000"]
    write_video(index.folder / "later/run.mp4", range(20, 24))
    assert av.Index.open(index.path).update() == Summary(added=2)
    assert [best(index, seed) for seed in (14, 22, 1)] == [
        ("walk.avi", 2, None),
        ("run.mp4", 1, None),
        ("001.png", None, None),
    ]


def test_an_unchanged_video_is_not_decoded_again(index, monkeypatch):
    index.add(index.folder / "walk.avi", metadata="sunny", fps=2)
    monkeypatch.setattr("cv2.VideoCapture", None)
    assert index.update() == index.add(index.folder / "walk.avi") == Summary()
    (index.folder / "walk.avi").rename(moved := index.folder / "stroll.avi")
    assert index.update() == Summary(moved=6)
    os.utime(moved, (1, 1))
    assert index.update(shutil.move(index.folder, index.folder.with_name("elsewhere"))) == Summary(moved=6)
    assert frames(index)[-1] == "stroll.avi#t=2.500"
    assert best(index, 13) == ("stroll.avi", 1.5, "sunny")


def test_another_rate_describes_only_the_frames_that_are_new(index):
    index.update(fps=1)
    assert index.update(fps=2) == Summary(added=3)
    assert index.update(fps=0.5) == Summary(removed=4)
    assert frames(index) == ["walk.avi#t=0.000", "walk.avi#t=2.000"]
    assert index.add(index.folder / "walk.avi", metadata="noted") == Summary()
    assert best(index, 14) == ("walk.avi", 2, "noted")


def test_edited_swapped_and_deleted_videos(index):
    write_video(index.folder / "run.avi", range(100, 150))
    index.update(fps=1)
    swap(index.folder / "run.avi", index.folder / "walk.avi")
    assert index.update() == Summary(moved=28)
    write_video(index.folder / "run.avi", range(30, 34))
    assert index.update() == Summary(added=2, removed=1)
    assert [best(index, seed) for seed in (32, 148)] == [("run.avi", 1, None), ("walk.avi", 24, None)]
    (index.folder / "walk.avi").unlink()  # Most of the index, but one file: no drive has gone.
    assert index.update() == Summary(removed=25)
    index.remove(index.folder / "run.avi")
    assert frames(index) == []


def test_an_interrupted_video_goes_on_at_its_rate(index):
    def interrupt(done, total):
        assert (done, total) == (32, 70)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        index.add(write_video(index.folder / "long.avi", range(100, 170)), fps=2, progress=interrupt)
    assert index.update() == Summary(added=38)
    assert len(frames(index)) == 70


def test_a_folder_of_nothing_but_videos_and_one_that_was_added_first(tmp_path, model):
    clip = write_video(tmp_path / "videos/clip.avi", range(4))
    assert frames(av.Index.build(clip.parent, tmp_path / "built", model)) == ["clip.avi#t=0.000", "clip.avi#t=1.000"]
    index = av.Index.build(clip, tmp_path / "index", model, fps=2)
    assert frames(index)[1] == f"{clip}#t=0.500"
    assert index.update(clip.parent) == Summary()
    assert frames(index) == [f"clip.avi#t={time:.3f}" for time in (0, 0.5, 1, 1.5)]


def test_videos_do_not_hide_that_all_photos_are_gone(index):
    for file in index.folder.glob("*.png"):
        file.unlink()
    with pytest.raises(FileNotFoundError, match="no photos"):
        index.update()


def test_frames_that_are_added_one_by_one_keep_their_times_and_outlive_their_video(index):
    clip, calls = index.folder / "walk.avi", count_backbone_photos(index)
    for one in av.video_frames(clip, 2):
        index.add(index.encode(one))
    assert (frames(index), len(calls), best(index, 13)) == ([*range(6)], 6, ("walk.avi", 1.5, None))
    assert index.update(fps=1) == Summary(added=3)
    clip.unlink()
    assert index.update() == Summary(removed=3)
    assert best(index, 12) == ("walk.avi", 1, None)


def test_a_video_as_a_query(index, tmp_path):
    clip = write_video(tmp_path / "query.mp4", [1, 1, 0, 1])
    assert [best.id for (best,) in index.search(clip, 1)] == ["001.png", "000.png"]
    assert len(index.search(clip, fps=2)) == 4
    with pytest.raises(PhotoError, match="give it alone"):
        index.search([frame(0), clip])


def test_odd_and_broken_videos(index):
    odd = (index.folder / "walk.avi").rename(index.folder / os.fsdecode(b"caf\xe9 %d.AVI"))
    (index.folder / "broken.mp4").write_text("no")
    (index.folder / "cut.avi").write_bytes((content := odd.read_bytes())[: len(content) * 3 // 4])
    summary = index.update(fps=2)
    assert 6 < summary.added < 12
    assert summary.skipped == [f"{index.folder / 'broken.mp4'}: no frame of it can be decoded"]
    assert best(index, 15) == (odd.name, 2.5, None)
    for name in ("broken.mp4", "absent.mp4"):
        for call in (index.add, index.search):
            with pytest.raises(PhotoError, match=name):
                call(index.folder / name)
    with pytest.raises(ValueError, match="no id"):
        index.add(odd, "walk")
    for fps in (0, float("nan")):
        with pytest.raises(ValueError, match="fps"):
            index.update(fps=fps)


def test_joined_recordings_whose_clock_starts_again_are_read_whole(tmp_path):
    parts = [write_video(tmp_path / f"{start}.mpg", range(start, start + 50), 25).read_bytes() for start in (0, 50)]
    (joined := tmp_path / "joined.mpg").write_bytes(b"".join(parts))
    found = list(av.video_frames(joined))
    assert [one.time for one in found] == [0, 1, 2, 3]
    assert np.abs(found[3].pixels - frame(75).astype(int)).mean() < 15
    assert [one.time for one in av.video_frames(joined, 25)] == [number / 25 for number in range(100)]


def test_frames_that_come_later_share_the_metadata_of_their_video(index):
    def metadata():
        return [photo.metadata for photo in index if photo.time is not None]

    index.add(clip := index.folder / "walk.avi", metadata="sunny")
    index.update(fps=2)
    assert metadata() == ["sunny"] * 6
    write_video(clip, range(10, 18))
    index.update()
    assert metadata() == ["sunny"] * 8
    index.add(clip, fps=0.5)
    index.add(clip, fps=1, replace=True)
    assert metadata() == ["sunny"] * 4
    index.add(write_video(clip, range(30, 40)), replace=True)
    assert metadata() == [None] * 5


def test_a_video_on_a_drive_that_is_not_mounted_is_kept(index):
    index.add(clip := write_video(index.folder / "drive/long.avi", range(100, 121)), fps=2, metadata="noted")
    clip.unlink()
    assert index.update() == Summary(missing=21)
    assert index.update(prune=True) == Summary(removed=21)


@pytest.mark.parametrize("fps", [np.float32(2), np.int64(2), Fraction(2)])
def test_a_rate_is_any_kind_of_number(index, fps):
    assert index.add(write_video(index.folder / "run.avi", range(20, 22)), fps=fps) == Summary(added=2)
    assert index.update(fps=fps) == Summary(added=6)
    write_video(index.folder / "later.avi", range(30, 33))
    assert index.update() == Summary(added=3)


def test_a_removed_frame_comes_back_like_a_removed_photo(index):
    index.update(fps=1)
    index.remove(["walk.avi#t=1.000", "000.png"])
    assert index.update() == Summary(added=2)
