"""Every photo keeps its own metadata, and any id that the user gave it, whatever happens to its file."""

import os
import shutil
import tempfile
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from PIL import Image

import attn_vlad as av
from attn_vlad.retrieval import Summary

from .photos import frame, swap, tiny_model, write_photos


@pytest.fixture
def index(tmp_path, model_folder):
    """Of 000.png to 003.png, each with its number as metadata."""
    index = av.Index.build(write_photos(tmp_path / "photos", range(4)), tmp_path / "index", model_folder)
    index.add(index.folder, metadata=range(4))
    return index


def metadata(index):
    assert len(index) == len(list(index))
    return {photo.id: photo.metadata for photo in index}


def test_metadata_follows_a_swap(index):
    swap(index.folder / "000.png", index.folder / "001.png")
    assert index.update() == Summary(moved=2)
    assert metadata(index) == {"000.png": 1, "001.png": 0, "002.png": 2, "003.png": 3}
    assert index.search(frame(0))[0].id == "001.png"


@pytest.mark.parametrize("call", ["update", "add"])
@pytest.mark.parametrize("by_copying", [False, True])
def test_metadata_follows_a_renumbering(index, call, by_copying):
    for number in (3, 2, 1, 0):
        (shutil.copy if by_copying else shutil.move)(*(index.folder / f"00{n}.png" for n in (number, number + 1)))
    Image.fromarray(frame(9)).save(index.folder / "000.png")
    getattr(index, call)(index.folder)
    assert metadata(index) == {"000.png": None, "001.png": 0, "002.png": 1, "003.png": 2, "004.png": 3}


def test_a_swap_of_files_with_one_size_and_date_is_seen(tmp_path, model_folder):
    (folder := tmp_path / "photos").mkdir()
    for seed in range(2):
        Image.fromarray(frame(seed)).save(folder / f"{seed}.bmp")
        os.utime(folder / f"{seed}.bmp", (1, 1))
    index = av.Index.build(folder, tmp_path / "index", model_folder)
    swap(folder / "0.bmp", folder / "1.bmp")
    assert index.update() == Summary(moved=2)
    assert index.search(frame(0))[0].id == "1.bmp"


def test_a_rename_over_another_photo_takes_its_own_metadata_along(index):
    (index.folder / "000.png").replace(index.folder / "001.png")
    assert index.update() == Summary(moved=1, removed=1)
    assert metadata(index) == {"001.png": 0, "002.png": 2, "003.png": 3}


def test_a_backup_moved_over_its_original_changes_nothing(index):
    backup = shutil.copy(index.folder / "001.png", index.folder / "backup.png")
    index.update()
    backup.replace(index.folder / "001.png")
    index.update()
    assert metadata(index) == {f"00{number}.png": number for number in range(4)}


@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2])
def test_a_copy_starts_with_none_even_if_its_original_is_edited_or_renamed(index, copy):
    for number in range(2):
        copy(index.folder / f"00{number}.png", index.folder / f"copy{number}.png")
    Image.fromarray(frame(9)).save(index.folder / "000.png")
    (index.folder / "001.png").rename(index.folder / "renamed.png")
    index.update()
    copies = {"copy0.png": None, "copy1.png": None}
    assert metadata(index) == {"000.png": 0, "renamed.png": 1, "002.png": 2, "003.png": 3} | copies


def test_files_outside_the_folder_are_followed_too(index, tmp_path):
    first, second, third = av.list_photos([write_photos(tmp_path / "outside", [10, 11, 12])])
    index.add([first, second, third], metadata=[10, 11, 12])
    swap(first, second)
    index.add([first, second])
    third.rename(index.folder / "inside.png")
    index.update()
    assert metadata(index).items() >= {str(first): 11, str(second): 10, "inside.png": 12}.items()
    assert len(index) == 7


def test_a_photo_whose_name_was_taken_is_found_again(tmp_path, model_folder):
    first, second = av.list_photos([folder := write_photos(tmp_path / "photos", range(2))])
    index = av.Index.create(tmp_path / "index", model_folder)
    index.add(folder, metadata=range(2))
    second.rename(folder / "unseen.png")
    index.add(first.rename(second))
    index.update(folder)
    assert metadata(index) == {"001.png": 0, "unseen.png": 1}


def test_replacing_a_photo_drops_its_metadata(index, tmp_path):
    file = write_photos(tmp_path / "outside", [10]) / "010.png"
    index.add([frame(5), file], ["frame", "file"], ["frame's", "file's"])
    index.add([frame(6), file], ["frame", "file"], replace=True)
    assert (metadata(index)["frame"], metadata(index)["file"]) == (None, "file's")
    Image.fromarray(frame(11)).save(file)
    index.add(file, "file", replace=True)
    assert metadata(index)["file"] is None


