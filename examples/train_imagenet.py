"""Train a classifier on ImageNet, or on any data set with one folder per class.

    python examples/train_imagenet.py --data DIR --pool attn_vlad
    torchrun --nproc-per-node 8 examples/train_imagenet.py --data DIR --backbone resnet50 --batch-size 1024

DIR holds train/ and val/. If it holds the class folders themselves, about a tenth of the images is held out.
ImageNet, from Kaggle or with its devkit, and Tiny ImageNet are read as downloaded.
"""

from attn_vlad.data.samples import Images
from attn_vlad.data.splits import classification_splits
from attn_vlad.training import Classification, Recipe, script


def main(arguments):
    splits = classification_splits(arguments.data)
    model = script.model(arguments, num_classes=len(splits[0].classes))
    training, validation = (Images(split, model.preprocessing, **script.augmentation(arguments)) for split in splits)
    return script.fit(arguments, model, Classification(), training, validation)


if __name__ == "__main__":
    script.run(script.add_full_run_options(script.parser(__doc__, Recipe(batch_size=128)), "imagenet"), main)
