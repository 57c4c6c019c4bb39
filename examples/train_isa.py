"""Learn stacked ISA filters from UCF101's training videos without their labels, then a classifier on top.

    python examples/train_isa.py --data DIR --pool action_vlad

DIR is laid out as for train_ucf101.py.
"""

import torch

import attn_vlad as av
from attn_vlad.data.samples import Clips, each_readable
from attn_vlad.data.splits import ucf101_splits
from attn_vlad.training import Classification, Recipe, script, train


def main(arguments):
    splits = ucf101_splits(arguments.data)
    isa = av.StackedISA(drop=arguments.drop, image_size=arguments.image_size or 64)
    training, test = (Clips(split, isa.preprocessing, arguments.frames, consecutive=True) for split in splits)
    clips = each_readable(training, 1000, torch.Generator().manual_seed(arguments.recipe.seed))
    isa.fit(((x[None], mask[None]) for x, mask in clips), patches=arguments.patches, seed=arguments.recipe.seed)
    model = script.model(arguments, len(splits[0].classes), isa)
    return train(model, Classification(), training, test, arguments.output, arguments.recipe)


if __name__ == "__main__":
    recipe = Recipe(frozen_epochs=10, epochs=0, batch_size=32, head_lr=3e-2, pool_lr=3e-3)
    parser = script.parser(__doc__, recipe, image_size=64)
    parser.add_argument("--frames", type=int, default=30, help="consecutive frames per video (default: 30)")
    parser.add_argument("--patches", type=int, default=50_000, help="to learn the filters from (default: 50,000)")
    parser.add_argument("--drop", type=float, default=0.0, help="the share of positions to leave out (default: 0)")
    script.run(parser, main)
