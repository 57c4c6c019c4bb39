"""Deep, odd, RAW and large files: the scene reaches the model, in the index and in training."""

import io
import os
import struct
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

import attn_vlad as av
from attn_vlad.backbones import Preprocessing
from attn_vlad.data import images
from attn_vlad.data.images import PhotoError, load_pixels
from attn_vlad.data.samples import Images
from attn_vlad.data.splits import Labelled

from .photos import frame, tiny_model

SAME_SIZE = Preprocessing((0, 0, 0), (1, 1, 1), (64, 96))
COLOUR = frame(0)
GREY = COLOUR[..., 0]
pillow_heif.register_heif_opener()


def difference(photo, expected):
    found = load_pixels(photo, SAME_SIZE).values.permute(1, 2, 0).numpy()
    return np.abs(found - np.atleast_3d(expected).astype(float)).mean()


def for_training(path):
    return Images(Labelled([path], torch.zeros(1), []), SAME_SIZE).load(0, False)[0].float()


def write(path, values, **options):
    if path.suffix == ".tif":
        tifffile.imwrite(path, values, **{"photometric": "rgb" if values.ndim == 3 else "minisblack"} | options)
    elif path.suffix == ".ppm":
        path.write_bytes(b"P%d 96 64 65535\n" % (6 if values.ndim == 3 else 5) + values.astype(">u2").tobytes())
    elif path.suffix == ".jxl":
        path.write_bytes(imagecodecs.jpegxl_encode(values, lossless=True, **options))
    else:
        path.write_bytes(imagecodecs.png_encode(values.copy()))
    return path


# The file's name, its type, and the values of black and white. These fill a usual range, and come out exactly.
USUAL = [
    *((name, "u2", 0, white) for name in ("a.png", "a.tif", "a.ppm", "a.jxl") for white in (255, 1023, 4095)),
    *(("a.tif", dtype, 0, white) for dtype in ("i2", "i4", "u4", "f4") for white in (255, 4095)),
    ("a.tif", "f8", 0, 1),
    ("a.tif", "f2", 0, 1),
]
BANDS = [
    ("a.png", "u2", 51521, 51821),
    ("a.png", "u2", 3300, 3900),
    ("a.tif", "f4", 288.15, 303.15),
    ("a.tif", "f4", -1, 1),
    ("a.tif", "f4", 0, 1e-6),
    ("a.tif", "f4", 0, 1.02),
    ("a.tif", "i2", -900, -300),
    ("a.tif", "u4", 0, 2**32 - 1),
    ("a.tif", "u4", 4e9, 4e9 + 600),
]


