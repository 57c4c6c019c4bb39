"""The index through its Python interface."""

import os
import shutil

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import attn_vlad as av
from attn_vlad.data.images import PhotoError, load_pixels
from attn_vlad.models.fitting import fit_to_sample
from attn_vlad.retrieval import Summary
from attn_vlad.retrieval.describing import encoder
from attn_vlad.retrieval.outputs.report import descriptor_shares
from attn_vlad.retrieval.searching import codes, vectors
from attn_vlad.retrieval.storing import storage, vocabulary

from .photos import frame, tiny_model, write_photos


@pytest.fixture
def index(tmp_path, model_folder):
    return av.Index.build(write_photos(tmp_path / "photos", range(8)), tmp_path / "index", model_folder)


def ids(index):
    return sorted((photo.id for photo in index), key=str)


@pytest.mark.parametrize("rerank", [True, False, 2])
def test_a_photo_finds_itself_through_the_fast_path(index, rerank, default_path_calls):
    matches = av.Index.open(index.path).search(index.folder / "003.png", k=99, rerank=rerank)
    assert (matches[0].id, matches[0].path) == ("003.png", index.folder / "003.png")
    assert matches[0].score == pytest.approx(1, abs=0.02)
    assert [match.score for match in matches] == sorted((match.score for match in matches), reverse=True)
    assert len(matches) == 8
    assert default_path_calls.total()


def test_a_query_is_pooled_once_unless_a_refit_overtakes_it(index, default_path_calls):
    index.search(frame(3))
    assert default_path_calls.total() == 1

    def overtaken():
        av.Index.open(index.path).add([frame(seed) for seed in range(20, 40)])
        yield frame(25)

    (answer,) = index.searcher.answer(overtaken(), 1, rerank=False)
    assert (answer.matches[0].id, answer.matches[0].score) == (5, pytest.approx(1, abs=0.02))


def test_describe_is_the_index_s_model(index):
    model, index = index.model, av.Index.open(index.path, full_precision=True)
    pixels = load_pixels(frame(20), model.preprocessing).values
    torch.testing.assert_close(index.describe(frame(20)), model(model.preprocessing.normalize(pixels[None]))[0])
    assert not model.pool.needs_fitting
    assert index.describe(index.folder).shape == (8, model.descriptor_size)


def test_an_update_handles_only_what_changed(index):
    folder = index.folder
    assert index.update() == Summary()
    write_photos(folder / "new", [8])
    Image.fromarray(frame(9)).save(folder / "001.png")
    (folder / "002.png").unlink()
    (folder / "003.png").rename(folder / "new/renamed.png")
    os.utime(folder / "004.png", (1, 1))
    assert index.update() == Summary(added=2, moved=2, removed=1)
    found = [matches[0].id for matches in index.search([frame(seed) for seed in (8, 9, 3)])]
    assert found == ["new/008.png", "001.png", "new/renamed.png"]
    assert index.update() == Summary()


@settings(max_examples=15)
@given(
    states=st.lists(st.dictionaries(st.sampled_from("abcdef"), st.integers(0, 5), min_size=1), min_size=2, max_size=3)
)
def test_after_any_edits_the_index_mirrors_its_folder(states, tmp_path_factory, model_folder):
    folder, index = tmp_path_factory.mktemp("photos"), av.Index.create(tmp_path_factory.mktemp("index"), model_folder)
    for time, state in enumerate(states):
        for file in folder.iterdir():
            file.unlink()
        for name, seed in state.items():
            Image.fromarray(frame(seed)).save(folder / f"{name}.bmp")  # All of one size.
            os.utime(folder / f"{name}.bmp", (time, time))
        index.update(folder, prune=True)
        assert ids(index) == sorted(f"{name}.bmp" for name in state)
        assert len(index) == len(state)
        for seed in set(state.values()):
            same = {match.id for match in index.search(frame(seed), 6) if match.score > 0.85}
            assert same == {f"{name}.bmp" for name in state if state[name] == seed}


