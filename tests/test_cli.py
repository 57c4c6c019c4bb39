"""The command line, with its metrics and file formats."""

import io
import json
import logging
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import attn_vlad as av
from attn_vlad.cli import targets
from attn_vlad.retrieval.measuring import evaluation, truth

from .checkpoints import Original
from .commands import cli as cli
from .photos import frame, write_photos


@pytest.fixture
def _indexed(cli, model_folder):
    write_photos(Path("photos/a"), range(3))
    write_photos(Path("photos/b"), range(10, 13))
    write_photos(Path("queries/a"), [1, 11])
    output = cli(["index", "photos", "-o", "index", "--model", str(model_folder)])
    assert (output.out, output.err) == ("", "6 new or changed; the index holds 6 photos\n")


indexed = pytest.mark.usefixtures("_indexed")


@indexed
def test_search_prints_one_json_line_per_query(cli):
    Path("queries/broken.jpg").touch()
    output = cli("search index queries photos/a/002.png -k 2 --json")
    lines = [json.loads(line) for line in output.out.splitlines()]
    assert [line["query"] for line in lines] == ["queries/a/001.png", "queries/a/011.png", "photos/a/002.png"]
    assert lines[1]["results"][0] == {
        "path": str(Path("photos/b/011.png").resolve()),
        "score": pytest.approx(1, abs=0.02),
    }
    assert len(lines[0]["results"]) == 2
    assert "broken.jpg" in output.err
    assert json.loads(cli("info index --json").out)["photos"] == 6


