"""Photos as people have them."""

import os
import struct

import cv2
import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image

from attn_vlad.backbones import Preprocessing
from attn_vlad.data.folders import walk_photos
from attn_vlad.data.images import PhotoError, load_pixels

from .photos import frame

SAME_SIZE = Preprocessing((0, 0, 0), (1, 1, 1), (64, 96))
pillow_heif.register_heif_opener()


def difference(photo, expected, preprocessing=SAME_SIZE):
    return np.abs(load_pixels(photo, preprocessing).values.permute(1, 2, 0).numpy() - expected.astype(float)).mean()


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((f"a.{suffix}", "RGB") for suffix in ("JPG", "png", "tif", "webp", "HEIC", "avif", "bmp", "ppm")),
        *(("a.png", mode) for mode in ("RGBA", "P", "L", "LA")),
        ("a.gif", "P"),
        ("a.jpg", "CMYK"),
        ("a.tif", "CMYK"),
    ],
)
def test_formats_and_modes(name, mode, tmp_path):
    image = Image.fromarray(frame(0)).convert(mode)
    image.save(tmp_path / name, quality=95)
    assert difference(tmp_path / name, np.array(image.convert("RGB"))) < 7


@pytest.mark.parametrize(
    ("name", "dtype", "white"), [("a.png", "<u2", 65535), ("a.tif", ">u2", 65535), ("a.tif", "f4", 1)]
)
def test_deep_grey_is_scaled_not_clipped(name, dtype, white, tmp_path):
    grey = frame(0)[..., 0]
    Image.fromarray((grey * (white / 255)).astype(dtype)).save(tmp_path / name)
    assert difference(tmp_path / name, grey[..., None]) == 0


def test_transparent_pixels_are_white():
    assert difference(np.dstack([frame(0), np.zeros((64, 96), np.uint8)]), np.array(255)) == 0


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif", "a.heic"])
def test_exif_rotation(name, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(frame(0, (960, 640)))).save(tmp_path / name, exif=exif.tobytes(), quality=95)
    assert difference(tmp_path / name, frame(0)) < 4
    assert load_pixels(tmp_path / name, SAME_SIZE).original_size == (960, 640)


def test_a_malformed_exif_tag_does_not_cost_the_photo(tmp_path):
    # Orientation 6, then XResolution as text instead of a fraction.
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)
    Image.fromarray(np.rot90(frame(0))).save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags, quality=95)
    assert difference(tmp_path / "a.jpg", frame(0)) < 4


def test_the_exif_tag_can_be_ignored(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(frame(0)).save(tmp_path / "a.jpg", exif=exif, quality=95)
    assert difference(tmp_path / "a.jpg", frame(0), Preprocessing((0, 0, 0), (1, 1, 1), (64, 96), use_exif=False)) < 4


def test_frames_in_memory_agree():
    pixels = frame(0)
    for photo in (
        pixels,
        pixels[..., ::-1].copy()[..., ::-1],
        Image.fromarray(pixels),
        torch.tensor(pixels).permute(2, 0, 1),
    ):
        assert difference(photo, pixels) == 0


@pytest.mark.parametrize(
    "photo", [frame(0) / 255, frame(0).transpose(2, 0, 1), torch.zeros(3, 8, 8), np.zeros((0, 4), "u1")]
)
def test_a_wrong_frame_is_refused(photo):
    with pytest.raises(ValueError, match=r"expected a frame as a uint8 array \[H,W,3\].*got"):
        load_pixels(photo, SAME_SIZE)


def test_broken_oversized_and_scripted_files_are_named(tmp_path, monkeypatch):
    Image.fromarray(frame(0)).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:900])
    (tmp_path / "empty.png").touch()
    (tmp_path / "script.jpg").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    for name, reason in [("cut.jpg", "truncated"), ("empty.png", "not an image"), ("script.jpg", "not an image")]:
        with pytest.raises(PhotoError, match=f"{name}.*{reason}"):
            load_pixels(tmp_path / name, SAME_SIZE)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(PhotoError, match=r"whole.jpg.*exceeds limit"):
        load_pixels(tmp_path / "whole.jpg", SAME_SIZE)


def test_the_walk_skips_litter_and_survives_loops(tmp_path):
    for name in ("a.JPG", "z/b.png", "._a.JPG", ".hidden/c.jpg", "@eaDir/d.jpg", "notes.txt", "folder.jpg/e.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "z/loop").symlink_to(tmp_path)
    (tmp_path / "z/up").symlink_to(tmp_path.parent)
    (tmp_path / "alias").symlink_to(tmp_path / "z")
    (tmp_path / "self.jpg").symlink_to(tmp_path / "self.jpg")
    os.mkfifo(tmp_path / "pipe.jpg")
    faults = []
    names = sorted(name for name, _ in walk_photos(tmp_path, lambda name, _: faults.append(name)))
    assert (names, faults) == (["a.JPG", "folder.jpg/e.jpg", "z/b.png"], ["self.jpg"])


def test_all_eight_exif_orientations_show_one_view(data_folder):
    files = sorted((data_folder / "image_formats/exif").glob("*.jpg"))
    upright = load_pixels(files[0], SAME_SIZE).values.permute(1, 2, 0).numpy()
    assert len(files) == 8
    assert max(difference(file, upright) for file in files) < 3


def test_pngsuite_agrees_with_opencv(data_folder):
    files = sorted((data_folder / "image_formats/pngsuite").glob("*.png"))
    assert len(files) > 100
    for file in files:
        raw = cv2.imread(str(file), cv2.IMREAD_UNCHANGED)
        values = np.atleast_3d(raw / np.iinfo(raw.dtype).max * 255)
        colour, alpha = values[..., :3][..., ::-1], values[..., 3:] / 255 if values.shape[2] == 4 else 1
        own_size = Preprocessing((0, 0, 0), (1, 1, 1), raw.shape[:2], "stretch")
        # OpenCV ignores the transparent value of a grey image.
        if file.name not in ("tbbn0g04.png", "tbwn0g16.png"):
            assert difference(file, colour * alpha + 255 * (1 - alpha), own_size) < 1, file.name