def test_frames_with_ids_and_poses(tmp_path, model_folder):
    with av.Index.create(tmp_path / "map", model_folder) as index:
        assert index.search(frame(0)) == []
        index.add(frame(0), metadata={"pose": np.eye(2)})
        assert index.search(frame(5))[0].metadata == {"pose": [[1, 0], [0, 1]]}
        index.add(np.stack([frame(1), frame(2)]), ["door", np.int64(7)], [0, None])
        index.add(frame(3))
    index = av.Index.open(tmp_path / "map")
    assert ids(index) == [0, 7, 8, "door"]
    assert index.search(frame(1))[0] == av.Match("door", None, pytest.approx(1, abs=0.1), 0)
    with pytest.raises(ValueError, match="taken"):
        index.add([frame(4), frame(5)], [9, "door"])
    with pytest.raises(KeyError, match="99"):
        index.remove([7, 99])
    with pytest.raises(ValueError, match="uint8"):
        index.add([frame(4), frame(5) / 255])
    assert len(index) == 4
    index.add(frame(4), "door", replace=True)
    index.remove(7)
    assert 7 not in index
    assert index.search(frame(4))[0].id == "door"
    assert len(index.search(frame(2), 9)) == 3


def test_added_photos_outlive_an_update(index, tmp_path):
    outside = write_photos(tmp_path / "elsewhere", [20]) / "020.png"
    index.add([outside, frame(21), index.folder / "001.png"], metadata=[None, None, "kept"])
    Image.fromarray(frame(22)).save(index.folder / "001.png")
    assert index.update() == Summary(added=1)
    assert [index.search(frame(20))[0].path, index.search(frame(22))[0].metadata] == [outside, "kept"]
    index.remove([outside, index.folder / "002.png"])
    assert len(index) == 8


