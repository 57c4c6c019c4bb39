"""What the first ISA layer learnt: its filters, and its answers to drifting gratings."""

import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import attn_vlad as av

# A grating's phase and orientation in radians, its cycles per pixel, and its pixels per frame.
AXES = {
    "shift (cycles)": torch.arange(-4, 5) * math.pi / 4,
    "orientation (degrees)": torch.arange(-6, 7) * math.pi / 12,
    "frequency (octaves)": torch.arange(-4, 5) / 2,
    "speed (pixels per frame)": torch.arange(-4, 5) / 2,
}
UNITS = (1 / (2 * math.pi), 180 / math.pi, 1, 1)


@torch.no_grad()
def responses(isa: av.StackedISA, gratings: Tensor) -> Tensor:
    """Each pair's response [n,F/2] to gratings [n,4]: phase, orientation, log2 of the frequency, and speed."""
    t, y, x = torch.meshgrid(*(torch.arange(side) - (side - 1) / 2 for side in isa.first.kernel_size), indexing="ij")
    parts = []
    for block in gratings.split(2048):
        phase, angle, octave, speed = block.T[..., None, None, None]
        waves = torch.cos(2 * math.pi * 2**octave * (x * angle.cos() + y * angle.sin() - speed * t) + phase)
        # Contrast falls with frequency, as in photos. At equal contrast, whitened filters all favour their cut-off.
        parts.append(isa.first_responses((2 ** (-octave - 5) * waves)[:, None]).flatten(1))
    return torch.cat(parts)


def tuning_curves(isa: av.StackedISA) -> dict[str, Tensor]:
    """For each axis, every pair's response [pairs, steps] as its best grating changes along it, over the peak."""
    grid = torch.cartesian_prod(
        torch.arange(2) * math.pi / 2,
        torch.arange(12) * math.pi / 12,
        torch.linspace(-4.5, -1.5, 7),
        torch.arange(-6, 7) / 2,
    )
    energy = responses(isa, grid).square().unflatten(0, (2, -1)).sum(0)
    best, curves = grid[energy.argmax(0)], {}

    def along(axis: int, steps: Tensor) -> Tensor:
        gratings = best[:, None] + steps[:, None] * torch.eye(4)[axis]
        return responses(isa, gratings.flatten(0, 1)).unflatten(0, gratings.shape[:2]).diagonal(dim1=0, dim2=2).T

    phases = torch.arange(16) * math.pi / 16
    best[:, 0] = phases[along(0, phases).argmax(1)]
    for axis, (name, steps) in enumerate(AXES.items()):
        own = along(axis, steps)
        curves[name] = own / own.amax(1, keepdim=True)
    return curves


def draw(learnt: av.StackedISA, random: av.StackedISA, path: Path) -> list[dict[str, object]]:
    """Write the picture, and return for each axis the median of a pair's least response over its greatest."""
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=(3, 2))
    # A pair's two filters side by side.
    filters = learnt.first.weight.detach()[:, 0, ::2].unflatten(0, (2, -1))[:, :24]
    filters = filters / filters.abs().amax((0, 2, 3, 4), keepdim=True)
    strips = torch.nn.functional.pad(filters, (1, 1, 1, 1), value=1).permute(1, 3, 0, 2, 4).flatten(2)
    sheet = torch.nn.functional.pad(strips, (0, 12), value=1).unflatten(0, (-1, 3)).transpose(1, 2).flatten(2)
    axes = top.add_subplot(title="The first 24 pairs of filters, each filter in every other frame")
    axes.imshow(sheet.flatten(0, 1), cmap="gray")
    axes.set_axis_off()

    curves = {"learnt": tuning_curves(learnt), "random": tuning_curves(random)}
    for axes, (name, steps), unit in zip(bottom.subplots(1, 4, sharey=True), AXES.items(), UNITS, strict=True):
        for label, by_axis in curves.items():
            low, middle, high = by_axis[name].quantile(torch.tensor([0.25, 0.5, 0.75]), dim=0)
            axes.plot(unit * steps, middle, label=label)
            axes.fill_between(unit * steps, low, high, alpha=0.2)
        axes.set(xlabel=name, ylim=(0, 1.05))
    bottom.axes[0].set_ylabel("response over the peak")
    bottom.axes[-1].legend(loc="upper right", fontsize=8)
    bottom.suptitle("Change from each pair's best grating: median and quartiles")
    figure.savefig(path, dpi=100)
    return [
        {"filters": label} | {name: float(curve.amin(1).median()) for name, curve in by_axis.items()}
        for label, by_axis in curves.items()
    ]