@pytest.mark.parametrize("scene", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize(("name", "dtype", "black", "white"), USUAL + BANDS)
def test_a_deep_file_gives_what_its_8_bit_copy_does(name, dtype, black, white, scene, tmp_path):
    values = black + scene / 255 * (white - black)
    path = write(tmp_path / name, (values if "f" in dtype else values.round()).astype(dtype))
    tolerance = 0 if (name, dtype, black, white) in USUAL else 4
    assert difference(path, scene) <= tolerance
    assert (for_training(path) - for_training(write(tmp_path / "8.png", scene))).abs().mean() <= tolerance


@pytest.mark.parametrize("marker", [0, 65535, -9999, np.nan, np.inf, -3.4e38])
def test_missing_and_hot_pixels_do_not_flatten_a_thermal_frame(marker, tmp_path):
    values = (30000 + GREY * 2.0).astype("f4")
    values[:, :24] = marker
    values[5, 50:54] = 100, 9000, 45000, 60000
    found = load_pixels(write(tmp_path / "a.tif", values), SAME_SIZE).values[0].numpy()
    assert np.abs(found - GREY.astype(float))[6:, 24:].mean() < 6


@given(st.sampled_from(["u2", "i4", "f4"]), st.integers(0, 60000), st.integers(255, 5000))
def test_no_band_of_values_loses_the_scene(dtype, black, spread):
    image = Image.fromarray((black + GREY / 255 * spread).round().astype(dtype))
    found = load_pixels(image, SAME_SIZE).values[0].numpy()
    assert np.ptp(found) >= 127
    assert np.corrcoef(found.ravel(), GREY.ravel())[0, 1] > 0.99


@pytest.mark.parametrize(("dtype", "white"), [("<u2", 65535), (">u2", 65535), ("u2", 4095), ("f4", 1)])
def test_min_is_white_is_not_inverted(dtype, white, tmp_path):
    path = write(tmp_path / "a.tif", ((255 - GREY) * (white / 255)).astype(dtype), photometric="miniswhite")
    assert difference(path, GREY) == 0
    if dtype != ">u2":  # Pillow 11 cannot open this one.
        assert difference(Image.open(path), GREY) == 0


def test_a_deep_tiff_in_planes_with_alpha_turned_and_compressed(tmp_path):
    alpha = np.full((64, 96), 65535, "u2")
    alpha[:8] = 0
    planes = np.moveaxis(np.rot90(np.dstack([COLOUR.astype("u2") * 16, alpha])), 2, 0)
    options = {"planarconfig": "separate", "compression": "lzw", "extratags": [(274, "H", 1, 6)]}
    path = write(tmp_path / "a.tif", planes, extrasamples=["unassalpha"], **options)
    assert difference(path, np.where(alpha[..., None], COLOUR, 255)) < 1


def encoded(kind, **options):
    """Stored on its side, with the tag that turns it upright."""
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(COLOUR)).save(file := io.BytesIO(), kind, **{"exif": exif.tobytes()} | options)
    return file.getvalue()


def with_segment(marker, body):
    return JPEG[:2] + struct.pack(">BBH", 255, marker, len(body) + 2) + body + JPEG[2:]


def with_chunk(kind, body, at=33, checksum=None):
    checksum = zlib.crc32(kind + body) if checksum is None else checksum
    return PNG[:at] + struct.pack(">I", len(body)) + kind + body + struct.pack(">I", checksum) + PNG[at:]


JPEG, PNG, WEBP = encoded("JPEG", quality=95), encoded("PNG"), encoded("WEBP", lossless=True)
JPEGS = {
    "plain": JPEG,
    "progressive": encoded("JPEG", quality=95, progressive=True),
    "restarts": encoded("JPEG", quality=95, restart_marker_blocks=2),
}
MP4 = b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom" + b"\xff\xc0\0\x05" + np.random.default_rng(0).bytes(5000)
ODD = {
    **{f"{name} JPEG without its end": (content[:-2], content) for name, content in JPEGS.items()},
    **{f"{name} JPEG, then a video": (content[:-2] + MP4, content) for name, content in JPEGS.items()},
    "JPEG with half its end": (JPEG[:-1], JPEG),
    "short JFIF segment": (with_segment(0xE0, b"JFIF\0"), JPEG),
    "short Adobe segment": (with_segment(0xEE, b"Adobe"), JPEG),
    "short ICC segment": (with_segment(0xE2, b"ICC_PROFILE\0"), JPEG),
    "PNG comment with a wrong checksum": (with_chunk(b"tEXt", b"a\0b", checksum=1), PNG),
    "PNG with a huge comment": (with_chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(3 << 20))), PNG),
    "PNG with a huge comment last": (with_chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(3 << 20)), -12), PNG),
    "PNG with a short resolution": (with_chunk(b"pHYs", b"1"), PNG),
    "PNG with an odd chunk name": (with_chunk(b"a b ", b"1"), PNG),
    "PNG cut in a last comment": (with_chunk(b"tEXt", b"a\0" + bytes(99), -12)[:-60], PNG),
    "WebP with a wrong length": (WEBP[:4] + struct.pack("<I", 99999) + WEBP[8:], WEBP),
    "WebP cut in its last chunk": (encoded("WEBP", lossless=True, xmp=b"x" * 99)[:-50], WEBP),
}


