"""`attn-vlad predict`."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image

import attn_vlad as av

from .test_cli import cli  # noqa: F401
from .test_datasets import write_video

COLOURS = {"red": (200, 0, 0), "n01440764": (0, 200, 0), "bl\x1bue": (0, 0, 200)}


@pytest.fixture
def run(cli):  # noqa: F811
    """Beside a model whose logits are the mean of each channel, and a photo of each colour."""
    model = av.create_model("five_conv", "avg", 3, False, backbone_options={"widths": [3]})
    convolution = model.backbone.network.stages[0][0]
    with torch.no_grad():
        torch.nn.init.dirac_(convolution.weight)
        convolution.bias.fill_(3)
        model.head.weight.copy_(torch.eye(3))
        model.head.bias.zero_()
    model.class_names = list(COLOURS)
    model.save_pretrained("model")
    Path("files").mkdir()
    for number, colour in enumerate(COLOURS.values()):
        Image.new("RGB", (60, 40), colour).save(f"files/{2 * number}.png")
    return cli


def test_photos_and_videos_are_named_in_order(run):
    write_video(Path("files/3.AVI"), 40)  # It is red.
    write_video(Path("files/short/1.avi"), 3)
    for name in ("1.jpg", "notes.txt"):
        Path("files", name).touch()
    output = run("predict model files --json")
    answers = {Path(line["file"]).name: line["classes"] for line in map(json.loads, output.out.splitlines())}
    assert list(answers) == ["0.png", "2.png", "3.AVI", "4.png", "1.avi"]
    assert [classes[0]["name"] for classes in answers.values()][:4] == ["red", "n01440764", "red", "bl\x1bue"]
    logits = av.load_model("model").preprocessing.normalize(torch.tensor([[200, 0, 0]]))[0]
    expected = logits.softmax(0).sort(descending=True).values.tolist()
    assert [guess["probability"] for guess in answers["0.png"]] == pytest.approx(expected, abs=1e-4)
    assert output.err.startswith(f"skipped {Path('files/1.jpg')}")


def test_synsets_are_put_in_words_and_names_stay_text(run):
    lines = run("predict model files/2.png files/4.png -k 1").out.splitlines()
    assert [line.split(None, 2)[2] for line in lines[1::2]] == ["n01440764 (tench, Tinca tinca)", r"bl\x1bue"]


def test_what_cannot_be_named_is_an_error(run, model_folder):
    Path("broken.mp4").touch()
    assert "no frame" in run("predict model broken.mp4", 1).err
    assert "none of the files" in run("predict model broken.mp4 broken.mp4", 1).err
    assert "no file or folder gone" in run("predict model gone", 1).err
    assert "has no classes" in run(["predict", str(model_folder), "files"], 1).err
