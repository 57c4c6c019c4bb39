"""Pairs and descriptors for hloc, the report's links, and videos on the command line."""

import html
import json
import os
import re
import runpy
import sys
from pathlib import Path
from urllib.parse import unquote_to_bytes

import h5py
import pytest
from PIL import Image

import attn_vlad as av

from .commands import cli as cli
from .photos import fitted_model, frame, write_photos, write_video


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    fitted_model(image_size=48).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def _images(cli):
    """The queries look like each other, and like db/002.png."""
    write_photos(Path("images/db"), range(4))
    Path("images/query").mkdir()
    for number in range(3):
        Image.fromarray(frame(2)[number:]).save(f"images/query/{number}.png")


def pairs(cli, options=""):
    cli(f"pairs index -o pairs.txt {options}")
    return [tuple(line.split(" ")) for line in Path("pairs.txt").read_text().splitlines()]


def exported(cli, options=""):
    cli(f"export index -o global.h5 {options}")
    found = {}
    with h5py.File("global.h5") as file:
        file.visititems(lambda name, item: found.update({name: item[()]} if "global_descriptor" in name else {}))
    return {name.rpartition("/")[0]: descriptor for name, descriptor in found.items()}


@pytest.mark.usefixtures("_images")
@pytest.mark.parametrize("linked", [None, "db", "query"])
@pytest.mark.parametrize("indexed", ["images", "images/db", "added"])
def test_queries_pair_with_database_photos_under_names_from_one_root(cli, model, indexed, linked):
    if linked:
        Path("disk").mkdir()
        Path("images", linked).symlink_to(Path("images", linked).rename("disk/other").resolve())
    if indexed == "added":
        av.Index.create("index", model).add("images/db")
    else:
        cli(f"index {indexed} -o index --model {model}")
    found = pairs(cli, "--queries images/query -k 2")
    assert found[::2] == [(f"query/{number}.png", "db/002.png") for number in range(3)]
    assert [match[:3] for _, match in found] == ["db/"] * 6
    descriptors = exported(cli, "--queries images/query")
    assert sorted(descriptors) == [f"db/00{n}.png" for n in range(4)] + [f"query/{n}.png" for n in range(3)]
    for name, descriptor in descriptors.items():
        assert descriptor @ av.Index.open("index").describe(f"images/{name}").numpy() == pytest.approx(1, abs=0.01)


@pytest.mark.usefixtures("_images")
def test_a_root_is_given_and_must_hold_all_photos(cli, model):
    cli(f"index images/db -o index --model {model} --no-patches")
    assert pairs(cli, "--root images -k 1")[0][0] == min(exported(cli, "--root images")) == "db/000.png"
    assert pairs(cli, "--root . --queries images/query/1.png -k 1") == [("images/query/1.png", "images/db/002.png")]
    assert pairs(cli, "--separate-roots --queries images/query -k 1")[0] == ("0.png", "002.png")
    for options in ("--root images/query", "--root images/db --queries images/query"):
        assert "a root that holds" in cli(f"pairs index -o pairs.txt {options}", 1).err
    assert "--min-gap" in cli("pairs index -o pairs.txt --queries images/query --min-gap 2", 1).err


def test_ids_that_are_one_name_to_hloc_leave_it_to_the_file(cli, model):
    index = av.Index.create("index", model)
    index.add([frame(seed) for seed in range(10, 16)], ["000.png", 7, "7", "a/b", "a", "a/image_size"])
    index.update(write_photos(Path("photos"), [0]))
    assert "./000.png" in index
    descriptors = exported(cli)
    assert sorted(descriptors) == ["000.png", "7", "a", "a/b"]
    assert descriptors["000.png"] @ index.describe(frame(0)).numpy() == pytest.approx(1, abs=0.01)
    assert sorted(pairs(cli)) == [(a, b) for a in sorted(descriptors) for b in sorted(descriptors) if a != b]
    assert cli("export index -o global.h5").err.count("skipped") == 3


def test_a_gap_counts_places_within_a_folder_or_video_and_a_score_cuts(cli, model):
    Path("photos/a").mkdir(parents=True)
    for number in range(8, 13):
        Image.fromarray(frame(number % 4)).save(f"photos/a/{number}.png")
    write_video(Path("photos/b.avi"), range(20, 23), fps=1)
    cli(f"index photos -o index --model {model} --fps 1")
    found = pairs(cli, "--min-gap 3")
    within = [(a[2:-4], b[2:-4]) for a, b in found if a[0] == b[0]]
    assert sorted(within) == sorted(p for a, b in [("8", "11"), ("8", "12"), ("9", "12")] for p in [(a, b), (b, a)])
    assert ("a/12.png", "b.avi#t=0.000") in found
    assert len(pairs(cli, "--min-gap 3 -k 1")) == 8
    assert pairs(cli, "--min-score 0.95") == [("a/8.png", "a/12.png"), ("a/12.png", "a/8.png")]


