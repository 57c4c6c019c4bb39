"""The matched comparison of pooling heads on frozen features, as a table and a plot.

    python -m benchmarks.accuracy [--uc-merced DIR] [--cifar-100 DIR] [--ucf101 DIR] [--plot accuracy.png]

Each head gets the same features, schedule and four tuning runs on validation data, then five seeds on the test data.
"""

import argparse
import itertools
from dataclasses import replace
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import attn_vlad as av
from attn_vlad.data.samples import Features
from attn_vlad.training import Classification, Recipe, train

from . import accuracy_data
from .accuracy_data import Task
from .timing import print_table

CLUSTERS, SEEDS = 32, range(5)
BASELINE, MATCHED, OURS = "NetVLAD", "NetVLAD, as many parameters", "AttnVLAD, defaults"


def attn(attention: str | None, non_local: str | None) -> dict:
    return {"pool": "attn_vlad", "attention": attention, "non_local": non_local}


HEADS: dict[str, dict] = {
    "average": {"pool": "avg"},
    "GeM": {"pool": "gem"},
    "NetVLAD": {"pool": "netvlad"},
    MATCHED: {"pool": "netvlad"},
    "GhostVLAD": {"pool": "ghost_vlad"},
    "ActionVLAD": {"pool": "action_vlad"},
    OURS: {"pool": "attn_vlad"},
    "defaults and channel gate": {"pool": "attn_vlad", "attention": "both"},
    "spatial gate only": attn("spatial", None),
    "channel gate only": attn("channel", None),
    "dot only": attn(None, "dot"),
    "softmax only": attn(None, "softmax"),
    "covariance only": attn(None, "covariance"),
}
# The heads without a vocabulary have one rate to tune, and get four values of it.
VLAD_GRID = [{"head_lr": head, "pool_lr": pool} for head, pool in itertools.product((1.5e-2, 5e-2), (3e-3, 1.5e-2))]
PLAIN_GRID = [{"head_lr": head} for head in (3e-3, 1e-2, 3e-2, 1e-1)]


class Recording(Classification):
    def metrics(self, outputs: Tensor, labels: Tensor, numbers: Tensor) -> dict[str, float]:
        self.correct = (outputs.argmax(1) == labels).double()
        return super().metrics(outputs, labels, numbers)


def build(task: Task, head: dict) -> av.Model:
    """The backbone gives only the width here, since the features are cached."""
    options = {"num_clusters": CLUSTERS, "num_classes": int(task.training.labels.max()) + 1} | head
    return av.create_model(**accuracy_data.BACKBONE, pretrained=False, image_size=32, **options)


def widened(task: Task, head: dict) -> dict:
    """`head` with the fewest clusters that give it as many parameters as AttnVLAD's defaults."""

    def size(head: dict) -> int:
        return sum(parameter.numel() for parameter in build(task, head).parameters())

    candidates = (head | {"num_clusters": clusters} for clusters in itertools.count(CLUSTERS))
    target = size(HEADS[OURS])
    return next(candidate for candidate in candidates if size(candidate) >= target)


def correct(task: Task, head: dict, rates: dict, seed: int, samples: Features) -> Tensor:
    """Train one head, and return 1 or 0 for each of `samples`."""
    torch.manual_seed(seed)
    model = build(task, head)
    recipe = Recipe(frozen_epochs=task.epochs, epochs=0, batch_size=32, mixed_precision=False, seed=seed)
    train(model, objective := Recording(), task.training, samples, None, replace(recipe, **rates))
    return objective.correct


def tune_and_test(task: Task, head: dict) -> tuple[dict, Tensor]:
    """The rates that are best on validation data, and the test results [seeds, samples] with them."""
    grid = PLAIN_GRID if head["pool"] in ("avg", "gem") else VLAD_GRID
    best = max(grid, key=lambda rates: correct(task, head, rates, len(SEEDS), task.validation).mean())
    return best, torch.stack([correct(task, head, best, seed, task.test) for seed in SEEDS])


def resample(differences: Tensor, groups: Tensor, draws: int = 2000) -> Tensor:
    """Bootstrap means [draws] of `differences` [seeds, samples], drawing both seeds and groups of samples anew."""
    generator, places = torch.Generator().manual_seed(len(groups)), groups.unique(return_inverse=True)[1]

    def counts(size: int) -> Tensor:
        drawn = torch.randint(size, (draws, size), generator=generator)
        return torch.zeros(draws, size, dtype=torch.float64).scatter_add_(1, drawn, torch.ones(draws, size).double())

    seeds, samples = counts(len(differences)), counts(int(places.max()) + 1)[:, places]
    return 100 * (seeds @ differences * samples).sum(1) / (len(differences) * samples.sum(1))


def plot(leads: dict[str, Tensor], path: Path) -> None:
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.add_subplot(xlabel=f"accuracy less {BASELINE}'s, mean over the data sets, with 95% intervals")
    axes.axvline(0, color="grey", linewidth=1)
    for name, (low, middle, high) in reversed(leads.items()):
        axes.errorbar(middle, name, xerr=[[middle - low], [high - middle]], fmt="o", color="C0")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sources = {
        "UC Merced": accuracy_data.uc_merced,
        "CIFAR-100": accuracy_data.cifar_100,
        "UCF101": accuracy_data.ucf101,
    }
    for source in sources.values():
        parser.add_argument(f"--{source.__name__.replace('_', '-')}", type=Path)
    parser.add_argument("--plot", type=Path, default=Path("accuracy.png"))
    arguments = parser.parse_args()
    tasks = {name: source(root) for name, source in sources.items() if (root := getattr(arguments, source.__name__))}
    if not tasks:
        parser.error("name at least one data set")

    results: dict[tuple[str, str], Tensor] = {}
    for (data, task), (name, head) in itertools.product(tasks.items(), HEADS.items()):
        if name == "ActionVLAD" and task.test.masks is None:
            results[data, name] = results[data, "NetVLAD"]  # On still images they are one layer.
            continue
        rates, results[data, name] = tune_and_test(task, widened(task, head) if name == MATCHED else head)
        print(f"{data}, {name}: {100 * results[data, name].mean():.1f} with {rates}", flush=True)

    def lead(name: str, rivals: dict[str, str]) -> Tensor:
        """The mean over the data sets of a head's lead over its rival on each, between the ends of its interval."""
        differences = {data: results[data, name] - results[data, rival] for data, rival in rivals.items()}
        means = torch.stack([resample(differences[data], tasks[data].test_groups) for data in rivals]).mean(0)
        low, high = means.quantile(torch.tensor([0.025, 0.975]).double())
        return torch.stack([low, 100 * torch.stack([part.mean() for part in differences.values()]).mean(), high])

    def shown(values: Tensor) -> str:
        return "{1:+.1f} ({0:+.1f} to {2:+.1f})".format(*values)

    leads = {name: lead(name, dict.fromkeys(tasks, BASELINE)) for name in HEADS}
    rows = [
        {"head": name}
        | {data: 100 * float(results[data, name].mean()) for data in tasks}
        | {f"mean lead over {BASELINE}": shown(leads[name])}
        for name in HEADS
    ]
    print_table("Test accuracy", rows)
    baselines = [name for name, head in HEADS.items() if head["pool"] != "attn_vlad"]
    best = {data: max(baselines, key=lambda name, data=data: results[data, name].mean()) for data in tasks}
    print(f"\n{OURS} over each data set's best baseline, {best}: {shown(lead(OURS, best))}")
    for data, rival in best.items():
        print(f"{data}: {shown(lead(OURS, {data: rival}))}")
    plot(leads, arguments.plot)


if __name__ == "__main__":
    main()
