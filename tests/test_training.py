"""The training loop, through the example scripts."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import attn_vlad as av
from attn_vlad.data.samples import Features
from attn_vlad.training import Classification, Recipe, loop, script, train

from .photos import frame, tiny_model, write_photos
from .processes import torchrun
from .test_datasets import write_video

EXAMPLES = Path(__file__).parents[1] / "examples"
# A ViT, since batch statistics would differ between one process and two on a CPU.
SMALL = (
    "--backbone test_vit --no-pretrained --image-size 32 --num-clusters 4 --batch-size 9 --frozen-epochs 2 --epochs 2"
)
# Runs a script, and dies just before the n-th step.
KILLED = """
import os, runpy, signal, sys
from attn_vlad.training import loop
original, steps, last = loop.set_rates, [], int(sys.argv[1])
def set_rates(*args):
    steps.append(None)
    os.kill(os.getpid(), signal.SIGKILL) if len(steps) == last else original(*args)
loop.set_rates, sys.argv = set_rates, sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def write_noisy(path, kind):
    path.parent.mkdir(parents=True, exist_ok=True)
    colour = np.array([(200, 40, 40), (40, 200, 40), (40, 40, 200)][kind])
    Image.fromarray((0.6 * colour + 0.4 * frame(len(list(path.parent.iterdir())))).astype(np.uint8)).save(path)


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    root = tmp_path_factory.mktemp("classes")
    for split, count in (("train", 9), ("val", 5)):
        for kind in range(3):
            for number in range(count):
                write_noisy(root / split / str(kind) / f"{number}.png", kind)
    (root / "train/0/broken.png").touch()
    write_noisy(root / "val/0/mislabelled.png", 1)
    write_noisy(root / "val/0/odd.png", 0)
    return root


def command(script, data, output, options=""):
    return [EXAMPLES / f"train_{script}.py", "--data", data, "-o", output, *f"{SMALL} {options}".split()]


def python(*arguments, status=0):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


def weights(output):
    return av.load_model(output / "model").state_dict()


def test_a_classifier_learns_logs_and_indexes_photos(classes, tmp_path):
    result = python(*command("imagenet", classes, tmp_path, "--frozen-epochs 6 --head-lr 0.02"))
    assert "top-1 94.12, top-5 100, unreadable files skipped: 1" in result.stdout  # 16 of 17.
    assert result.stderr.count("broken.png") == 1
    assert len(EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("top-1")) == 8
    assert "training: 28 samples of 3 classes (0, 1, 2)" in result.stderr
    assert av.load_model(tmp_path / "model").class_names == ["0", "1", "2"]
    index = av.Index.build(classes / "val", tmp_path / "index", tmp_path / "model")
    assert index.info()["vocabulary"] == "the model's own"
    assert index.search(classes / "train/2/0.png")[0].id.startswith("2/")
    assert (
        "epochs=2, not 3"
        in python(*command("imagenet", classes, tmp_path, "--frozen-epochs 6 --epochs 3"), status=1).stderr
    )


@pytest.mark.parametrize("script", ["imagenet", "retrieval", "self_supervised"])
def test_two_processes_match_one(script, classes, tmp_path):
    options = "--no-mixed-precision --backbone-lr 1e-4 --pool-lr 1e-3 --head-lr 1e-3 --reduce-dim 16"
    options += {"imagenet": " --mixup 0.8 --cutmix 1 --accumulate 2", "self_supervised": " --objective mixed"}.get(
        script, ""
    )
    alone = python(*command(script, classes, tmp_path / "one", options))
    shared = torchrun(*command(script, classes, tmp_path / "two", options))
    assert shared.stdout.partition("model in")[0] == alone.stdout.partition("model in")[0]
    x = torch.randn(4, 3, 32, 32)
    torch.testing.assert_close(
        *(av.load_model(tmp_path / name / "model")(x) for name in ("one", "two")), atol=2e-4, rtol=0
    )


def test_a_killed_run_resumes_to_the_same_weights(classes, tmp_path):
    options = "--backbone test_resnet --checkpoint-minutes 0 --ema 0.9"
    python(*command("imagenet", classes, tmp_path / "whole", options))
    broken = command("imagenet", classes, tmp_path / "broken", options)
    # An epoch has four steps: within the frozen stage, between the stages, and within fine-tuning.
    for steps in (3, 7, 6):
        python("-c", KILLED, steps, *broken, status=-9)
    assert "epoch 3/4" not in python(*broken).stderr
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), atol=0, rtol=0)


