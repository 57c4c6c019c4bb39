"""What the accuracy benchmarks share: finished runs kept on disk, and the table of leads with their intervals."""

import itertools
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from attn_vlad.training import Classification

from ..timing import machine, print_table

OURS = "AttnVLAD"


class Marking(Classification):
    """Keeps 1 or 0 for each sample of the last validation."""

    def metrics(self, outputs: Tensor, labels: Tensor, numbers: Tensor) -> dict[str, float]:
        self.correct = (outputs.argmax(1) == labels).double()
        return super().metrics(outputs, labels, numbers)


def grid(**rates: tuple[float, ...]) -> list[dict[str, float]]:
    return [dict(zip(rates, values, strict=True)) for values in itertools.product(*rates.values())]


def kept(folder: Path, settings: dict, run: Callable[[], Tensor]) -> Tensor:
    """The marks [samples] of the run with these `settings`: from `folder`, or else from `run`, and then kept there."""
    described = json.dumps(settings, sort_keys=True)
    path = folder / f"{zlib.crc32(described.encode()):08x}.json"
    if not path.exists():
        marks = run()
        print(f"{100 * marks.mean():.1f} {described}", flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part")
        unfinished.write_text(json.dumps({"settings": described, "marks": marks.int().tolist()}))
        unfinished.replace(path)
    stored = json.loads(path.read_text())
    if stored["settings"] != described:
        raise ValueError(f"{path} is of another run: {stored['settings']}")
    return torch.tensor(stored["marks"], dtype=torch.float64)


def report(
    results: Mapping[str, Mapping[str, Tensor]],
    baselines: list[str],
    groups: Mapping[str, Tensor],
    picture: Path,
    untouched: Sequence[str] = (),
) -> None:
    """`results` has the marks [seeds, samples] by head and data set. Nothing was chosen on the sets in `untouched`."""

    def over(name: str, rivals: dict[str, str]) -> Tensor:
        return _lead({data: results[name][data] - results[rival][data] for data, rival in rivals.items()}, groups)

    accuracy = {name: {data: 100 * float(marks[data].mean()) for data in groups} for name, marks in results.items()}
    strongest = max(baselines, key=lambda name: sum(accuracy[name].values()))
    leads = {name: over(name, dict.fromkeys(groups, strongest)) for name in results}
    rows = [{"head": name} | accuracy[name] | {f"mean lead over {strongest}": _shown(leads[name])} for name in results]
    print_table(f"Test accuracy on {machine()}", rows)
    best = {data: max(baselines, key=lambda name, data=data: accuracy[name][data]) for data in groups}
    print(f"\n{OURS} over NetVLAD: {_shown(over(OURS, dict.fromkeys(groups, 'NetVLAD')))}")
    print(f"over each data set's best baseline: {_shown(over(OURS, best))}")
    for data, rival in best.items():
        print(f"{data}, over {rival}: {_shown(over(OURS, {data: rival}))}")
    if untouched:
        print(f"where nothing was chosen: {_shown(over(OURS, {data: best[data] for data in untouched}))}")
    _plot(leads, strongest, picture)


def report_pair(title: str, results: Mapping[str, Mapping[str, Tensor]], groups: Mapping[str, Tensor]) -> None:
    """`results` is as for `report`, and holds our head and one other."""
    (rival,) = results.keys() - {OURS}
    rows = [{"head": name} | {data: 100 * float(results[name][data].mean()) for data in groups} for name in results]
    print_table(title, rows)
    differences = {data: results[OURS][data] - results[rival][data] for data in groups}
    print(f"\n{OURS} over {rival}: {_shown(_lead(differences, groups))}")
    for data, difference in differences.items():
        print(f"{data}: {_shown(_lead({data: difference}, groups))}")


def _plot(leads: dict[str, Tensor], rival: str, path: Path) -> None:
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.add_subplot()
    figure.supxlabel(f"accuracy less that of {rival}: mean over the data sets, and 95% interval", size="medium")
    axes.axvline(0, color="grey", linewidth=1)
    for name, (low, middle, high) in reversed(leads.items()):
        axes.errorbar(middle, name, xerr=[[middle - low], [high - middle]], fmt="o", color="C0")
    figure.savefig(path, dpi=110)


def _lead(differences: Mapping[str, Tensor], groups: Mapping[str, Tensor]) -> Tensor:
    """The mean over data sets of `differences` [seeds, samples] in points, between the ends of its 95% interval."""
    means = torch.stack([_resample(values, groups[data]) for data, values in differences.items()]).mean(0)
    low, high = means.quantile(torch.tensor([0.025, 0.975]).double())
    return torch.stack([low, 100 * torch.stack([values.mean() for values in differences.values()]).mean(), high])


def _shown(interval: Tensor) -> str:
    return "{1:+.1f} ({0:+.1f} to {2:+.1f})".format(*interval)


def _resample(differences: Tensor, groups: Tensor, draws: int = 2000) -> Tensor:
    """Bootstrap means [draws], drawing both seeds and groups of samples anew."""
    generator, places = torch.Generator().manual_seed(len(groups)), groups.unique(return_inverse=True)[1]

    def counts(size: int) -> Tensor:
        drawn = torch.randint(size, (draws, size), generator=generator)
        return torch.zeros(draws, size, dtype=torch.float64).scatter_add_(1, drawn, torch.ones(draws, size).double())

    seeds, samples = counts(len(differences)), counts(int(places.max()) + 1)[:, places]
    return 100 * (seeds @ differences * samples).sum(1) / (len(differences) * samples.sum(1))
