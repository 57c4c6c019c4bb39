"""Data sets on disk: folders, lists and videos."""

import cv2
import numpy as np
import pytest

from attn_vlad.backbones import Preprocessing
from attn_vlad.data import splits
from attn_vlad.data.images import PhotoError
from attn_vlad.data.samples import Clips
from attn_vlad.data.videos import read_frames

from .photos import write_photos


def write_video(path, length):
    """Frame i is red, with a brightness of 4·i."""
    path.parent.mkdir(parents=True, exist_ok=True)
    video = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 25, (48, 32))
    for number in range(length):
        video.write(np.full((32, 48, 3), (0, 0, 4 * number), np.uint8))
    video.release()
    return path


def frame_numbers(frames):
    return (frames[:, 0].float().mean((1, 2)) / 4).round().tolist()


def test_frames_are_rgb_and_spread_over_what_really_decodes(tmp_path):
    path = write_video(tmp_path / "a.avi", 40)
    assert frame_numbers(read_frames(path, 4)) == pytest.approx([5, 15, 25, 35], abs=1)
    content = path.read_bytes()
    start = content.index(b"movi")
    path.write_bytes(content[: start + (len(content) - start) // 2])
    numbers = frame_numbers(read_frames(path, 4))
    assert len(numbers) == 4
    assert 14 < numbers[-1] < 24
    path.write_bytes(b"")
    with pytest.raises(PhotoError, match=r"a\.avi"):
        read_frames(path, 4)


@pytest.mark.parametrize("length", [1, 3])
def test_a_short_video_is_masked(length, tmp_path):
    data = splits.Labelled([write_video(tmp_path / "a.avi", length)], None, [])
    clip, mask = Clips(data, Preprocessing((0, 0, 0), (1, 1, 1), (16, 16)), frames=5).load(0, augment=True)
    assert clip.shape == (3, 5, 16, 16)
    assert mask.tolist() == [True] * length + [False] * (5 - length)


def test_ucf101_labels_follow_the_class_list_for_the_classes_present(tmp_path, caplog):
    for name in ("Hammering/v_Hammering_g08_c01.avi", "HammerThrow/v_x_g08_c01.avi", "HammerThrow/v_x_g01_c01.avi"):
        write_video(tmp_path / "UCF-101" / name, 1)
    (tmp_path / "classInd.txt").write_bytes(b"1 Archery\r\n2 Hammering\r\n3 HammerThrow\r\n")
    (tmp_path / "trainlist01.txt").write_bytes(
        b"Archery/a.avi 1\r\nHammering/v_Hammering_g08_c01.avi 2\r\n"
        b"Hammering/gone.avi 2\r\nHammerThrow/v_x_g08_c01.avi 3\r\n"
    )
    (tmp_path / "testlist01.txt").write_bytes(b"HammerThrow/v_x_g01_c01.avi\r\n\r\n")
    training, test = splits.ucf101_splits(tmp_path)
    assert (training.classes, training.labels.tolist(), test.labels.tolist()) == (
        ["Hammering", "HammerThrow"],
        [0, 1],
        [1],
    )
    assert "missing videos of trainlist01.txt (1): Hammering/gone.avi" in caplog.text
    assert "classes without videos (1): Archery" in caplog.text
    with pytest.raises(FileNotFoundError, match="trainlist02"):
        splits.ucf101_splits(tmp_path, 2)


def test_the_official_ucf101_lists(data_folder):
    training, test = splits.ucf101_splits(data_folder / "ucf101")
    assert (len(training.files), test.labels.tolist()) == (18, list(range(9)))
    assert read_frames(test.files[0], 8).shape == (8, 3, 240, 320)


def test_ucf101_through_links(tmp_path, caplog):
    for name in ("A/1.avi", "A/2.avi", "A/extra.avi", "B/3.avi"):
        write_video(tmp_path / "disk/videos" / name, 1)
    (lists := tmp_path / "disk/lists").mkdir()
    for name, text in (("classInd", "1 A\n2 B"), ("trainlist01", "A/1.avi 1\nB/3.avi 2"), ("testlist01", "A/2.avi")):
        (lists / f"{name}.txt").write_text(text)
    (root := tmp_path / "data").mkdir()
    for name, target in (("UCF-101", "disk/videos"), ("ucfTrainTestlist", "disk/lists"), ("loop", "data")):
        (root / name).symlink_to(tmp_path / target)
    training, test = splits.ucf101_splits(root)
    assert training.files == [root / "UCF-101/A/1.avi", root / "UCF-101/B/3.avi"]
    assert (training.labels.tolist(), test.labels.tolist()) == ([0, 1], [0])
    assert f"videos in neither list (1): {root / 'UCF-101/A/extra.avi'}" in caplog.text


def test_validation_classes_are_numbered_as_in_training(tmp_path):
    for folder in ("train/a", "train/b", "val/b"):
        write_photos(tmp_path / folder, [0])
    assert splits.classification_splits(tmp_path)[1].labels.tolist() == [1]
    write_photos(tmp_path / "val/c", [0])
    with pytest.raises(ValueError, match="class c"):
        splits.classification_splits(tmp_path)


def test_held_out_photos_and_classes_do_not_overlap_with_training(tmp_path):
    for name in ("a", "b", "c", "train"):
        write_photos(tmp_path / name, range(15))
    training, validation = splits.classification_splits(tmp_path)
    assert 0 < len(validation.files) == 60 - len(training.files) < 15
    assert not set(training.files) & set(validation.files)
    assert [split.labels.unique().tolist() for split in splits.retrieval_splits(tmp_path)] == [[0, 2], [1, 3]]


def test_consecutive_grey_frames_come_from_the_middle(tmp_path):
    data = splits.Labelled([write_video(tmp_path / "a.avi", 40)], None, [])
    clip, _ = Clips(data, Preprocessing((0,), (1,), (16, 16)), frames=4, consecutive=True).load(0, augment=False)
    assert clip.shape == (1, 4, 16, 16)
    assert (clip.float().mean((0, 2, 3)) / (4 * 0.299)).tolist() == pytest.approx([18, 19, 20, 21], abs=1.2)
