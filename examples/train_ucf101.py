"""Train an action classifier on UCF101, or on those of its classes that are present.

    python examples/train_ucf101.py --data DIR --pool attn_vlad

DIR holds, at any depth, the official lists and the class folders of .avi files. The figures are of the test list.
"""

from argparse import Namespace
from statistics import mean

from attn_vlad.data.samples import Clips, default_frames
from attn_vlad.data.splits import ucf101_splits
from attn_vlad.training import Classification, Recipe, script


def one_split(arguments):
    splits = ucf101_splits(arguments.data, int(arguments.split))
    model = script.model(arguments, num_classes=len(splits[0].classes))
    frames = arguments.frames or default_frames(model.backbone)
    # A run keeps the frames and the size that it began with.
    if arguments.evaluate is None and (shape := script.resumed_shape(arguments.output)):
        frames, size = arguments.frames or shape[1], tuple(shape[-2:])
        if arguments.image_size is None and size != model.preprocessing.size:
            arguments.image_size = size
            model = script.model(arguments, num_classes=len(splits[0].classes))
    options = script.augmentation(arguments) | {"test_clips": arguments.test_clips}
    training, test = (Clips(split, model.preprocessing, frames, **options) for split in splits)
    return script.fit(arguments, model, Classification(), training, test)


def main(arguments):
    if arguments.split != "all":
        return one_split(arguments)
    if arguments.evaluate is not None:
        raise ValueError("a model has trained on the other splits' test videos; evaluate it on its own --split")
    runs = []
    for split in (1, 2, 3):
        options = vars(arguments) | {"split": split, "output": arguments.output / f"split{split}"}
        runs.append(one_split(Namespace(**options)))
    each = {f"top-1 of split {split}": metrics["top-1"] for split, metrics in enumerate(runs, 1)}
    return each | {f"mean {name}": mean(metrics[name] for metrics in runs) for name in runs[0]}


if __name__ == "__main__":
    parser = script.parser(__doc__, Recipe(frozen_epochs=20, epochs=10, batch_size=32))
    add = parser.add_argument
    add("--split", choices=["1", "2", "3", "all"], default="1", help="all: three runs, and their mean (default: 1)")
    add("--frames", type=int, help="frames per video (default: 16 for a video network, else 8)")
    add("--test-clips", type=int, default=1, help="clips of each test video, whose logits are averaged (default: 1)")
    script.run(script.add_full_run_options(parser, "ucf101"), main)
