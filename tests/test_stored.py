"""What each version of the stored formats wrote still opens, whole.

`python -m tests.test_stored FOLDER` writes a new set. For each new version, add the formats that changed and
expected.safetensors under tests/stored. Never change an old set. With `--index` it writes only the indices, which
need no expected values.
"""

import os
import shutil
import sqlite3
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import attn_vlad as av
from attn_vlad.data.samples import Features
from attn_vlad.retrieval import Summary, UnusableIndexError
from attn_vlad.retrieval.describing import patches
from attn_vlad.retrieval.storing import listing
from attn_vlad.training import Classification, Recipe, loop, train

from .photos import frame, swap, write_photos, write_video

STORED = Path(__file__).parent / "stored"
SMALL = {"pretrained": False, "backbone_options": {"widths": [4, 6]}}
POOL = {"num_clusters": 3, "attention": "both", "non_local": ["dot", "softmax", "covariance"], "non_local_dim": 4}
RATES = {"pool_lr": 1e-2, "gate_lr": 1e-3, "head_lr": 1e-2, "weight_decay": 0.05, "sharpness": 0.25, "dropout": 0.0}


def run(folder, tensors):
    torch.manual_seed(0)
    model, data = (
        av.create_model("five_conv", num_classes=2, **SMALL, **POOL),
        Features(tensors["x"], None, tensors["y"]),
    )
    recipe = Recipe(frozen_epochs=3, epochs=0, batch_size=8, mixed_precision=False, **RATES)
    train(model, Classification(), data, data, folder, recipe)
    return model.head.weight.detach()


def write(folder):
    torch.manual_seed(0)
    images = torch.rand(12, 3, 32, 32)
    isa = av.StackedISA(1, 4, (4, 2), drop=0.2, image_size=32).fit(images, steps=4)
    members = [av.create_model(source, **POOL) for source in (av.MultiScale("five_conv", [0], **SMALL), isa)]
    model = av.combine_models([member.init_from_data(images) for member in members]).fit_whitening(images, 5)
    model.reset_head(2).eval().save_pretrained(folder / "model")
    tensors = {
        "images": images[:2],
        "logits": model(images[:2]),
        "x": torch.randn(16, 2, 2, 6),
        "y": torch.arange(16) % 2,
    }

    tensors["head"] = run(folder / "whole", tensors)
    with mock.patch.object(loop._Run, "_report", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        run(folder / "run", tensors)
    for leftover in ("whole", "run/logs"):
        shutil.rmtree(folder / leftover)
    save_file({name: tensor.detach().clone() for name, tensor in tensors.items()}, folder / "expected.safetensors")
    write_indices(folder)


def write_indices(folder):
    for name in ("index", "video_index"):
        shutil.rmtree(folder / name, ignore_errors=True)
    torch.manual_seed(0)
    with av.Index.create(folder / "index", av.create_model("five_conv", **SMALL, **POOL), full_precision=True) as index:
        index.add([frame(seed) for seed in range(3)], ["é", 7, "third"], [{"pose": [1.5]}, None, "text"])
        model = index.model
    with av.Index.create(folder / "video_index", model, patches=False, full_precision=True) as index:
        index.update(write_video(folder / "videos/clip.avi", range(3)).parent, fps=2)
        index.catalogue.set(folder=b"/videos")
        index.catalogue.sql.execute("VACUUM")  # No trace of this machine's path stays.


def each_version_of(part):
    folders = sorted(path.parent for path in STORED.glob(f"*/{part}"))
    return pytest.mark.parametrize("stored", folders, ids=lambda folder: folder.name, indirect=True)


@pytest.fixture
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / request.param.name)


@each_version_of("model")
def test_a_saved_model_gives_the_same_outputs(stored):
    expected = load_file(stored / "expected.safetensors")
    torch.testing.assert_close(
        av.load_model(stored / "model")(expected["images"]), expected["logits"], atol=1e-3, rtol=0
    )


@each_version_of("index")
def test_an_index_gives_the_same_matches_and_grows(stored):
    index = av.Index.open(stored / "index", full_precision=True)
    assert {photo.id: photo.metadata for photo in index} == {"é": {"pose": [1.5]}, 7: None, "third": "text"}
    for seed, (id, row) in enumerate(zip(["é", 7, "third"], index.catalogue.rows(), strict=True)):
        seen, held = index.encode(frame(seed)), index.searcher.stored([row], with_patches=True)[0]
        torch.testing.assert_close(seen.descriptor, held.descriptor, atol=0.02, rtol=0)
        torch.testing.assert_close(patches.unpack(seen.patches), patches.unpack(held.patches), atol=0.02, rtol=0)
        assert index.search(seen)[0].id == id
    assert index.info()["format_version"] == int(stored.name)  # Reading upgrades nothing.
    index.add([frame(seed) for seed in range(3, 8)])
    assert index.search(frame(1))[0].id == 7
    assert index.info()["format_version"] == 3
    assert [photo.metadata for photo in index][:3] == [{"pose": [1.5]}, None, "text"]
    config = stored / "index/network/config.json"
    config.write_text(config.read_text().replace('"area"', '"stretch"'))
    with pytest.raises(UnusableIndexError, match=r"config\.json"):
        av.Index.open(stored / "index").search(frame(1))


