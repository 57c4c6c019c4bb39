"""Train a classifier on several stages of a network at once, merged and refined by self-attention.

    python examples/train_multi_scale.py --data DIR --stages layer2 layer3 layer4
    python examples/train_multi_scale.py --data CIFAR --backbone five_conv --no-pretrained --image-size 32

DIR is laid out as for train_imagenet.py. The backbone is a timm network or five_conv.
"""

import argparse

import torch

import attn_vlad as av
from attn_vlad.data.samples import Images
from attn_vlad.data.splits import classification_splits
from attn_vlad.training import Classification, Recipe, script, train


def main(arguments):
    splits = classification_splits(arguments.data)
    torch.manual_seed(arguments.recipe.seed)
    backbone = av.MultiScale(
        arguments.backbone or "resnet18",
        arguments.stages,
        arguments.merge,
        arguments.attention,
        pretrained=arguments.pretrained,
        image_size=arguments.image_size,
    )
    model = script.model(arguments, len(splits[0].classes), backbone)
    training, validation = (Images(split, model.preprocessing) for split in splits)
    return train(model, Classification(), training, validation, arguments.output, arguments.recipe)


if __name__ == "__main__":
    parser = script.parser(__doc__, Recipe(dropout=0.1), image_size="the backbone's")
    parser.add_argument("--stages", nargs="+", default=[-3, -2, -1], help="their names (default: the last three)")
    parser.add_argument("--merge", choices=["concat", "add"], default="concat")
    parser.add_argument("--attention", action=argparse.BooleanOptionalAction, default=True)
    script.run(parser, main)