@indexed
def test_names_stay_text_in_the_page_and_the_terminal(cli):
    name = "<script>alert(1)<\x1b[2J\"'.png"
    Image.fromarray(frame(20)).save(f"photos/{name}")
    cli("index photos -o index")
    Path("photos/a/000.png").unlink()
    output = cli(["search", "index", f"photos/{name}", "-k", "7", "--report", "page.html"])
    assert "\x1b" not in output.out
    page = Path("page.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert page.count("data:image/jpeg") == 6
    assert 'class="photo absent"' in page


@indexed
def test_json_has_null_for_what_is_not_a_number(cli):
    index = av.Index.open("index")
    index.add(frame(20), metadata={"pose": np.array([np.nan, np.inf, 1]), "note": "NaN"})
    stored = index.catalogue.one("SELECT metadata FROM photos WHERE id = 0")
    assert json.loads(stored) == {"pose": [None, None, 1], "note": "NaN"}
    index.catalogue.one("UPDATE photos SET metadata = '[NaN, -Infinity]'")  # As version 1 stored them.
    assert json.loads(cli("search index photos/a/000.png --json").out)["results"][0]["metadata"] == [None, None]


@indexed
def test_a_console_that_lacks_a_letter_shows_its_code(cli, monkeypatch):
    Image.fromarray(frame(20)).save("photos/é写.png")
    cli("index photos -o index")
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    cli("search index photos/é写.png")
    assert console.buffer.getvalue().decode("cp1252").count(r"é\u5199.png") == 2


@indexed
def test_other_libraries_messages_stay_text(cli, capsys):
    logging.lastResort.handle(logging.makeLogRecord({"msg": "\x1b[2J"}))
    assert capsys.readouterr().err == "\\x1b[2J\n"


@indexed
def test_the_summary_counts_photos_that_cannot_be_read(cli):
    for name in "abc":
        Path(f"photos/{name}.GPR").touch()
    assert "0 new or changed, 3 in unsupported formats; the index holds 6" in cli("index photos -o index").err
    assert "3 .gpr" in cli("search index photos").err


@indexed
def test_an_output_replaces_only_its_own_kind(cli):
    report, pairs, export = "search index queries --report", "pairs index -o", "export index -o"
    plot, embedding = (f"eval index photos --truth classes {option}" for option in ("--plot", "--embedding"))
    with h5py.File("features.h5", "w") as file:
        file["a.jpg/keypoints"] = np.zeros((3, 2))
    precious = [
        (report, "photo.CR2", b"II*\0"),
        (report, "home.html", b"<!doctype html><title>Mine</title>"),
        (report, "index/network/config.json", None),
        ("demo --report", "thesis.txt", b"Matplotlib"),
        (pairs, "notes.txt", b"buy milk\n"),
        (pairs, "labels.txt", b"a/000.png 3\n"),
        (pairs, "index/search.cache", b"\xff\0"),
        (plot, "thesis.pdf", b"%PDF-1.4"),
        (embedding, "logo.svg", b"<?xml version='1.0'?><svg/>"),
        (export, "features.h5", None),
        (export, "other.onnx", b"\x08\x07"),
    ]
    for command, name, content in precious:
        before = content or Path(name).read_bytes()
        Path(name).write_bytes(before)
        assert "will not overwrite" in cli(f"{command} {name}", 1).err
        assert Path(name).read_bytes() == before
    assert "twice" in cli(f"{plot} both.png --embedding both.png", 1).err

    av.Index.open("index").add(frame(20), "start")
    own = [(report, "r.html"), (pairs, "p.txt"), (export, "d.h5"), (plot, "p.svg"), (plot, "p.pdf"), (plot, "p.png")]
    for command, name in own:
        Path(name).touch()
        for _ in range(2):
            assert "wrote" in cli(f"{command} {name}").err


@indexed
def test_pairs_and_descriptors_in_hloc_s_formats(cli):
    Image.fromarray(frame(20)).save("photos/with space.png")
    cli("index photos -o index")
    assert "with space.png" in cli("pairs index -k 2 -o pairs.txt").err
    pairs = [line.split(" ") for line in Path("pairs.txt").read_text().splitlines()]
    assert [query for query, _ in pairs] == [
        f"{n[0]}/0{n[1:]}.png" for n in ("a00", "a01", "a02", "b10", "b11", "b12") for _ in "12"
    ]
    assert all(query != match for query, match in pairs)
    cli("pairs index --queries queries --separate-roots -k 1 -o pairs.txt")
    assert Path("pairs.txt").read_text() == "a/001.png a/001.png\na/011.png b/011.png\n"
    cli("pairs index --queries photos -k 2 -o pairs.txt")
    assert [line.split(" ") for line in Path("pairs.txt").read_text().splitlines()] == pairs

    cli("export index -o global.h5")
    with h5py.File("global.h5") as file:
        stored, size = file["b/011.png/global_descriptor"][()], file["b/011.png/image_size"][()]
    assert (stored.dtype, size.tolist()) == (np.float16, [96, 64])
    assert stored @ av.Index.open("index").describe(frame(11)).numpy() == pytest.approx(1, abs=0.01)


@indexed
def test_eval_by_frames_classes_table_and_position(cli):
    def first(command):
        return json.loads(cli(f"eval {command} --json").out)["recall"][0]

    assert first("index queries --truth frames --tolerance 0 --plot recall.png") == 100
    assert Image.open("recall.png").width > 500
    assert first("index queries --truth classes --plot recall.png") == 50
    Path("alias").symlink_to("photos")
    assert first("index alias --truth classes") == first("index photos --truth classes") < 100
    Path("truth.csv").write_text("query,match\n001.png,a/001.png\n011.png,000.png\n")
    assert first("index queries --truth truth.csv") == 50
    assert "no query has a right answer" in cli("eval index photos --truth frames --tolerance 0", 1).err

    for folder, north in (("photos", 0), ("queries", 20)):
        for file in list(Path(folder).rglob("*.png")):
            file.rename(file.with_name(f"@{int(file.stem) * 100:010.2f}@{north:010.2f}@@.png"))
    assert "6 moved" in cli("index photos -o index").err
    assert "R@1 100.0" in cli("eval index queries --truth utm").out
    cli("eval index queries --truth utm --tolerance 19", 1)


def test_recall_counts_all_queries_and_average_precision_those_with_an_answer():
    scores = evaluation.score([np.array([0, 2]), np.array([1]), np.array([], int)], [2, 2, 0])
    assert scores.recall[:2] == pytest.approx([100 / 3, 200 / 3])
    assert scores.mean_average_precision == pytest.approx(100 * ((1 + 2 / 3) / 2 + 0.5 / 2) / 2)
    assert scores.without_match == 1


QUERIES, PHOTOS = ["/q/é.jpg", "/q/b c.jpg"], ["/d/x/1.jpg", "/d/y/1.jpg", "/d/y/2.jpg"]


@pytest.mark.parametrize(
    "text",
    [
        "é.jpg,x/1.jpg\né.jpg,2.jpg\nb c.jpg,/d/y/1.jpg",
        "\ufeffMy matches\r\n\r\nQuery;Match\r\ne\u0301.jpg ; x\\1.jpg;2.jpg\r\n;\r\nb c.jpg;y/1.jpg;\r\n",
        "match,query,note\nx/1.jpg,é.jpg,checked\n2.jpg,é.jpg,\ny/1.jpg,b c.jpg,at night\n",
        '"query"\t"match"\n"é.jpg"\t"x/1.jpg"\t"2.jpg"\n# checked\n"b c.jpg"\t"./y/1.jpg"\n',
    ],
)
def test_a_table_of_matches_as_people_save_it(text, tmp_path):
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert [list(right) for right in truth.by_table(QUERIES, PHOTOS, tmp_path / "t.csv")] == [[0, 2], [1]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"b c.jpg,1.jpg", "line 1.*ambiguous"),
        (b"b c.jpg,2.jpg\nz.jpg,2.jpg", "line 2: the query 'z.jpg' does not exist"),
        (b"b c.jpg,2.jpg,0", "'0' does not exist"),
        (b"query,photo,label\nb c.jpg,2.jpg,0", "'0' does not exist"),
        ("é.jpg,2.jpg".encode("cp1252"), "UTF-8"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(content, message, tmp_path):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        truth.by_table(QUERIES, PHOTOS, tmp_path / "t.csv")


@indexed
def test_a_mistake_ends_in_one_line(cli):
    Path("empty").mkdir()
    Path("notes.txt").write_text("mine")
    mistakes = {
        "index nowhere -o new": "no folder nowhere",
        "index empty -o new": "no photos",
        "index photos -o notes.txt": "not an index",
        "index photos -o queries": "not an index",
        "index queries -o index": "holds other photos",
        "index photos -o new --model resnet81": "resnet18",
        "index photos -o new --model ./nowhere": "no model folder",
        "index photos -o new --device tpu": "device tpu",
        "index photos -o index --model resnet18": "another model",
        "search nowhere queries": "no index",
        "search photos queries": "not an index",
        "search index nowhere.jpg": "no file or folder",
        "search index notes.txt": "not an image",
        "search index queries --report nowhere/page.html": "folder does not exist",
        "search index queries --report photos/a/000.png": "will not overwrite",
        "pairs index -o index/catalogue.sqlite": "will not overwrite",
        "eval index queries --truth nearby": "utm, frames, classes",
        "eval index queries --truth utm": "@east@north@",
        "eval index queries --truth frames --plot plot.doc": ".png",
        "eval index queries --truth frames --plot photos/a/000.png": "will not overwrite",
        "index photos -o new --device meta": "device meta",
        "export index -o out.zip": ".h5",
    }
    for status, cases in (
        (1, mistakes),
        (2, {"search index queries -k 0": "-k", "index photos": "--output", "find": "find"}),
    ):
        for command, cause in cases.items():
            output = cli(command, status)
            assert (output.out, output.err.count("\n")) == ("", 1), command
            assert cause in output.err, command
    assert not Path("new").exists()


def test_a_missing_extra_gives_its_command(cli, monkeypatch, model_folder):
    monkeypatch.setitem(sys.modules, "faiss", None)
    write_photos(Path("photos"), [0])
    assert 'pip install ".[retrieval]"' in cli(["index", "photos", "-o", "index", "--model", str(model_folder)], 1).err
    assert not Path("index").exists()


@indexed
def test_an_empty_video_ends_in_our_line_alone():
    Path("empty.mp4").touch()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENCV_")}
    command = [sys.executable, "-m", "attn_vlad", "search", "index", "empty.mp4"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout + result.stderr == "error: empty.mp4: no frame of it can be decoded\n"


def test_a_command_that_has_loaded_timm_ends_in_silence():
    """Triton comes with it, and lists its objects as leaked unless the garbage collector runs at exit."""
    program = "import timm; from attn_vlad.cli import start; start()"
    result = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, text=True, check=True)
    assert result.stderr == ""
    assert "..." not in result.stdout.partition("Commands:")[2]


def test_help_does_not_load_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "attn_vlad", "--help"], capture_output=True, text=True
    )
    assert "search" in result.stdout
    assert "torch" not in result.stderr


