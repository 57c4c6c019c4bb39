"""Small copies of data sets as they are downloaded."""

import logging
import math

import numpy as np
import pytest
from scipy.io import savemat

from attn_vlad.data.splits import classification_splits, retrieval_splits

SYNSETS = ["n01440764", "n01443537", "n01484850"]
ANSWERS = [2, 0, 1, 2]
VAL = [f"ILSVRC2012_val_{number:08}" for number in range(1, 5)]


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def imagenet(base, train="train", val="val"):
    touch(base / train, *(f"{synset}/{synset}_{number}.JPEG" for synset in SYNSETS for number in range(2)))
    touch(base / val, *(f"{name}.JPEG" for name in VAL))


def kaggle(root):
    imagenet(root / "ILSVRC/Data/CLS-LOC")
    touch(root / "ILSVRC", "Data/CLS-LOC/test/ILSVRC2012_test_00000001.JPEG", "Annotations/CLS-LOC/val/a.xml")
    rows = [f"{name},{SYNSETS[c]} 85 1 499 272 {SYNSETS[c]} 1 2 3 4 " for name, c in zip(VAL, ANSWERS, strict=True)]
    (root / "LOC_val_solution.csv").write_text("\n".join(["ImageId,PredictionString", *reversed(rows)]))


def devkit(root):
    imagenet(root, "ILSVRC2012_img_train", "ILSVRC2012_img_val")
    (data := root / "ILSVRC2012_devkit_t12/data").mkdir(parents=True)
    order = [SYNSETS[1], SYNSETS[2], SYNSETS[0]]
    fields = [("ILSVRC2012_ID", object), ("WNID", object), ("words", object)]
    savemat(data / "meta.mat", {"synsets": np.array([(n, name, "fish") for n, name in enumerate(order, 1)], fields)})
    numbers = [order.index(SYNSETS[answer]) + 1 for answer in ANSWERS]
    (data / "ILSVRC2012_validation_ground_truth.txt").write_text("".join(f"{number}\n" for number in numbers))


def tensorflow(root):
    imagenet(root)
    (root / "imagenet_2012_validation_synset_labels.txt").write_text("\n".join(SYNSETS[c] for c in ANSWERS))


def tiny(root):
    root /= "tiny-imagenet-200"
    touch(root / "train", *(f"{synset}/images/{synset}_{number}.JPEG" for synset in SYNSETS for number in range(2)))
    touch(root, *(f"val/images/val_{number}.JPEG" for number in range(4)), "test/images/test_0.JPEG")
    rows = (f"val_{number}.JPEG\t{SYNSETS[answer]}\t0\t32\t44\t62\n" for number, answer in enumerate(ANSWERS))
    (root / "val/val_annotations.txt").write_text("".join(rows))


@pytest.mark.parametrize(
    ("write", "given"),
    [
        (kaggle, ""),
        (kaggle, "ILSVRC"),
        (kaggle, "ILSVRC/Data/CLS-LOC"),
        (devkit, ""),
        (tensorflow, ""),
        (tiny, ""),
        (tiny, "tiny-imagenet-200"),
    ],
)
def test_imagenet_as_downloaded(write, given, tmp_path):
    write(tmp_path)
    training, validation = classification_splits(tmp_path / given)
    assert training.classes == validation.classes == SYNSETS
    assert (training.labels.tolist(), validation.labels.tolist()) == ([0, 0, 1, 1, 2, 2], ANSWERS)
    assert retrieval_splits(tmp_path / given)[1].labels.tolist() == ANSWERS