@pytest.mark.parametrize("ids", [None, ["door", 7, "002.png"]])
@pytest.mark.parametrize("linked", [False, True])
def test_a_folder_that_was_added_is_not_indexed_twice(tmp_path, model_folder, ids, linked):
    photos = write_photos(tmp_path / ("drive" if linked else "photos/sub"), range(3))
    if linked:
        (tmp_path / "photos").mkdir()
        (tmp_path / "photos/sub").symlink_to(photos)
    index = av.Index.create(tmp_path / "index", model_folder)
    index.add(tmp_path / "photos", ids, range(3))
    assert index.update(tmp_path / "photos") == Summary()
    assert metadata(index) == dict(zip(ids or [f"sub/00{n}.png" for n in range(3)], range(3), strict=True))
    assert photos / "001.png" in index or linked


def test_an_id_stays_with_its_photo_and_hides_no_file(index):
    index.add(index.folder / "000.png", "door")
    index.add(frame(5), "later.png", "a frame")
    (index.folder / "000.png").rename(index.folder / "moved.png")
    Image.fromarray(frame(6)).save(index.folder / "later.png")
    assert index.update() == Summary(added=1, moved=1)
    assert [(m.id, m.path and m.path.name, m.metadata) for (m,) in index.search(map(frame, (0, 5, 6)), 1)] == [
        ("door", "moved.png", 0),
        ("later.png", None, "a frame"),
        ("./later.png", "later.png", None),
    ]
    assert len(index) == 6


def test_two_ids_for_one_file_both_follow_it(index):
    index.add([index.folder / "000.png"] * 2, ["a", "b"], ["A", "B"])
    (index.folder / "000.png").rename(file := index.folder / "moved.png")
    index.update()
    Image.fromarray(frame(9)).save(file)
    index.update()
    assert {(m.id, m.path, m.metadata) for m in index.search(frame(9), 2)} == {("a", file, "A"), ("b", file, "B")}


def test_a_file_that_a_camera_writes_again_and_again_keeps_every_frame(index):
    for seed in (10, 11, 12):
        Image.fromarray(frame(seed)).save(index.folder / "latest.png")
        index.add(index.folder / "latest.png", seed, {"time": seed})
    assert index.update() == Summary()
    found = [(m.id, m.path, m.metadata["time"]) for (m,) in index.search(map(frame, (10, 11, 12)), 1)]
    assert found == [(10, None, 10), (11, None, 11), (12, index.folder / "latest.png", 12)]


def test_a_hidden_file_that_was_added_outlives_an_update(index):
    index.add(write_photos(index.folder / ".private", [10]) / "010.png", metadata="kept")
    assert index.update() == Summary()
    assert metadata(index)[".private/010.png"] == "kept"


class Refilled:
    """Not an iterator, and gives one array every time."""

    def __init__(self, arrays):
        self.arrays = arrays

    def __iter__(self):
        buffer = np.empty_like(self.arrays[0])
        for array in self.arrays:
            np.copyto(buffer, array)
            yield buffer


def test_any_iterable_may_refill_one_buffer(index):
    frames = [frame(20), frame(21)]
    index.add(Refilled(frames), Refilled(np.array([7, 8])), Refilled(np.eye(2)))
    assert [(m.id, m.metadata) for (m,) in index.search(Refilled(frames), 1)] == [(7, [1, 0]), (8, [0, 1])]
    assert index.describe(Refilled(frames)).equal(index.describe(frames))


@dataclass(frozen=True)
class Photo:
    seed: int
    id: object = None
    """If the user gave one."""
    metadata: object = None
    indexed: bool = False


NAMES = st.sampled_from([f"{name}.bmp" for name in ("a", "b", "c", "d", "sub/a", "sub/e")])
PICK = st.integers(0, 99)


