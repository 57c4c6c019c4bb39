"""How well descriptors separate classes and keep the inputs' geometry."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...extras import require
from ...files import PathLike

# Of more descriptors, a fixed random sample is used: it has two million pairs.
MAX_SAMPLES = 2000
_LEGEND = 25

type Labels = Sequence[Any] | np.ndarray | Tensor


@dataclass(frozen=True)
class Diagnostics:
    """What `diagnose` found."""

    within: float | None
    """The mean Euclidean distance between descriptors of one class, or None if no class has two."""
    between: float | None
    """That between descriptors of different classes."""
    correlation: float | None
    """Pearson's, between the pairwise distances of the descriptors and those of the inputs, if both vary."""


def diagnose(
    descriptors: Tensor | np.ndarray, labels: Labels, inputs: Tensor | np.ndarray | None = None
) -> Diagnostics:
    """Measure how well `descriptors` [n,size] separate the classes of their n `labels`.

    With the `inputs` [n,...] that they describe, it also measures how well they keep the inputs' distances.

    Examples:
        >>> descriptors = torch.tensor([[0.0, 0.0], [0.0, 1.0], [5.0, 0.0], [5.0, 1.0]])
        >>> result = av.diagnose(descriptors, ["cat", "cat", "dog", "dog"])
        >>> round(result.within, 2), round(result.between, 2)
        (1.0, 5.05)
    """
    rows, classes, _, chosen = _sample(descriptors, labels)
    first, second = torch.triu_indices(len(rows), len(rows), 1)
    distances, same = _distances(rows)[first, second], classes[first] == classes[second]
    within, between = (float(distances[pairs].mean()) if pairs.any() else None for pairs in (same, ~same))
    if inputs is None:
        return Diagnostics(within, between, None)
    if len(inputs) != len(descriptors):
        raise ValueError(f"expected an input for each of {len(descriptors)} descriptors, got {len(inputs)}")
    original = _distances(_rows(inputs, chosen))[first, second]
    if len(distances) < 2:  # One pair has no spread to correlate.
        return Diagnostics(within, between, None)
    correlation = torch.corrcoef(torch.stack([distances, original]))[0, 1]
    return Diagnostics(within, between, None if correlation.isnan() else float(correlation))


def plot_embedding(descriptors: Tensor | np.ndarray, labels: Labels, path: PathLike) -> None:
    """Draw a t-SNE of `descriptors` [n,size], coloured by label, to a .png, .svg or .pdf file.

    Examples:
        >>> av.plot_embedding(torch.randn(8, 16), ["cat", "dog"] * 4, "classes.png")
    """
    rows, classes, names, _ = _sample(descriptors, labels)
    embed = require("sklearn.manifold", "retrieval").TSNE(
        perplexity=min(30, (len(rows) - 1) / 3), metric="precomputed", init="random", random_state=0
    )
    points = embed.fit_transform(_distances(rows).numpy())
    figure = require("matplotlib.figure", "retrieval").Figure(figsize=(7, 5), layout="constrained")
    axes = figure.add_subplot(xticks=[], yticks=[], title=f"t-SNE of {len(rows)} descriptors")
    marks = [
        axes.scatter(
            *points[classes.numpy() == number].T, s=12, color=f"C{number % 10}", marker="o^sPX"[number // 10 % 5]
        )
        for number in range(len(names))
    ]
    if len(names) <= _LEGEND:
        # Between two dollar signs, Matplotlib would read a formula.
        figure.legend(marks, [name.replace("$", r"\$") for name in names], loc="outside right upper", fontsize=8)
    figure.savefig(Path(path).expanduser(), dpi=130)


def sample_places(count: int) -> Tensor:
    """Which of `count` descriptors are used."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:MAX_SAMPLES].sort().values


def _sample(descriptors: Tensor | np.ndarray, labels: Labels) -> tuple[Tensor, Tensor, list[str], Tensor]:
    """The rows [m,size], their class numbers [m], the classes' names, and the rows' places."""
    values = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    if descriptors.ndim != 2 or len(descriptors) < 2 or values.shape != (len(descriptors),):
        raise ValueError(
            f"expected at least two descriptors [n,size] and n labels, got {list(descriptors.shape)} and "
            f"{list(values.shape)}"
        )
    chosen = sample_places(len(descriptors))
    names, classes = np.unique(values[chosen.numpy()], return_inverse=True)
    return _rows(descriptors, chosen), torch.from_numpy(classes), [str(name) for name in names], chosen


def _rows(values: Tensor | np.ndarray, chosen: Tensor) -> Tensor:
    rows = torch.as_tensor(values[chosen.tolist()]).detach().to("cpu", torch.float32).reshape(len(chosen), -1)
    if not rows.isfinite().all():
        raise ValueError("expected finite descriptors and inputs, got NaN or infinity")
    return rows


def _distances(rows: Tensor) -> Tensor:
    centred = rows - rows.mean(0)  # Distances come from products, which a shared offset would round.
    return torch.cdist(centred, centred).fill_diagonal_(0)
