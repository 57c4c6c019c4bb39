"""A robot's calls: encode a frame once, search with filters, add."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import create_autospec

import numpy as np
import pytest
import torch
from PIL import Image

import attn_vlad as av
from attn_vlad.retrieval import Summary
from attn_vlad.retrieval.catalogue import Catalogue
from attn_vlad.retrieval.describing.encoder import Encoder
from attn_vlad.retrieval.searching import codes, resident
from attn_vlad.retrieval.searching.matching import Query
from attn_vlad.retrieval.storing import vocabulary

from .photos import count_backbone_photos, fitted_model, frame, tiny_model, write_photos


@pytest.fixture(scope="module")
def model():
    return fitted_model(image_size=48)


@pytest.fixture
def index(tmp_path, model):
    return av.Index.build([frame(seed) for seed in range(6)], tmp_path / "index", model, full_precision=True)


def ids(matches):
    return [match.id for match in matches]


def test_an_encoded_frame_is_searched_and_added_without_the_backbone(index):
    expected, calls = index.search(frame(9)), count_backbone_photos(index)
    seen = index.encode(frame(9))
    assert index.search(seen) == expected
    assert index.add(seen, metadata={"step": 9}) == Summary(added=1)
    assert index.describe(seen).equal(seen.descriptor)
    assert len(calls) == 1
    assert index.search(frame(9))[0] == av.Match(6, None, pytest.approx(1, abs=0.02), {"step": 9})
    index.add(iter([index.encode(frame(10)), frame(11), *index.encode([frame(12), frame(13)])]))
    assert [best.id for (best,) in index.search(map(frame, range(10, 14)), 1)] == [7, 8, 9, 10]


def test_an_encoded_frame_outlasts_refits(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "SETTLED", 8)
    index = av.Index.create(tmp_path / "index", tiny_model(image_size=48), full_precision=True)
    early = index.encode(frame(99))
    assert index.search(early) == []
    for seed in range(9):
        index.add(index.encode(frame(seed)))
    expected = index.search(frame(99), rerank=False)
    assert [m.score for m in index.search(early, rerank=False)] == pytest.approx([m.score for m in expected], abs=1e-4)
    index.add(early)
    stored = index.catalogue.descriptors(index.catalogue.last_rows(1))
    assert torch.cosine_similarity(stored, index.describe([frame(99)])) > 0.999


def test_an_encoded_frame_suits_only_an_index_of_its_model(index, model, tmp_path):
    seen, twin = index.encode(frame(3)), av.Index.create(tmp_path / "twin", model)
    twin.add(seen)
    assert ids(twin.search(frame(3))) == [0]
    other = av.Index.create(tmp_path / "other", fitted_model(image_size=64))
    for call in (other.search, other.add, other.describe):
        with pytest.raises(ValueError, match="encoded by another model"):
            call([frame(0), seen])
    assert len(other) == 0


def test_an_encoded_file_is_added_as_it_was_when_it_was_read(index, tmp_path):
    index.update(folder := write_photos(tmp_path / "photos", [20]))
    Image.fromarray(frame(21)).save(folder / "new.png")
    seen = index.encode(folder / "new.png")
    Image.fromarray(frame(22)).save(folder / "new.png")
    index.add(seen)
    assert index.search(frame(21))[0].path == folder / "new.png"
    assert index.update() == Summary(added=1)


@pytest.mark.parametrize("rerank", [True, False])
def test_a_match_is_a_query_that_needs_no_network(index, rerank, monkeypatch):
    expected = index.search([frame(2), frame(4)], rerank=rerank)
    matches = [found[0] for found in expected]
    assert list(map(ids, index.search([matches[0], frame(4)], rerank=rerank))) == list(map(ids, expected))
    monkeypatch.setattr(Encoder, "__init__", None)
    found = av.Index.open(index.path).search(matches[0], rerank=rerank)
    assert [match.score for match in found] == pytest.approx([match.score for match in expected[0]], abs=0.01)
    index.remove(matches[1])
    with pytest.raises(KeyError, match="no photo 4"):
        index.search(matches)


@pytest.mark.parametrize("compressed", [False, True])
def test_filters_apply_before_the_shortlist_is_cut(index, compressed, monkeypatch):
    """The robot stands still, so its last frames would fill any shortlist."""
    if compressed:
        monkeypatch.setattr(codes, "TRAINED_FROM", 30)
    seen = index.encode(frame(3))
    index.add([seen] * 130)
    assert index.info()["search"] == ("compressed" if compressed else "exact")
    for filters in ({"skip_last": 130}, {"exclude": range(6, 136)}, {"skip_last": 100, "exclude": range(6, 36)}):
        found = ids(index.search(seen, 9, **filters))
        assert (found[0], sorted(found)) == (3, [*range(6)])
    index.remove(135)
    assert sorted(ids(index.search(seen, 9, skip_last=131))) == [0, 1, 2, 3]
    assert index.search(seen, skip_last=999) == []


def test_exclude_takes_ids_paths_and_matches_and_min_score_cuts(index, tmp_path):
    index.add(file := write_photos(tmp_path / "photos", [3]) / "003.png", "door")
    everything = index.search(frame(3), 9)
    for exclude in ("door", file, everything[ids(everything).index("door")], ["door", "unknown"]):
        assert ids(index.search(frame(3), 9, exclude=exclude)) == [id for id in ids(everything) if id != "door"]
    assert 0 not in ids(index.search(frame(0), exclude=0))
    assert index.search(frame(3), 9, min_score=everything[3].score) == everything[:4]
    for name, value in (("skip_last", -1), ("rerank", -1), ("min_score", float("nan"))):
        with pytest.raises(ValueError, match=name):
            index.search(frame(3), **{name: value})


def test_a_frame_takes_no_more_sql_in_a_long_stream_and_starts_no_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "SETTLED", 4)
    index = av.Index.build([frame(seed) for seed in range(60)], tmp_path / "index", tiny_model(image_size=48))

    def steps_of_a_frame():
        index.search(frame(0))
        steps = []
        with monkeypatch.context() as patch:
            patch.setattr(ThreadPoolExecutor, "submit", None)
            patch.setattr(Catalogue, "vocabulary", None)
            index.catalogue.sql.set_progress_handler(lambda: steps.append(None), 1)
            index.search(seen := index.encode(frame(50)), skip_last=5)
            index.add(seen, metadata=1)
        index.catalogue.sql.set_progress_handler(None, 1)
        return len(steps)

    early = steps_of_a_frame()
    index.add([index.encode(frame(51))] * 1500)
    assert steps_of_a_frame() < 1.3 * early


def test_a_chunk_is_written_while_the_next_is_described(index, monkeypatch):
    calls, overlapped, put = count_backbone_photos(index), threading.Event(), Catalogue.put
    index.encoder().model.backbone.register_forward_hook(lambda *_: overlapped.set() if len(calls) > 32 else None)
    monkeypatch.setattr(Catalogue, "put", lambda *arguments: put(*arguments) if overlapped.wait(20) else 1 / 0)
    assert index.add([frame(seed) for seed in range(10, 50)]).added == 40
    monkeypatch.setattr(Catalogue, "put", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        index.add([frame(0)] * 33)


def test_the_backbone_and_the_pool_get_tensors_that_they_can_view(index):
    model, inputs = index.encoder().model, []
    for part in (model.backbone, model.pool):
        part.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    index.encoder()._batch = 2
    index.encode([frame(0), frame(1)])
    assert [x.is_contiguous() for x in inputs] == [True, True]


def test_photos_are_read_ahead_for_a_gpu_and_keep_their_order(index):
    encoder, pulled = index.encoder(), []
    encoder.chunks_ahead = 2
    seen = index.encode([frame(seed) for seed in range(3)])
    chunks = encoder.encode(pulled.append(None) or seen[place % 3] for place in range(130))
    first = next(chunks)
    assert (len(first), len(pulled)) == (32, 96)
    results = first + [photo for chunk in chunks for photo in chunk]
    assert [photo.patches for photo in results] == [seen[place % 3].patches for place in range(130)]


@pytest.mark.parametrize("has_room", [True, False])
def test_a_gpu_ranks_as_the_cpu_and_keeps_the_descriptors_that_fit(index, monkeypatch, has_room):
    queries = index.encode([frame(0)[8:], frame(1, (64, 96))])
    gpu, index.searcher.gpu = index.searcher.gpu or torch.device("cpu"), None
    expected = index.search(queries)
    index.searcher.gpu = gpu
    index.search(queries)
    if not has_room:
        monkeypatch.setattr(resident, "_MAX_BYTES", 1)
    reads, comparisons = (create_autospec(f, side_effect=f) for f in (Catalogue.descriptors, Query.evidence_together))
    monkeypatch.setattr(Catalogue, "descriptors", reads)
    monkeypatch.setattr(Query, "evidence_together", comparisons)
    for found, wanted in zip(index.search(queries), expected, strict=True):
        assert ids(found) == ids(wanted)
        assert [match.score for match in found] == pytest.approx([match.score for match in wanted], abs=1e-5)
    assert (reads.call_count, comparisons.call_count) == (0 if has_room else 1, 2)


def test_counts_and_seeds_may_come_from_numpy(index, tmp_path):
    assert sorted(ids(index.search(frame(0), skip_last=np.int64(4)))) == [0, 1]
    assert index.search(frame(0), skip_last=2**70) == []
    assert len(av.Index.build([frame(0)], tmp_path / "seeded", tiny_model(image_size=48), seed=np.int64(1))) == 1


def test_frames_reach_the_disk_after_ctrl_c_at_the_start_of_a_transaction(index, monkeypatch):
    """Python raises it when the statement returns, which may have waited long for another process."""

    class Interrupted(sqlite3.Connection):
        def execute(self, statement, *values):
            cursor = super().execute(statement, *values)
            if statement == "BEGIN IMMEDIATE" and signals:
                raise signals.pop()
            return cursor

    signals = [KeyboardInterrupt()]
    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Interrupted))
    with av.Index.open(index.path) as robot:
        with pytest.raises(KeyboardInterrupt):
            robot.add(frame(10))
        robot.add(frame(11))
    assert len(index) == 7
