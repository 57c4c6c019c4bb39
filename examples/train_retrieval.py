"""Train descriptors for retrieval, then use them with `attn-vlad index PHOTOS -o INDEX --model run/model`.

    python examples/train_retrieval.py --data DIR --pool attn_vlad

DIR holds train/ and val/, with class folders or with photos named @east@north@...jpg. If val/ has queries/, those
are searched for among the rest. If DIR holds the class folders themselves, every other class is held out.
GSV-Cities is read as downloaded.
"""

from attn_vlad.data.samples import Images, WholePhotos
from attn_vlad.data.splits import retrieval_splits
from attn_vlad.training import MetricLearning, Recipe, script

DEFAULTS = Recipe(frozen_epochs=0, epochs=10, pool_lr=1e-3, sharpness=1.0)


def main(arguments):
    splits = retrieval_splits(arguments.data)
    model = script.model(arguments, num_classes=0)
    training = Images(splits[0], model.preprocessing, **script.augmentation(arguments))
    validation = WholePhotos(splits[1], model.preprocessing)
    return script.fit(arguments, model, MetricLearning(splits[1].is_query, arguments.miner), training, validation)


if __name__ == "__main__":
    parser = script.parser(__doc__, DEFAULTS)
    parser.add_argument("--miner", type=float, metavar="MARGIN", help="learn from the hard pairs alone; 0.1 is usual")
    script.run(script.add_full_run_options(parser, "gsv-cities"), main)
