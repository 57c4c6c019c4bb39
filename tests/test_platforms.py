"""Stand-ins for macOS, Windows and network drives."""

import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attn_vlad as av
from attn_vlad.retrieval.describing import patches
from attn_vlad.retrieval.searching.faiss_process import new_index

from .photos import frame, write_photos

# Takes itself for a Mac while the package loads.
ON_A_MAC = """
import sys, torch, attn_vlad.models, attn_vlad.data, filelock
sys.platform = "darwin"
from attn_vlad.retrieval import Index
from attn_vlad.retrieval.searching import codes
sys.platform = "linux"
from tests.photos import frame
codes.TRAINED_FROM = 20
index = Index.create(sys.argv[1], sys.argv[2])
for start, kind in ((0, "exact"), (20, "compressed")):
    index.add([frame(seed) for seed in range(start, start + 20)])
    assert index.info()["search"] == kind
    assert Index.open(index.path).search(frame(start + 3))[0].id == start + 3
assert "faiss" not in sys.modules
"""


def test_on_a_mac_faiss_and_torch_never_share_a_process(tmp_path, model_folder):
    result = subprocess.run(
        [sys.executable, "-c", ON_A_MAC, tmp_path / "index", model_folder],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr


def test_faiss_s_process_has_no_torch_gives_the_same_answers_and_is_replaced(tmp_path, model_folder, monkeypatch):
    index = av.Index.build([frame(seed) for seed in range(5)], tmp_path / "index", model_folder)
    expected = index.search(frame(9), rerank=False)
    monkeypatch.setattr("attn_vlad.retrieval.searching.faiss_process.SHARES_A_PROCESS", False)
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    index = av.Index.open(index.path)
    assert index.search(frame(9), rerank=False) == expected
    index.searcher._vectors.index._child.kill()
    with pytest.raises(OSError, match="FAISS has ended"):
        index.search(frame(9))
    assert index.search(frame(9), rerank=False) == expected
    child = index.searcher._vectors.index._child
    index.close()
    assert child.poll() is not None
    with pytest.raises(RuntimeError):
        new_index().deserialize(torch.zeros(9, dtype=torch.uint8).numpy(), False)


def test_an_index_on_a_windows_share(tmp_path, model_folder, monkeypatch):
    """There a path's URI names a server, which SQLite refuses."""
    monkeypatch.setattr(Path, "as_uri", lambda path: f"file://localserver{path}")
    assert av.Index.build([frame(0)], tmp_path / "a?b#c%20", model_folder).search(frame(0))[0].id == 0


def test_a_python_whose_sqlite_cannot_serialize(tmp_path, model_folder, monkeypatch):
    class Connection(sqlite3.Connection):
        serialize = deserialize = None

    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda *args, **named: connect(*args, **named, factory=Connection))
    assert len(av.Index.build([frame(0)], tmp_path / "index", model_folder)) == 1


@pytest.mark.parametrize("inode", [0, 2**64 + 1])
def test_a_drive_that_gives_every_folder_one_inode(inode, tmp_path, model_folder, monkeypatch):
    folder = write_photos(tmp_path / "photos", [0])
    write_photos(folder / "sub", [1])
    (folder / "sub/loop").symlink_to(folder)
    (folder / "above").symlink_to(tmp_path)

    def stat(path, **named):
        real = os.stat(path, **named)  # noqa: PTH116
        times = {"st_mtime_ns": real.st_mtime_ns, "st_ctime_ns": real.st_ctime_ns}
        return os.stat_result((real[0], inode, *real[2:]), times)

    monkeypatch.setattr(Path, "stat", stat)
    assert av.list_photos([folder]) == [folder / "000.png", folder / "sub/001.png"]
    index = av.Index.build(folder, tmp_path / "index", model_folder)
    index.add(folder, metadata=[0, 1])
    (folder / "000.png").rename(folder / "renamed.png")
    index.update()
    assert {photo.id: photo.metadata for photo in index} == {"renamed.png": 0, "sub/001.png": 1}


class OnMps(torch.Tensor):
    is_mps = True

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.adaptive_avg_pool2d:
            raise RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes")
        result = super().__torch_function__(function, types, args, kwargs)
        return result.as_subclass(torch.Tensor) if function is torch.Tensor.cpu else result


def test_a_large_map_on_mps_is_shrunk():
    features = torch.randn(31, 41, 256)
    assert patches.shrink(features.as_subclass(OnMps)).equal(patches.shrink(features))