@pytest.mark.parametrize("case", ODD)
def test_a_photo_whose_pixels_are_all_there_is_read_upright(case, tmp_path):
    odd, clean = tmp_path / "odd.jpg", tmp_path / "clean.jpg"
    odd.write_bytes(ODD[case][0])
    clean.write_bytes(ODD[case][1])
    assert torch.equal(load_pixels(odd, SAME_SIZE).values, load_pixels(clean, SAME_SIZE).values)
    assert torch.equal(for_training(odd), for_training(clean))


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_unreadable_exif_data_leaves_the_photo_as_stored(kind, tmp_path):
    Image.fromarray(COLOUR).save(tmp_path / "a.png", kind, exif=b"Exif\0\0no TIFF header", lossless=True)
    assert difference(tmp_path / "a.png", COLOUR) == 0


@pytest.mark.parametrize("name", [*JPEGS, "png", "webp", "deep.png", "deep.tif", "deep.ppm", "deep.jxl"])
def test_a_photo_that_lacks_pixels_is_still_refused(name, tmp_path):
    whole = (JPEGS | {"png": PNG, "webp": WEBP}).get(name)
    whole = whole or write(tmp_path / name, COLOUR.astype("u2") * 257).read_bytes()
    cuts = [whole[: len(whole) * tenths // 10] for tenths in range(1, 10)]
    if name == "restarts":
        cuts += [whole[: whole.rindex(b"\xff\xd3")], whole[: whole.rindex(b"\xff\xd3") + 2], cuts[6] + bytes(9999)]
    if name == "progressive":
        cuts.append(whole[: whole.rindex(b"\xff\xc4")])
    for cut in cuts:
        (tmp_path / "cut").write_bytes(cut)
        with pytest.raises(PhotoError, match="cut"):
            load_pixels(tmp_path / "cut", SAME_SIZE)


def write_dng(path, scene, orientation=1):
    """What a sensor with sRGB's primaries behind an RGGB filter records."""
    linear = (scene / 255) ** 2.2 * 4095
    rows, columns = np.indices(scene.shape[:2])
    from_xyz = [3.2406, -1.5372, -0.4986, -0.9689, 1.8758, 0.0415, 0.0557, -0.2040, 1.0570]
    tags = [
        (274, "H", 1, orientation),
        (33421, "H", 2, (2, 2)),
        (33422, "B", 4, (0, 1, 1, 2)),
        (50706, "B", 4, (1, 4, 0, 0)),
        (50717, "H", 1, 4095),
        (50721, "2i", 9, [part for value in from_xyz for part in (round(value * 10000), 10000)]),
        (50728, "2I", 3, (1,) * 6),
    ]
    mosaic = linear[rows, columns, rows % 2 + columns % 2].astype("u2")
    tifffile.imwrite(path, mosaic, photometric=32803, extratags=tags)
    return path


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (6, 1), (3, 2), (8, 3)])
def test_a_raw_file_is_developed_upright(orientation, turns, tmp_path):
    path = write_dng(tmp_path / "a.DNG", np.rot90(frame(0, (384, 256)), turns), orientation)
    assert difference(path, COLOUR) < 16
    assert load_pixels(path, SAME_SIZE).original_size == (384, 256)


