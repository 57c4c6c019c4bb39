"""Train an action classifier on UCF101, or on those of its classes that are present.

    python examples/train_ucf101.py --data DIR --pool attn_vlad

DIR holds, at any depth, the official lists and the class folders of .avi files. The figures are of the test list.
"""

from attn_vlad.data.samples import Clips
from attn_vlad.data.splits import ucf101_splits
from attn_vlad.training import Classification, Recipe, script, train


def main(arguments):
    splits = ucf101_splits(arguments.data, arguments.split)
    model = script.model(arguments, num_classes=len(splits[0].classes))
    training, test = (Clips(split, model.preprocessing, arguments.frames) for split in splits)
    return train(model, Classification(), training, test, arguments.output, arguments.recipe)


if __name__ == "__main__":
    parser = script.parser(__doc__, Recipe(frozen_epochs=20, epochs=10, batch_size=32))
    parser.add_argument("--split", type=int, choices=[1, 2, 3], default=1)
    parser.add_argument("--frames", type=int, default=8, help="frames per video (default: 8)")
    script.run(parser, main)