def test_a_video_is_indexed_and_searched_with_times(cli, model):
    write_video(Path("clips/walk.avi"), range(6))
    write_video(Path("queries/again.mp4"), [5, 5, 1, 1])
    write_photos(Path("queries"), [3])
    Path("queries/broken.avi").touch()
    assert "6 new or changed" in cli(f"index clips/walk.avi -o index --fps 2 --model {model} --fit-vocabulary").err
    assert "0 new or changed; the index holds 6" in cli("index clips/walk.avi -o index").err
    assert "from 6 photos" in cli("info index").out
    assert cli("search index queries -k 1").out.endswith("walk.avi at 1.500 s\n")
    assert "again.mp4" not in cli("search index queries").out
    output = cli("search index queries --fps 1 -k 1 --json --report page.html")
    lines = [json.loads(line) for line in output.out.splitlines()]
    assert [(line.get("time"), line["results"][0]["time"]) for line in lines] == [(None, 1.5), (0, 2.5), (1, 0.5)]
    assert "1 of 3 queries skipped" in output.err
    page = Path("page.html").read_text()
    assert 'href="clips/walk.avi#t=2.500"' in page
    assert page.count("data:image/jpeg") == 6
    assert cli("search index queries/003.png --min-score 1.1").out == "queries/003.png\n"
    assert "no frame" in cli("search index queries/broken.avi", 1).err
    assert "fps" in cli("index clips -o new --fps 0", 1).err
    assert not Path("new").exists()


@pytest.mark.parametrize("options", ["", "--no-patches"])
def test_the_report_links_each_photo_and_names_stay_text(cli, model, options):
    names = ["javascript:alert(1).png", 'a" onclick="x #?%20.png', os.fsdecode(b"caf\xe9.png")]
    for seed, name in enumerate(names):
        Image.fromarray(frame(seed)).save(name, "PNG")
    cli(f"index . -o index --model {model} {options}")
    av.Index.open("index").add(frame(9), "<b>")
    cli(["search", "index", names[0], "--report", "page.html"])
    page = Path("page.html").read_text()
    links = [html.unescape(link) for link in re.findall(r'<a href="([^"]*)">', page)]
    assert sorted(os.fsdecode(unquote_to_bytes(link)) for link in links) == sorted([*names, names[0]])
    assert not re.search('[:#?"]', "".join(links))
    assert "&lt;b&gt;" in page


@pytest.mark.parametrize("is_video", [False, True])
def test_the_loop_closure_example(cli, model, is_video, monkeypatch, capsys):
    seeds, source = [*range(9), 8, 2], Path("walk.avi" if is_video else "walk")
    if is_video:
        write_video(source, seeds)
    else:
        source.mkdir()
        (source / "broken.png").touch()
        for number, seed in enumerate(seeds):
            Image.fromarray(frame(seed)).save(source / f"{number}.png")
    monkeypatch.setattr(sys, "argv", f"example {source} --model {model} --skip-last 3 --min-score 0.8".split())
    runpy.run_path(str(Path(__file__).parents[1] / "examples/loop_closure.py"))
    loop, count, _ = capsys.readouterr().out.splitlines()
    assert loop.startswith("5.00 s revisits 1.00 s" if is_video else "'10.png' revisits '2.png'")
    assert count == "1 of 11 frames close a loop"
    assert Image.open("loops.png").width > 500


@pytest.mark.usefixtures("_images")
def test_queries_from_a_folder_above_the_indexed_one_are_its_other_photos(cli, model):
    cli(f"index images/db -o index --model {model}")
    assert pairs(cli, "--queries images -k 1") == [(f"query/{number}.png", "db/002.png") for number in range(3)]
    assert len(exported(cli, "--queries images")) == 7


def test_a_folder_of_videos_is_a_query_and_hloc_takes_no_video_for_one(cli, model):
    write_video(Path("clips/walk.avi"), range(4))
    cli(f"index clips -o index --model {model}")
    assert cli("search index clips -k 1").out.count("1.000 s") == 2
    earlier = pairs(cli)
    for command in ("pairs index -o pairs.txt", "export index -o global.h5"):
        assert "is a video" in cli(f"{command} --queries clips/walk.avi", 1).err
    assert len(Path("pairs.txt").read_text().splitlines()) == len(earlier) == 2


def test_a_lone_video_is_named_without_the_folders_above_it(cli, model):
    cli(["index", str(write_video(Path("My Videos/drive.avi"), range(4))), "-o", "index", "--model", str(model)])
    assert pairs(cli)[0] == ("drive.avi#t=0.000", "drive.avi#t=1.000")
