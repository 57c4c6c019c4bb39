"""Crashes, full disks, rival processes and damage."""

import json
import os
import sqlite3
import subprocess
import sys
import time

import pytest
import torch

import attn_vlad as av
from attn_vlad.retrieval import UnusableIndexError
from attn_vlad.retrieval.storing import storage

from .photos import frame, tiny_model, write_photos
from .processes import torchrun

# Runs the command line, and dies or hangs just before its n-th call of a function.
INTERRUPTED = """
import os, signal, sys, time
from attn_vlad.cli import main
from attn_vlad.retrieval import catalogue
from attn_vlad.retrieval.storing import storage
how, target, nth = sys.argv[1:4]
owner = storage if target == "fingerprint" else catalogue.Catalogue
original, calls = getattr(owner, target), []
def interrupted(*args, **named):
    calls.append(None)
    if len(calls) == int(nth):
        os.kill(os.getpid(), signal.SIGKILL) if how == "kill" else (print(flush=True), time.sleep(100))
    return original(*args, **named)
setattr(owner, target, interrupted)
sys.argv[1:] = sys.argv[4:]
main()
"""


@pytest.fixture
def job(tmp_path, model_folder):
    return [
        "index",
        str(write_photos(tmp_path / "photos", range(80))),
        "-o",
        str(tmp_path / "index"),
        "--model",
        str(model_folder),
    ]


def finish(job):
    """Complete the job, check the index, and return how many photos were left to do."""
    index = av.Index.create(job[3], job[5])
    added = index.update(job[1]).added
    assert [matches[0].id for matches in index.search(job[1], 1, rerank=False)] == [
        f"{seed:03}.png" for seed in range(80)
    ]
    assert len(index) == 80
    return added


@pytest.mark.parametrize(
    ("target", "nth", "left"),
    [("fingerprint", 1, 80), ("put_descriptor", 40, 80), ("put", 70, 16), ("put_descriptor", 150, 0)],
    ids=["creating", "first-vocabulary", "third-chunk", "refit"],
)
def test_after_kill_9_the_same_command_finishes_the_job(job, target, nth, left):
    assert subprocess.run([sys.executable, "-c", INTERRUPTED, "kill", target, str(nth), *job]).returncode == -9
    if os.path.exists(job[3]):  # noqa: PTH110
        assert len(av.Index.open(job[3]).search(frame(0), 99)) == 80 - left
    assert finish(job) == left
    assert av.Index.open(job[3]).catalogue.setting("fitted_on") == 80


def test_a_full_disk_loses_nothing(job):
    index = av.Index.create(job[3], job[5])
    index.catalogue.sql.execute("PRAGMA max_page_count = 80")
    with pytest.raises(OSError, match="disk is full"):
        index.update(job[1])
    kept = len(av.Index.open(job[3]))
    assert 0 < kept < 80
    assert finish(job) == 80 - kept


def test_a_reader_searches_and_a_second_writer_is_refused_while_indexing(job):
    with subprocess.Popen(
        [sys.executable, "-c", INTERRUPTED, "hang", "put", "40", *job], stdout=subprocess.PIPE
    ) as writer:
        try:
            writer.stdout.readline()
            index, start = av.Index.open(job[3]), time.monotonic()
            assert len(index.search(frame(0), 99)) == 32
            with pytest.raises(UnusableIndexError, match="another process is writing"):
                index.add(frame(99))
            assert time.monotonic() - start < 90  # Neither waited for the writer.
        finally:
            writer.kill()
    assert finish(job) == 48


def test_two_processes_share_the_photos_and_give_one_index(job, tmp_path):
    (tmp_path / "photos/broken.jpg").touch()
    (script := tmp_path / "counted.py").write_text(
        "import os\n"
        "from attn_vlad.cli import main\n"
        "from attn_vlad.retrieval.describing import loading\n"
        "digest = loading.file_digest\n"
        "loading.file_digest = lambda path: os.write(1, os.environ['RANK'].encode()) and digest(path)\n"
        "main()\n"
    )
    result = torchrun(script, *job)
    assert result.stdout.count("0") + result.stdout.count("1") == 80
    assert 38 <= result.stdout.count("1") <= 42
    assert "80 new or changed, 1 skipped" in result.stderr
    alone, shared = av.Index.build(job[1], tmp_path / "alone", job[5]), av.Index.open(job[3])
    assert torch.cosine_similarity(alone.describe(frame(99)), shared.describe(frame(99)), dim=0) > 0.99
    assert [photo.id for photo in shared] == [photo.id for photo in alone]
    assert [matches[0].id for matches in shared.search([frame(3), frame(77)])] == ["003.png", "077.png"]


@pytest.mark.parametrize("is_folder", [False, True])
def test_an_index_is_never_written_over_something_else(is_folder, tmp_path, model_folder):
    precious = tmp_path / "out/thesis.txt" if is_folder else tmp_path / "out"
    precious.parent.mkdir(exist_ok=True)
    precious.write_text("mine")
    with pytest.raises(FileExistsError, match="not an index"):
        av.Index.create(tmp_path / "out", model_folder)
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [precious]
    assert precious.read_text() == "mine"


def _sql(statement):
    return lambda path: sqlite3.connect(path / storage.CATALOGUE).executescript(statement)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path / storage.CATALOGUE, 9000), "damaged"),
        (lambda path: os.truncate(path / storage.CATALOGUE, 0), "damaged"),
        (lambda path: (path / storage.CATALOGUE).write_bytes(os.urandom(9000)), "damaged"),
        (lambda path: (path / storage.CATALOGUE).unlink(), "not an index"),
        (_sql("UPDATE patches SET data = zeroblob(length(data))"), "checksum"),
        (_sql("UPDATE settings SET value = zeroblob(99) WHERE key = 'vocabulary'"), "vocabulary"),
        (_sql("DELETE FROM descriptors"), "checksum"),
        (_sql("PRAGMA user_version = 4"), "version 4.*upgrade"),
        (lambda path: os.truncate(path / "network/model.safetensors", 999), "damaged"),
        (lambda path: tiny_model(alpha=3).save_pretrained(path / "network"), "not the one"),
    ],
)
def test_a_damaged_or_newer_index_says_so(damage, message, tmp_path, model_folder):
    av.Index.build([frame(0), frame(1)], tmp_path / "index", model_folder).close()
    damage(tmp_path / "index")
    with pytest.raises(UnusableIndexError, match=message):
        av.Index.open(tmp_path / "index").search(frame(0))


@pytest.mark.parametrize(
    "edit",
    [
        lambda config: config["preprocessing"].update(resize="stretch"),
        lambda config: config["preprocessing"].update(use_exif=False),
        lambda config: config["pool"]["options"].update(normalize_input=False),
        lambda config: config["backbone"]["options"].update(num_heads=4),
    ],
)
def test_an_edit_of_the_model_s_config_is_caught_but_not_its_layout(edit, tmp_path, model_folder):
    av.Index.build([frame(0), frame(1)], tmp_path / "index", model_folder).close()
    config = json.loads((file := tmp_path / "index/network/config.json").read_text())
    file.write_text(json.dumps(config, sort_keys=True, indent=8), "utf-8-sig", newline="\r\n")
    assert av.Index.open(tmp_path / "index").search(frame(1))[0].id == 1
    edit(config)
    file.write_text(json.dumps(config))
    with pytest.raises(UnusableIndexError, match=r"network/config\.json is not the one"):
        av.Index.open(tmp_path / "index").search(frame(1))