class IndexAgainstDictionary(RuleBasedStateMachine):
    """`files` and `frames` say what the index must hold. All files have one size, and many have one date."""

    def __init__(self, model):
        super().__init__()
        self.root = Path(tempfile.mkdtemp()).resolve()
        self.folder = self.root / "photos"
        (self.folder / "sub").mkdir(parents=True)
        self.index = av.Index.create(self.root / "index", model, full_precision=True)
        self.files, self.frames, self.numbers = {}, {}, count()
        # What the index has yet to see. Some pairs of changes leave no trace, such as an edit and then a rename.
        self.edited, self.moved, self.vacated, self.copied = set(), set(), set(), set()
        self.pending = False

    def teardown(self):
        self.index.close()
        shutil.rmtree(self.root)

    def write(self, name, same_date=False):
        Image.fromarray(frame(seed := next(self.numbers))).save(self.folder / name)
        if same_date:
            os.utime(self.folder / name, (1, 1))
        self.pending = True
        return seed

    def pick(self, number):
        return sorted(self.files)[number % len(self.files)]

    def update_if(self, condition):
        if condition:
            self.update()

    def id_of(self, name):
        return name if self.files[name].id is None else self.files[name].id

    @initialize(named=st.booleans(), same_date=st.booleans())
    def add_a_folder(self, named, same_date):
        for name in ("a.bmp", "b.bmp", "sub/a.bmp"):
            self.files[name] = Photo(self.write(name, same_date), f"id of {name}" if named else None, name, True)
        self.index.add(self.folder, [photo.id for photo in self.files.values()] if named else None, list(self.files))

    @rule(name=NAMES, same_date=st.booleans())
    def create_or_edit(self, name, same_date):
        self.update_if(name in self.moved | self.vacated | self.copied)
        seed = self.write(name, same_date)
        self.files[name] = replace(self.files.get(name, Photo(seed)), seed=seed)
        self.edited.add(name)

    @rule(source=PICK, to=NAMES)
    def rename(self, source, to):
        source = self.pick(source)
        self.update_if({source, to} & (self.edited | self.copied) or to in self.files)
        (self.folder / source).replace(self.folder / to)
        photo = self.files.pop(source)
        self.vacated |= {to} & self.files.keys()
        is_twin = to in self.files and photo.seed == self.files[to].seed
        if not is_twin or photo.id is not None or photo.metadata is not None:
            self.files[to] = photo
        self.moved |= {to}
        self.pending = True
        self.update_if(is_twin)

    @rule(first=PICK, second=PICK)
    def swap(self, first, second):
        first, second = self.pick(first), self.pick(second)
        if first != second:
            self.update_if({first, second} & (self.edited | self.copied))
            swap(self.folder / first, self.folder / second)
            self.files[first], self.files[second] = self.files[second], self.files[first]
            self.moved |= {first, second}
            self.pending = True

    @rule(source=PICK, to=NAMES, copy=st.sampled_from([shutil.copy, shutil.copy2]))
    def copy(self, source, to, copy):
        if to not in self.files:
            self.update_if(self.vacated)
            copy(self.folder / (source := self.pick(source)), self.folder / to)
            self.files[to] = Photo(self.files[source].seed)
            self.copied.add(to)
            self.pending = True

    @precondition(lambda self: len(self.files) > 1)
    @rule(name=PICK)
    def delete(self, name):
        self.update_if(self.pending)
        (self.folder / (name := self.pick(name))).unlink()
        del self.files[name]
        self.vacated.add(name)
        self.pending = True

    @rule(name=PICK, gives_id=st.booleans(), gives_metadata=st.booleans())
    def add_file(self, name, gives_id, gives_metadata):
        photo = self.files[name := self.pick(name)]
        id = f"id {next(self.numbers)}" if gives_id and photo.id is None else None
        pose = {"pose": next(self.numbers)} if gives_metadata else None
        self.index.add(self.folder / name, id, pose)
        self.files[name] = Photo(photo.seed, id or photo.id, pose or photo.metadata, True)

    @rule(id=st.sampled_from([0, 1, "frame"]), gives_metadata=st.booleans())
    def add_or_replace_frame(self, id, gives_metadata):
        seed = next(self.numbers)
        self.frames[id] = Photo(seed, id, [seed] if gives_metadata else None, True)
        self.index.add(frame(seed), id, self.frames[id].metadata, replace=True)

    @rule(name=PICK, by_path=st.booleans())
    def remove_file(self, name, by_path):
        self.update_if(self.pending)
        name = self.pick(name)
        self.index.remove(self.folder / name if by_path else self.id_of(name))
        self.files[name] = Photo(self.files[name].seed)
        self.check()
        self.copied.add(name)
        self.pending = True

    @precondition(lambda self: self.frames)
    @rule()
    def remove_frame(self):
        self.index.remove(self.frames.popitem()[0])

    @rule()
    def reopen(self):
        self.index.close()
        self.index = av.Index.open(self.index.path, full_precision=True)

    @rule()
    def update(self):
        self.index.update(self.folder, prune=True)
        self.files = {name: replace(photo, indexed=True) for name, photo in self.files.items()}
        self.edited, self.moved, self.vacated, self.copied = set(), set(), set(), set()
        self.pending = False
        self.check()

    def check(self):
        photos = {self.id_of(name): (self.folder / name, photo) for name, photo in self.files.items() if photo.indexed}
        photos |= {id: (None, photo) for id, photo in self.frames.items()}
        expected = {id: (path, photo.metadata) for id, (path, photo) in photos.items()}
        assert {match.id: (match.path, match.metadata) for match in self.index} == expected
        assert len(self.index) == len(photos)
        queries = [frame(photo.seed) for _, photo in photos.values()]
        for (_, photo), matches in zip(photos.values(), self.index.search(queries, 9, rerank=False), strict=True):
            same = {id for id, (_, other) in photos.items() if other.seed == photo.seed}
            assert {match.id for match in matches[: len(same)]} == same


def test_the_index_agrees_with_a_dictionary():
    model = tiny_model(image_size=32).init_from_data(torch.randn(16, 3, 32, 32))
    # Shrinking a failure would take minutes.
    brief = settings(max_examples=settings().max_examples // 3, stateful_step_count=30, phases=[Phase.generate])
    run_state_machine_as_test(lambda: IndexAgainstDictionary(model), settings=brief)