def test_raw_and_jpeg_xl_files_are_indexed_and_a_broken_one_is_counted(tmp_path):
    (photos := tmp_path / "photos").mkdir()
    write(photos / "0.png", frame(0))
    write(photos / "1.jxl", frame(1))
    write_dng(photos / "2.DNG", frame(2, (384, 256)))
    (photos / "3.CR2").write_bytes(b"not a photo" * 99)
    with av.Index.create(tmp_path / "index", tiny_model()) as index:
        (skipped,) = index.update(photos).skipped
        assert "3.CR2" in str(skipped)
        assert [index.search(frame(seed))[0].id for seed in range(3)] == ["0.png", "1.jxl", "2.DNG"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_develops_raw_files_after_its_parent_did(tmp_path):
    # Imported before torch, LibRaw keeps an OpenMP of its own.
    script = (
        "import rawpy, sys, torch, attn_vlad as av; from attn_vlad.backbones import Preprocessing\n"
        "read = lambda files: av.read_photo(files[0], Preprocessing((0,), (1,), (256, 384)))\n"
        "loader = torch.utils.data.DataLoader(\n"
        "    sys.argv[1:], num_workers=1, collate_fn=read, timeout=20, multiprocessing_context='fork')\n"
        "assert torch.equal(read(sys.argv[1:]), next(iter(loader)))"
    )
    path = write_dng(tmp_path / "a.dng", frame(0, (384, 256)))
    subprocess.run([sys.executable, "-c", script, path], check=True, env=os.environ | {"OMP_NUM_THREADS": "2"})


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("shape", [(16, 24), (8, 8), (90, 160), (33, 700), (9000, 3)])
@pytest.mark.parametrize("name", ["bare.jxl", "boxed.jxl", "float.tif"])
def test_the_limit_on_pixels_holds_exactly_for_other_decoders(name, shape, tmp_path, monkeypatch):
    options = {"usecontainer": name == "boxed.jxl"} if name.endswith("jxl") else {}
    path = write(tmp_path / name, np.zeros(shape, "u1" if options else "f8"), **options)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", shape[0] * shape[1] // 2)
    assert load_pixels(path, SAME_SIZE).original_size == shape[::-1]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS - 1)
    with pytest.raises(PhotoError, match="exceeds limit"):
        load_pixels(path, SAME_SIZE)


def test_a_large_image_is_reduced_in_strips_to_the_same_scene(tmp_path, monkeypatch):
    pixels = np.dstack([frame(0, (1531, 1021)), frame(1, (1531, 1021))[..., 0]])
    Image.fromarray(pixels).save(path := tmp_path / "a.png", compress_level=1)
    whole = load_pixels(path, SAME_SIZE).values.permute(1, 2, 0).numpy()
    monkeypatch.setattr(images, "_LARGE", 10_000, raising=False)
    monkeypatch.setattr(images, "_STRIP", 50_000, raising=False)
    assert difference(path, whole) < 1
    image, size = images.read_image(path, SAME_SIZE)
    assert (image.size, size) == ((307, 205), (1531, 1021))


@pytest.fixture
def huge(tmp_path, monkeypatch):
    """A PNG that claims 256 megapixels, and a decoder that logs when it runs and takes none of that memory."""
    header = b"IHDR" + struct.pack(">II", 16000, 16000) + PNG[24:29]
    (path := tmp_path / "huge.png").write_bytes(PNG[:12] + header + zlib.crc32(header).to_bytes(4) + PNG[33:])

    def load(_):
        with (tmp_path / "log").open("ab", buffering=0) as log:
            log.write(b"(")
            time.sleep(0.05)
            log.write(b")")
        raise OSError("no pixels")

    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", load)
    return path


def _fail_to_read(paths):
    with pytest.raises(PhotoError, match="no pixels"):
        load_pixels(paths[0], SAME_SIZE)


@pytest.mark.filterwarnings("ignore:This DataLoader")
@pytest.mark.parametrize("readers", ["threads", "workers"])
def test_huge_files_are_decoded_one_at_a_time(readers, huge, tmp_path):
    if readers == "threads":
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(_fail_to_read, [[huge]] * 4))
    else:
        list(
            torch.utils.data.DataLoader(
                [huge] * 4, num_workers=4, collate_fn=_fail_to_read, multiprocessing_context="fork"
            )
        )
    log = (tmp_path / "log").read_text()
    assert log.count("(") >= 4
    assert "((" not in log


def test_usual_files_are_decoded_side_by_side(tmp_path, monkeypatch):
    path, together, resize = write(tmp_path / "a.png", COLOUR), threading.Barrier(4, timeout=30), images._resized
    monkeypatch.setattr(images, "_resized", lambda *arguments: (together.wait(), resize(*arguments))[1])
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(difference, [path] * 4, [COLOUR] * 4)) == [0] * 4