@each_version_of("video_index")
def test_an_index_of_a_video_without_patches_knows_its_frames(stored):
    index = av.Index.open(stored / "video_index", full_precision=True)
    best = index.search(frame(1))[0]
    assert (best.id, best.path, best.time) == ("clip.avi#t=0.500", stored / "videos/clip.avi", 0.5)
    write_video(stored / "videos/new.avi", range(5, 7))
    assert (index.update().added, len(index)) == (2, 5)
    assert not index.info()["patches"]


@each_version_of("index")
def test_an_upgrade_keeps_what_is_stored_and_gives_a_new_index_s_tables(stored, tmp_path):
    index = av.Index.open(stored / "index")
    new = av.Index.create(tmp_path / "new", index.model)

    def content(catalogue):
        blobs = [catalogue.all(f"SELECT * FROM {table}") for table in ("descriptors", "patches")]
        return blobs, catalogue.vocabulary(), catalogue.entries(catalogue.rows())

    def tables(catalogue):
        indexes = catalogue.all("SELECT name, sql FROM sqlite_master WHERE type = 'index' ORDER BY name")
        return indexes, catalogue.all("PRAGMA table_info(photos)"), catalogue.version()

    before = content(index.catalogue)
    index.remove([])
    assert (content(index.catalogue), tables(index.catalogue)) == (before, tables(new.catalogue))
    index.add(write_video(tmp_path / "clip.avi", [8]))
    assert index.search(frame(8))[0].time == 0


def version_1_of_files(tmp_path, rows):
    """The stored index, whose three frames are files: `rows` gives (seed, id, file, metadata) as version 1 did."""
    path, folder = shutil.copytree(STORED / "1/index", tmp_path / "index"), write_photos(tmp_path / "photos", range(3))
    for seed in range(3):
        os.utime(folder / f"00{seed}.png", (seed, seed))
    with sqlite3.connect(path / "catalogue.sqlite") as sql:
        for seed, id, name, metadata in rows:
            file = folder / f"00{seed}.png"
            status = (file.stat().st_size, file.stat().st_mtime_ns, listing.file_digest(file))
            values = (os.fsencode(id), os.fsencode(name), isinstance(name, str), *status, metadata)
            row = sql.execute("INSERT INTO photos VALUES (NULL, ?, ?, ?, ?, ?, ?, 96, 64, ?)", values).lastrowid
            for table in ("descriptors", "patches"):
                sql.execute(f"INSERT INTO {table} SELECT ?, data FROM {table} WHERE row = ?", (row, seed + 1))
        settings = {"count": 3 + len(rows), "folder": bytes(folder), "folder_from_index": b"../photos"}
        sql.executemany("INSERT OR REPLACE INTO settings VALUES (?, ?)", settings.items())
    return av.Index.open(path, full_precision=True), folder


def test_an_upgrade_reads_no_unchanged_file_and_merges_photos_that_were_stored_twice(tmp_path, monkeypatch):
    names = [f"00{seed}.png" for seed in range(3)]
    paths = [tmp_path / "photos" / name for name in names]
    rows = [(0, paths[0], paths[0], '"zero"'), (1, "door", paths[1], None), (2, paths[2], paths[2], '"added"')]
    rows += [(0, names[0], names[0], None), (1, names[1], names[1], None), (2, names[2], names[2], '"indexed"')]
    index, _ = version_1_of_files(tmp_path, rows)
    with monkeypatch.context() as patch:
        patch.setattr(listing, "file_digest", None)
        assert index.update() == Summary()
    swap(paths[0], paths[1])
    assert index.update() == Summary(moved=2)
    assert {photo.id: (photo.path, photo.metadata) for photo in index if photo.path} == {
        "001.png": (paths[1], "zero"),
        "door": (paths[0], None),
        "002.png": (paths[2], "indexed"),
        str(paths[2]): (paths[2], "added"),
    }
    assert len(index) == 7


def test_version_1_follows_a_swap_and_frees_disk_space(tmp_path):
    rows = [(seed, f"00{seed}.png", f"00{seed}.png", str(seed)) for seed in range(3)]
    index, folder = version_1_of_files(tmp_path, rows)
    swap(folder / "000.png", folder / "001.png")
    assert index.update() == Summary(moved=2)
    for _ in range(2):
        index.add(frame(5), "large", "x" * 1_000_000)
        index.remove("large")
        assert index.info()["bytes"] < 200_000
    assert {photo.id: photo.metadata for photo in index if photo.path} == {"000.png": 1, "001.png": 0, "002.png": 2}


@each_version_of("run")
def test_a_checkpoint_resumes_to_the_same_weights(stored, monkeypatch):
    expected = load_file(stored / "expected.safetensors")
    monkeypatch.setattr(loop, "initialize", None)  # A run that began anew would call it.
    torch.testing.assert_close(run(stored / "run", expected), expected["head"], atol=1e-4, rtol=0)


if __name__ == "__main__":
    (write_indices if "--index" in sys.argv else write)(Path(sys.argv[1]).resolve())