def test_the_demo_finds_its_photos(cli):
    output = cli("demo --report demo.html")
    assert "6 of 6 views found their own photo first" in output.out
    assert "scikit-image" in output.err
    assert "astronaut.png" in Path("demo.html").read_text()


def test_the_retrieval_example(tmp_path, monkeypatch, capsys):
    write_photos(tmp_path / "database", range(3))
    shutil.copy(tmp_path / "database/001.png", tmp_path / "query.png")
    monkeypatch.setattr(sys, "argv", ["retrieval.py", str(tmp_path / "database"), str(tmp_path / "query.png")])
    runpy.run_path(str(Path(__file__).parents[1] / "examples/retrieval.py"))
    assert capsys.readouterr().out.splitlines()[1].endswith("001.png")


@indexed
def test_eval_on_class_folders_gives_the_diagnostics(cli):
    figures = json.loads(cli("eval index photos --truth classes --json --embedding classes.png").out)
    descriptors = av.Index.open("index").describe("photos")
    expected = av.diagnose(descriptors, list("aaabbb"))
    assert (figures["within"], figures["between"]) == pytest.approx((expected.within, expected.between), abs=0.01)
    assert -1 < figures["correlation"] < 1
    assert Image.open("classes.png").width > 500
    assert "mean distance between classes" in cli("eval index photos --truth classes").out
    assert "--truth classes" in cli("eval index photos --truth frames --embedding classes.png", 1).err