def test_retrieval_on_places(tmp_path):
    for split in ("train", "val/database", "val/queries"):
        for kind in range(3):
            for number in range(4):
                write_noisy(tmp_path / split / f"@{584000 + 100 * kind + number}.00@4476000.00@@.png", kind)
    assert "recall@1 100" in python(*command("retrieval", tmp_path, tmp_path / "run")).stdout


def test_ucf101_from_its_videos(data_folder, tmp_path):
    result = python(*command("ucf101", data_folder / "ucf101", tmp_path, "--frames 3 --epochs 1"))
    assert result.stdout.startswith("top-1 ")
    assert "skipped" not in result.stdout + result.stderr
    assert av.load_model(tmp_path / "model")(torch.randn(1, 3, 5, 32, 32)).shape == (1, 9)


@pytest.fixture
def run_here(monkeypatch, capsys):
    """Runs an example in this process, which spares the start-up."""

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_a_saved_model_is_fine_tuned_whole_or_as_a_backbone(classes, tmp_path, run_here):
    start = tiny_model(pool="netvlad", image_size=32).init_from_data(images := torch.randn(40, 3, 32, 32))
    start.fit_whitening(images, 6).save_pretrained(tmp_path / "start")
    common = ("train_imagenet", "--data", classes, "--epochs", 0, "--frozen-epochs", 1, "--pool-lr", 0, "-o")
    run_here(*common, tmp_path / "whole", "--model", tmp_path / "start", "--pool", "attn_vlad")
    run_here(*common, tmp_path / "part", "--backbone", tmp_path / "start", "--pool", "gem", "--no-mixed-precision")
    whole, part = (av.load_model(tmp_path / name / "model") for name in ("whole", "part"))
    assert (type(whole.pool), whole.descriptor_size, whole.num_classes) == (av.AttnVLAD, 6, 3)
    assert torch.equal(whole.pool.centroids, start.pool.centroids)
    assert whole.head.centre.any()
    torch.testing.assert_close(part.backbone.state_dict(), start.backbone.state_dict())
    with pytest.raises(SystemExit, match="--num-clusters does not go with --model"):
        run_here(*common, tmp_path / "wrong", "--model", tmp_path / "start", "--num-clusters", 3)


def test_a_named_recipe_gives_defaults_and_evaluation_alone_repeats_its_metrics(classes, tmp_path, run_here):
    options = "--recipe imagenet --backbone test_convnext --image-size 32 64 --epochs 2 --batch-size 9"
    common = ("train_imagenet", "--data", classes, *options.split())
    trained = run_here(*common, "-o", tmp_path / "run")
    run = stored_run(tmp_path / "run")
    assert (run["epochs"], run["accumulate"], run["frozen_epochs"], run["backbone_lr"]) == (2, 4, 0, 4e-3)
    assert (run["sample shape"], run["augmentation"]["rand_augment"]) == ([3, 32, 64], 9)
    evaluated = run_here(*common, "--evaluate", tmp_path / "run/model", "-o", tmp_path / "unused")
    # Evaluation does not read the training photos, of which one is broken.
    assert evaluated.strip() == trained.split(", unreadable files skipped: 1, model in")[0]
    assert not (tmp_path / "unused").exists()
    for name in "102":
        write_photos(tmp_path / "other" / f"class {name}", range(5))
    with pytest.raises(SystemExit, match=r"classes \(0, 1, 2\) are not the data's"):
        run_here("train_imagenet", "--data", tmp_path / "other", "--evaluate", tmp_path / "run/model")


@pytest.mark.parametrize("pool", ["ghost_vlad", av.GhostVLAD, av.GhostVLAD(16, 3)], ids=["name", "class", "instance"])
def test_a_script_s_pool_is_a_name_a_class_or_an_instance(pool):
    arguments = script.parser("", Recipe(), pool=pool, backbone="five_conv").parse_args(
        ["--data", ".", "--no-pretrained"]
    )
    assert type(script.model(arguments, 2).pool) is av.GhostVLAD


def stored_run(output):
    with safe_open(output / "checkpoint.safetensors", "pt") as file:
        return json.loads(file.metadata()["state"])["run"]


