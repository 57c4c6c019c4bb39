"""Train a backbone on photos without labels. Then fine-tune it with another script's `--backbone run/model`.

    python examples/train_self_supervised.py --data PHOTOS --objective colour --backbone five_conv --image-size 32

PHOTOS is any folder of photos. A tenth of them is held out.
"""

import torch

import attn_vlad as av
from attn_vlad.data.samples import Images
from attn_vlad.data.splits import Labelled
from attn_vlad.training import MixedRotations, Recipe, Rotation, RotationAndColour, script, train

OBJECTIVES = {"rotation": lambda _: Rotation(), "colour": RotationAndColour, "mixed": lambda _: MixedRotations()}


def main(arguments):
    files = av.list_photos([arguments.data])
    photos, held_out = Labelled(files, torch.zeros(len(files)), []), torch.arange(len(files)) % 10 == 0
    model = script.model(arguments, num_classes=1)
    training, validation = (Images(photos.where(keep), model.preprocessing) for keep in (~held_out, held_out))
    objective = OBJECTIVES[arguments.objective](training)
    model.reset_head(objective.num_classes)
    return train(model, objective, training, validation, arguments.output, arguments.recipe)


if __name__ == "__main__":
    parser = script.parser(__doc__, Recipe(head_lr=1e-3), pool="avg")
    parser.add_argument(
        "--objective", choices=list(OBJECTIVES), default="colour", help="what to predict (default: colour)"
    )
    parser.set_defaults(pretrained=False)
    script.run(parser, main)