@indexed
def test_an_index_s_model_as_onnx_gives_its_descriptors(cli, model_folder):
    cli("export index -o model.onnx")
    targets.check_export(Path("model.onnx"))  # It may be written again.
    index = av.Index.open("index", full_precision=True)
    x = av.read_photo("photos/a/001.png", index.model.preprocessing)
    (found,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": x.numpy()})
    np.testing.assert_allclose(found[0], index.describe("photos/a/001.png"), atol=2e-4)
    assert "random" in cli(["export", str(model_folder), "-o", "other.onnx"], 1).err


def test_import_writes_a_model_and_overwrites_nothing(cli):
    original = Original.random("alexnet")
    torch.save(original.state("encoder.", "pool."), "whole.pth")
    torch.save(original.state(None, "pool."), "layer.pth")
    assert "pytorch-netvlad's alexnet" in cli("import whole.pth -o model").err
    assert torch.equal(av.load_model("model").pool.centroids, original.centres)
    cli("import whole.pth -o upright --use-exif")
    assert [av.load_model(name).preprocessing.use_exif for name in ("model", "upright")] == [False, True]
    assert "will not overwrite" in cli("import whole.pth -o model", 1).err
    assert "no backbone" in cli("import layer.pth -o other", 1).err
    assert "Expected one of the keys" in cli("import whole.pth -o other --source hloc", 1).err


@indexed
def test_commands_that_run_no_network_load_neither_timm_nor_torchvision():
    program = (
        "import sys; from attn_vlad.cli.commands import app\n"
        "for line in ('info index', 'index photos -o index', 'pairs index -o p.txt', 'export index -o d.h5'):\n"
        "    app(line.split(), standalone_mode=False)\n"
        "assert not {'timm', 'torchvision'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert Path("p.txt").read_text()
