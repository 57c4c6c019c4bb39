"""Train descriptors for retrieval, then use them with `attn-vlad index PHOTOS -o INDEX --model run/model`.

    python examples/train_retrieval.py --data DIR --pool attn_vlad

DIR holds train/ and val/, with class folders or with photos named @east@north@...jpg. If val/ has queries/, those
are searched for among the rest. If DIR holds the class folders themselves, every other class is held out.
GSV-Cities is read as downloaded.
"""

from attn_vlad.data.samples import Images
from attn_vlad.data.splits import retrieval_splits
from attn_vlad.training import MetricLearning, Recipe, script, train


def main(arguments):
    splits = retrieval_splits(arguments.data)
    model = script.model(arguments, num_classes=0)
    objective = MetricLearning(splits[1].is_query)
    training, validation = (Images(split, model.preprocessing) for split in splits)
    return train(model, objective, training, validation, arguments.output, arguments.recipe)


if __name__ == "__main__":
    script.run(script.parser(__doc__, Recipe(frozen_epochs=0, epochs=10, pool_lr=1e-3, sharpness=1.0)), main)
