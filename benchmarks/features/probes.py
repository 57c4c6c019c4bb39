"""A linear classifier on fixed descriptors, tuned on validation data."""

import statistics
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

type Split = tuple[Tensor, Tensor]
"""Descriptors [n,size] and labels [n]."""


def linear_probe(training: Split, validation: Split, test: Split) -> tuple[float, float]:
    """Validation and test accuracy in percent of logistic regression, at the best of four penalties."""
    x, labels = training
    mean = x.mean(0)
    scale = (x - mean).square().sum(1).mean().rsqrt()
    centred = (x - mean) * scale
    weight, bias = (torch.zeros(*shape, int(labels.max()) + 1, requires_grad=True) for shape in ([x.shape[1]], []))
    results = []
    # From strong to weak, each fit starting from the last.
    for penalty in (1e-3, 1e-4, 1e-5, 1e-6):
        optimizer = torch.optim.LBFGS([weight, bias], max_iter=40, history_size=10, line_search_fn="strong_wolfe")

        def loss(penalty: float = penalty) -> Tensor:
            weight.grad = bias.grad = None
            value = cross_entropy(centred @ weight + bias, labels) + penalty / 2 * weight.square().sum()
            value.backward()
            return value.detach()

        optimizer.step(loss)
        hits = ((((rows - mean) * scale) @ weight + bias).argmax(1) == right for rows, right in (validation, test))
        results.append(tuple(100 * float(hit.double().mean()) for hit in hits))
    return max(results, key=lambda pair: pair[0])


def spread(values: Iterable[float]) -> str:
    """The mean and the standard deviation over seeds."""
    values = list(values)
    return f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}"