def test_what_was_found_and_all_that_was_left_out_is_named(tmp_path, caplog):
    kaggle(tmp_path)
    base = touch(tmp_path / "ILSVRC/Data/CLS-LOC", "val/stray.JPEG", "cover.jpg")
    (base / f"val/{VAL[1]}.JPEG").unlink()
    for photo in (base / "train" / SYNSETS[1]).iterdir():
        photo.unlink()
    with caplog.at_level(logging.INFO, "attn_vlad"):
        assert classification_splits(tmp_path)[1].labels.tolist() == [1, 1]
    assert [message.replace(f"{base}/", "") for message in caplog.messages] == [
        "left out, folders beside the splits in use (1): test",
        "left out, photos beside the splits (1): cover.jpg",
        "left out, folders without photos (1): train/n01443537",
        "left out, photos that LOC_val_solution.csv does not list (1): val/stray.JPEG",
        f"left out, photos of classes that training lacks (1): val/{VAL[2]}.JPEG",
        f"left out, missing photos of LOC_val_solution.csv (1): {VAL[1]}",
        "training: 4 samples of 2 classes (n01440764, n01484850), from train",
        "validation: 2 samples of 1 classes (n01484850), from val and LOC_val_solution.csv",
        "classes without validation samples (1): n01440764",
    ]


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("Train", "Test"),
        ("TRAINING", "Validation"),
        ("archive/training_set", "archive/test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_splits_under_other_names(train, val, tmp_path):
    touch(tmp_path, f"{train}/cat/1.jpg", f"{train}/dog/2.jpg", f"{val}/dog/3.jpg", "__MACOSX/cat/._1.jpg")
    training, validation = classification_splits(tmp_path)
    assert (training.classes, training.labels.tolist(), validation.labels.tolist()) == (["cat", "dog"], [0, 1], [1])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a/cat/1 a/dog/2 b/cat/3 b/dog/4", "cannot tell splits from classes.*train/CLASS/PHOTO"),
        ("cat/train/1 cat/test/2 dog/train/3 dog/test/4", "cannot tell splits from classes"),
        ("photos/1 photos/2", "two classes.*only photos.*train/CLASS/PHOTO"),
        ("train/1 train/2 test/3", "one folder per class.*train"),
        ("train/cat/1 train/dog/2 val/3", "no class folders.*LOC_val_solution.csv"),
        ("train/cat/1 train_set/dog/2 val/cat/3", "one folder for the split train"),
    ],
)
@pytest.mark.parametrize("read", [classification_splits, retrieval_splits])
def test_a_layout_that_is_not_understood_is_refused(read, names, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(touch(tmp_path, *(f"{name}.jpg" for name in names.split())))


def test_a_bad_label_file_is_refused(tmp_path):
    kaggle(tmp_path)
    for text, message in ((f"{VAL[0]},7", "line 1: expected a photo and a class"), ("a,n00000001", "gives no photo")):
        (tmp_path / "LOC_val_solution.csv").write_text(text)
        with pytest.raises(ValueError, match=message):
            classification_splits(tmp_path)


def gsv_cities(root):
    for city in ("London", "PRS"):
        touch(root, f"Dataframes/{city}.csv")
        for place, photos in enumerate([4, 5, 3, 4]):
            names = (f"{city}_{place:07}_201{n}_07_045_51.5_-0.12_a_B-c.jpg" for n in range(photos))
            touch(root / "Images" / city, *names)
    return root


@pytest.mark.parametrize("given", ["", "Images"])
def test_gsv_cities_is_split_by_place(given, tmp_path, caplog):
    training, validation = retrieval_splits(gsv_cities(tmp_path) / given)
    assert training.present_classes() == ["London_0000000", "London_0000003", "PRS_0000000", "PRS_0000003"]
    assert validation.present_classes() == ["London_0000001", "PRS_0000001"]
    assert (len(training.files), len(validation.files), training.are_places) == (16, 10, True)
    for data in (training, validation):
        assert all(file.name.startswith(data.classes[n]) for file, n in zip(data.files, data.labels, strict=True))
    assert "fewer than 4 photos (2): London_0000002, PRS_0000002" in caplog.text


def test_gsv_cities_with_another_set_to_validate_on(tmp_path):
    names = ["database/@0@0@17@T@@@id@@350@@@@@@.jpg", "database/@90@0@.jpg", "queries/@5@0@17@T@@@id@@-20.5@@@@@@.jpg"]
    touch(tmp_path / "data/val", *names)
    (tmp_path / "data/train").symlink_to(gsv_cities(tmp_path / "gsv") / "Images")
    training, validation = retrieval_splits(tmp_path / "data")
    assert len(training.files) == 26
    np.testing.assert_equal(validation.labels.numpy(), [[0, 0, 350], [90, 0, math.nan], [5, 0, 339.5]])
    assert validation.is_query.tolist() == [False, False, True]


def test_queries_in_class_folders(tmp_path):
    names = "train/a/1 train/b/2 val/database/c/3 val/database/d/4 val/queries/d/5"
    validation = retrieval_splits(touch(tmp_path, *(f"{name}.jpg" for name in names.split())))[1]
    assert (validation.labels.tolist(), validation.is_query.tolist()) == ([0, 1, 1], [False, False, True])


def test_positions_in_degrees_are_refused(tmp_path):
    touch(tmp_path, *(f"{split}/@51.{n}@-0.{n}@.jpg" for split in ("train", "val") for n in range(3)))
    with pytest.raises(ValueError, match="within 25 m"):
        retrieval_splits(tmp_path)