def test_an_index_moves_with_or_without_its_photos(index, tmp_path):
    (tmp_path / "moved").mkdir()
    shutil.move(index.folder, tmp_path / "moved")
    shutil.move(index.path, tmp_path / "moved")
    index = av.Index.open(tmp_path / "moved/index")
    assert index.search(frame(3))[0].path == tmp_path / "moved/photos/003.png"
    shutil.copytree(index.folder, tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(index.folder)
    assert index.search(frame(3))[0].id == "003.png"
    assert index.update(tmp_path / "copy") == Summary(moved=8)
    assert index.search(frame(3))[0].path == tmp_path / "copy/003.png"


def test_a_missing_empty_or_other_folder_does_not_empty_the_index(index, tmp_path):
    folder = index.folder
    other = write_photos(tmp_path / "other", [0])
    Image.fromarray(frame(30)).save(other / "001.png")
    with pytest.raises(ValueError, match="holds other photos"):
        index.update(other)
    shutil.rmtree(folder)
    with pytest.raises(OSError, match="no folder"):
        index.update()
    folder.mkdir()
    with pytest.raises(OSError, match="mounted"):
        index.update()
    assert index.update(write_photos(folder, [40])) == Summary(added=1, missing=8)
    assert index.update() == Summary(missing=8)
    assert index.update(prune=True) == Summary(removed=8)


def test_a_subfolder_does_not_replace_the_indexed_folder(index):
    write_photos(index.folder / "more", range(20, 30))
    index.update()
    with pytest.raises(ValueError, match=r"lacks \d of its photos"):
        index.update(index.folder / "more")
    assert index.update() == Summary()


def test_paths_may_start_at_home_and_name_a_photo_everywhere(index, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(write_photos(tmp_path / "home", [20])))
    assert len(index.add(["~/020.png", "~/absent.png"]).skipped) == 1
    match = index.search("~/020.png")[0]
    assert all(photo in index for photo in (match, match.id, match.path, "~/020.png"))
    index.model.save_pretrained("~/model")
    assert (tmp_path / "home/model/config.json").exists()
    index.remove(list(index))
    assert (len(index), bool(index)) == (0, True)


def test_an_empty_mount_point_keeps_its_photos(index):
    write_photos(index.folder, range(100, 125))
    write_photos(index.folder / "drive", range(20, 42))
    index.update()
    for file in (index.folder / "drive").iterdir():
        file.unlink()
    assert index.update() == Summary(missing=22)


def test_a_camera_may_refill_one_buffer(index):
    buffer = frame(0)
    index.add(np.copyto(buffer, frame(seed)) or buffer for seed in (20, 21))
    assert [matches[0].id for matches in index.search([frame(20), frame(21)])] == [0, 1]


def test_photos_behind_a_broken_link_are_kept(index, tmp_path):
    (index.folder / "drive").symlink_to(write_photos(tmp_path / "drive", [20, 21]))
    assert index.update().added == 2
    index.add(index.search(frame(20))[0].path)
    shutil.rmtree(tmp_path / "drive")
    assert len(index.update().skipped) == 1
    assert len(index) == 10


def test_odd_photos_are_indexed_and_unreadable_ones_named(tmp_path, model_folder):
    folder = write_photos(tmp_path / "photos", [0])
    names = ["café 写真.PNG", "<script>'\";--.png", os.fsdecode(b"latin\xe9.png"), "dot.png", "panorama.png"]
    for name, size in zip(names, [(96, 64), (64, 96), (50, 50), (1, 1), (4000, 40)], strict=True):
        Image.fromarray(frame(len(name), size)).save(folder / name)
    (folder / "broken.jpg").write_text("no")
    index = av.Index.create(tmp_path / "index", model_folder)
    summary = index.update(folder)
    assert (summary.added, len(summary.skipped)) == (6, 1)
    assert "broken.jpg" in summary.skipped[0]
    assert [index.search(folder / name)[0].id for name in names] == names
    with pytest.raises(PhotoError, match=r"broken\.jpg"):
        index.search(folder / "broken.jpg")


def test_a_young_index_refits_as_it_doubles_and_then_keeps_its_vocabulary(tmp_path, model_folder, monkeypatch):
    monkeypatch.setattr(vocabulary, "SETTLED", 12)
    reader, fits = av.Index.create(tmp_path / "index", model_folder), set()
    for seed in range(26):
        with av.Index.open(reader.path) as index:
            index.add(frame(seed))
            fits.add(index.catalogue.setting("fitted_on"))
        assert [matches[0].id for matches in reader.search([frame(0), frame(seed)], rerank=False)] == [0, seed]
    assert fits == {1, 2, 4, 8, 12}


@pytest.mark.parametrize("pool", ["netvlad", "gem"])
def test_a_model_s_own_vocabulary_is_kept(pool, tmp_path):
    model = tiny_model(pool=pool).init_from_data(torch.randn(4, 3, 80, 80))
    index = av.Index.build([frame(seed) for seed in range(4)], tmp_path / "index", model)
    torch.testing.assert_close(index.model.state_dict(), model.state_dict())
    assert index.search(frame(2))[0].id == 2
    assert av.Index.create(index.path, model).info()["vocabulary"] == "the model's own"
    with pytest.raises(ValueError, match="another model"):
        av.Index.create(index.path, tiny_model(num_clusters=5))


def test_a_large_index_compresses_itself(tmp_path, model_folder, monkeypatch):
    monkeypatch.setattr(codes, "TRAINED_FROM", 50)
    monkeypatch.setattr(codes.Trained, "candidates", 10)
    index = av.Index.build([frame(seed) for seed in range(120)], tmp_path / "index", model_folder)
    cache = index.path / storage.COMPRESSED
    assert (index.info()["search"], cache.exists()) == ("compressed", True)
    index.add(frame(120))
    index.remove(range(10))

    def check(index):
        assert [m[0].id for m in index.search([frame(seed) for seed in range(10, 121)], 1, rerank=False)] == [
            *range(10, 121)
        ]
        assert len(index.search(frame(0), 200)) == 111

    with monkeypatch.context() as patch:
        patch.setattr(vectors.Vectors, "start", None)
        check(av.Index.open(index.path))
    cache.write_bytes(cache.read_bytes()[:-9] + bytes(9))
    assert vectors.Vectors.load(cache, index.searcher._cache_tokens(), 111, index.info()["descriptor_size"]) is None
    check(av.Index.open(index.path))


@pytest.fixture
def large(tmp_path, model_folder, monkeypatch):
    monkeypatch.setattr(codes, "TRAINED_FROM", 30)
    return av.Index.build([frame(seed) for seed in range(30)], tmp_path / "index", model_folder)


def test_compressing_is_announced_and_a_reader_stores_a_missing_cache(large, monkeypatch, caplog):
    large.add(frame(30))
    assert "compressing the descriptors of 31 photos" in caplog.text
    cache = large.path / storage.COMPRESSED
    for spoil in (cache.unlink, lambda: cache.write_bytes(b"damaged")):
        spoil()
        with storage.write_lock(large.path):  # It does not compete with a writer for that.
            av.Index.open(large.path).search(frame(3))
        with monkeypatch.context() as patch:
            patch.setattr(vectors.Vectors, "start", None)
            assert av.Index.open(large.path).search(frame(3))[0].id == 3


@pytest.mark.parametrize("obstacle", ["read-only", "busy"])
def test_a_reader_that_cannot_store_the_cache_answers_and_says_so_once(large, obstacle, caplog):
    large.add(frame(30))
    (large.path / storage.COMPRESSED).unlink()
    reader = av.Index.open(large.path)
    reader.catalogue.one(f"PRAGMA query_only = {obstacle == 'read-only'}")
    with large.catalogue.transaction(write=obstacle == "busy"):
        assert [reader.search(frame(seed))[0].id for seed in (3, 4)] == [3, 4]
    assert caplog.text.count("search.cache was not stored") == 1


def test_removing_photos_frees_their_disk_space(large):
    large.add([frame(seed) for seed in range(30, 130)])
    before = (large.path / storage.CATALOGUE).stat().st_size
    large.remove(range(10, 130))
    assert (large.path / storage.CATALOGUE).stat().st_size < before / 3
    assert not (large.path / storage.COMPRESSED).exists()
    assert large.search(frame(3))[0].id == 3


def test_photos_in_unsupported_formats_are_counted(index, tmp_path, caplog):
    (raw := index.folder / "raw").mkdir()
    for name in ("a.GPR", "b.gpr", "c.PSD", "notes.txt", ".hidden.gpr"):
        (raw / name).touch()
    assert index.update().unsupported == index.add(index.folder).unsupported == {".gpr": 2, ".psd": 1}
    assert caplog.text.count("(2 .gpr, 1 .psd)") == 2
    for call in (index.update, index.search):
        with pytest.raises(FileNotFoundError, match=r"only photos in formats.*2 \.gpr"):
            call(raw)


def test_names_reach_python_s_logging_as_text(index, caplog):
    (index.folder / "\x1b[2J.jpg").touch()
    assert "\x1b" in index.update().skipped[0]
    assert r"\x1b[2J.jpg" in caplog.messages[0]


def test_the_same_weights_in_another_backbone_are_another_model(tmp_path):
    av.Index.create(tmp_path / "index", tiny_model())
    with pytest.raises(ValueError, match="another model"):
        av.Index.create(tmp_path / "index", tiny_model(backbone_options={"num_heads": 4}))


@pytest.mark.parametrize("order", ["k_major", "d_major"])
def test_shares_add_up_and_point_at_the_patches_in_common(order):
    model, features = tiny_model(non_local="dot", order=order), torch.randn(6, 6, 64)
    fit_to_sample(model, torch.randn(999, 64), 0, 1.0)
    other = torch.cat([features[:3], torch.randn(3, 6, 64)])
    own, theirs = model.describe_features(torch.stack([features, other])).detach()
    shares = descriptor_shares(model, features, theirs)
    torch.testing.assert_close(shares.sum(), own @ theirs)
    assert shares[:3].sum() > 3 * shares[3:].sum()


@pytest.mark.parametrize("ignore_exif", [False, True])
def test_one_exif_rule_holds_for_photos_and_queries(ignore_exif, tmp_path, model_folder):
    exif, stored = Image.Exif(), Image.fromarray(frame(0))
    exif[0x0112] = 6
    stored.save(tagged := tmp_path / "tagged.png", exif=exif)
    av.Index.build([frame(0), np.rot90(frame(0), -1)], tmp_path / "index", model_folder, ignore_exif=ignore_exif)
    index = av.Index.open(tmp_path / "index")
    assert [matches[0].id for matches in index.search([tagged, Image.open(tagged)])] == [int(not ignore_exif)] * 2
    if not ignore_exif:
        with pytest.raises(ValueError, match="EXIF"):
            av.Index.create(index.path, ignore_exif=True)


@pytest.mark.parametrize("options", [{"features": "key:1"}, {"eps": 0.1}, {"order": "d_major"}, {"image_size": 96}])
def test_the_same_weights_under_other_options_are_another_model(options, index):
    with pytest.raises(ValueError, match="another model"):
        av.Index.create(index.path, tiny_model(**options))


def test_a_query_that_gives_nan_is_refused(tmp_path):
    model = tiny_model().init_from_data(torch.randn(4, 3, 80, 80))
    index = av.Index.build([frame(0), frame(1)], tmp_path / "index", model)
    index.encoder().model.pool.centroids.data.fill_(torch.nan)
    with pytest.raises(PhotoError, match="NaN"):
        index.search(frame(0))


def test_an_index_knows_the_model_that_it_was_built_with(tmp_path):
    model = av.replace_pooling(timm.create_model("test_vit", dynamic_img_size=False), num_clusters=2, num_classes=0)
    av.Index.build([frame(0)], tmp_path / "index", model)
    assert len(av.Index.create(tmp_path / "index", model)) == 1


def test_bfloat16_spares_isa_s_filters_and_a_combined_model_s_pooling(monkeypatch):
    monkeypatch.setattr(encoder, "has_bfloat16", lambda _: True)
    images = torch.stack([torch.from_numpy(frame(seed, (80, 80))).permute(2, 0, 1) for seed in range(8)]) / 255
    isa = av.StackedISA(1, 8, (20, 10), drop=0.2, image_size=80).fit(images, steps=4)
    alone = av.create_model(isa, num_clusters=3).init_from_data(images)
    combined = av.combine_models([alone, tiny_model().init_from_data(images)])
    ((flat, _),) = encoder.Encoder(alone, torch.device("cpu")).encode([np.zeros((9, 9, 3), np.uint8), frame(0)])
    assert "nothing in it" in str(flat)
    assert next(encoder.Encoder(combined, torch.device("cpu")).encode([frame(0)]))[0].descriptor.any()
    lowered = {name for name, tensor in combined.named_parameters() if tensor.dtype == torch.bfloat16}
    assert lowered == {
        name for name, _ in combined.named_parameters() if name.startswith("backbone.members.1.backbone")
    }
    assert isa.first.weight.dtype == torch.float32


def test_an_iterator_of_frames_is_stored_as_it_comes(tmp_path, model_folder):
    index, waiting, reports = av.Index.create(tmp_path / "index", model_folder), [], []

    def video(count):
        for seed in range(count):
            waiting.append(seed - len(index))
            yield frame(seed)

    summary = index.add(video(150), range(500, 650), range(150), progress=lambda *report: reports.append(report))
    assert (summary.added, max(waiting), reports[-1]) == (150, 63, (150, 150))
    assert [(best.id, best.metadata) for (best,) in index.search(map(frame, (3, 140)), 1)] == [(503, 3), (640, 140)]
    with pytest.raises(ValueError, match="ids for each of 70 photos, got 66; the first 64 are in the index"):
        index.add(video(70), range(66))