@pytest.fixture
def videos(tmp_path):
    """Two classes of three videos, each of which is the test video of one split."""
    names = [f"{kind}/{number}.avi" for kind in "AB" for number in "123"]
    for name in names:
        write_video(tmp_path / "data" / name, 20)
    (tmp_path / "data/classInd.txt").write_text("1 A\n2 B")
    for split in "123":
        (tmp_path / f"data/trainlist0{split}.txt").write_text("\n".join(n for n in names if split not in n))
        (tmp_path / f"data/testlist0{split}.txt").write_text("\n".join(n for n in names if split in n))
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ("--backbone r3d_18", [3, 16, 112, 112]),
        ("--backbone r3d_18 --frames 4 --image-size 64", [3, 4, 64, 64]),
        ("--backbone test_resnet", [3, 8, 224, 224]),
        ("--recipe ucf101", [3, 16, 112, 112]),
    ],
)
def test_a_video_network_keeps_its_own_size_and_frames(options, shape, videos, run_here, monkeypatch):
    shapes = []
    monkeypatch.setattr(script, "train", lambda _, __, data, *rest: shapes.append(data.load(0, True)[0].shape) or {})
    run_here("train_ucf101", "--data", videos, "-o", videos / "run", "--no-pretrained", *options.split())
    assert shapes == [tuple(shape)]


def test_three_splits_which_resume_at_the_size_that_they_began_with(videos, tmp_path, run_here):
    options = "--backbone five_conv --no-pretrained --pool avg --epochs 1 --split all --test-clips 2"
    common = ("train_ucf101", "--data", videos, "-o", tmp_path / "run", *options.split())
    first = run_here(*common, "--frames", 2, "--image-size", 32)
    assert "top-1 of split 3 50, mean top-1 50" in first  # All videos look the same.
    assert len({stored_run(tmp_path / f"run/split{n}")["file names"] for n in "123"}) == 3
    assert run_here(*common) == first


def test_the_multi_scale_example(classes, tmp_path, run_here):
    options = "--backbone five_conv --no-pretrained --stages stages.1 stages.3 --merge add --epochs 6 --batch-size 9"
    assert "top-1 94.12" in run_here("train_multi_scale", "--data", classes, "-o", tmp_path, *options.split())
    assert av.load_model(tmp_path / "model").backbone.dim == 256


def test_the_isa_example(data_folder, tmp_path, run_here):
    options = "--patches 500 --frames 14 --image-size 44 --num-clusters 4 --frozen-epochs 1"
    printed = run_here("train_isa", "--data", data_folder / "ucf101", "-o", tmp_path, *options.split())
    assert "top-1 " in printed
    assert "skipped" not in printed
    assert av.load_model(tmp_path / "model")(torch.rand(1, 3, 20, 30, 40)).shape == (1, 9)


def test_the_example_that_combines_backbones(tmp_path, run_here):
    (write_photos(tmp_path / "photos", range(4)) / "broken.jpg").touch()
    run_here("combine_backbones", tmp_path / "photos", tmp_path / "model")
    assert av.load_model(tmp_path / "model").descriptor_size == 3


def test_another_start_or_other_photos_do_not_resume_a_run(tmp_path, run_here):
    for seed, name in enumerate("ab"):
        write_photos(tmp_path / f"photos_{name}", range(20 * seed, 20 * seed + 11))
        torch.manual_seed(seed)
        av.create_model("five_conv", "avg", pretrained=False).save_pretrained(tmp_path / name)

    def run(start, photos, objective="colour"):
        options = ["--backbone", tmp_path / start, "--data", tmp_path / photos, "--objective", objective]
        return run_here("train_self_supervised", *options, "-o", tmp_path / "run", "--epochs", 1)

    assert run("a", "photos_a") == run("a", "photos_a")
    for arguments, setting in ((("b", "photos_a"), "starting weights"), (("a", "photos_b"), "file names")):
        with pytest.raises(SystemExit, match=setting):
            run(*arguments)


def test_numpy_numbers_as_options_reach_the_checkpoint(tmp_path):
    data = Features(torch.randn(8, 2, 2, 64), None, torch.arange(8) % 2)
    model = tiny_model(num_classes=np.int64(2), eps=np.float32(1e-6))
    train(model, Classification(), data, data, tmp_path, Recipe(frozen_epochs=1, epochs=0))
    assert av.load_model(tmp_path / "model").num_classes == 2


def test_synchronised_batch_norm_keeps_timm_s_fused_activations():
    model, x = av.create_model("test_efficientnet", "avg", pretrained=False).eval(), torch.randn(2, 3, 32, 32)
    expected = model(x)
    loop.convert_sync_batchnorm(model)
    assert any(isinstance(part, torch.nn.SyncBatchNorm) for part in model.modules())
    torch.testing.assert_close(model.eval()(x), expected)
