"""What users run without this package. Each form reads one of our layers' weights and gives the same output."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import conv2d, normalize

import attn_vlad as av
from attn_vlad.ops.private import onednn_linear
from attn_vlad.ops.products import product


def _finish(rows: Tensor, layer: av.VLAD) -> Tensor:
    return normalize(normalize(rows, dim=2, eps=layer.eps).flatten(1))


def _assign(layer: av.VLAD, x: Tensor, conv: bool) -> tuple[Tensor, Tensor]:
    """Unit descriptors [B,N,D] and their assignments [B,K,N], in the memory order that x came in."""
    if x.ndim == 3:
        x = normalize(x, dim=2)
        return x, layer.assign(x).softmax(2).mT
    x = normalize(x, dim=1)
    if conv:
        logits = conv2d(x, layer.assign.weight[..., None, None], layer.assign.bias).flatten(2)
    else:
        logits = torch.baddbmm(layer.assign.bias[:, None], layer.assign.weight.expand(len(x), -1, -1), x.flatten(2))
    return x.flatten(2).mT, logits.softmax(1)


def loop(layer: av.VLAD, x: Tensor) -> Tensor:
    """The usual snippet: the residuals of one cluster at a time."""
    x, assignments = _assign(layer, x, conv=True)
    rows = [(x - centre).mul_(assignments[:, k, :, None]).sum(1) for k, centre in enumerate(layer.centroids)]
    return _finish(torch.stack(rows, 1), layer)


def matmul(layer: av.VLAD, x: Tensor, conv: bool = False) -> Tensor:
    """NetVLAD as two matrix products. With `conv`, the first is a 1×1 convolution."""
    x, assignments = _assign(layer, x, conv)
    return _finish(assignments @ x - assignments.sum(2, keepdim=True) * layer.centroids, layer)


def attention(layer: av.AttnVLAD, x: Tensor, conv: bool = False) -> Tensor:
    """AttnVLAD's defaults. The "dot" branch is factorised like ours, and builds no [N,N] matrix."""
    assert layer.spatial is not None
    (dot, covariance), score, raw = layer.branches, layer.spatial.score, x
    x, assignments = _assign(layer, x, conv)
    gate = 2 * (score.weight.expand(len(x), -1, -1) @ x.mT + score.bias).sigmoid()
    assignments = assignments * gate
    sums = assignments @ x
    theta, phi = (sums @ dot.projection.T).chunk(2, dim=2)
    z = normalize((theta @ phi.mT).flatten(1))
    if raw.ndim == 3:
        projected = (raw @ covariance.projection.T).mT * gate
    elif conv:
        projected = conv2d(raw, covariance.projection[..., None, None]).flatten(2) * gate
    else:
        projected = covariance.projection.expand(len(x), -1, -1) @ raw.flatten(2) * gate
    parts = [
        _finish(sums - assignments.sum(2, keepdim=True) * layer.centroids, layer),
        layer.non_local_weight["dot"] * normalize(z * (z.square() + 1e-8).rsqrt().sqrt()),
        layer.non_local_weight["covariance"] * covariance.describe(projected @ projected.mT),
    ]
    return normalize(torch.cat(parts, 1))


def floor_routes(x: Tensor, clusters: int, backward: bool) -> list[list[Callable[[], object]]]:
    """For each bare matrix product that a pass needs, the ways to run it. The floor is the sum of the best times."""
    x = x.detach() if x.ndim == 3 else x.detach().flatten(2).mT
    samples, positions, dim = x.shape
    weight, assignments = x.new_ones(clusters, dim).uniform_(), x.new_ones(samples, clusters, positions).uniform_()
    per_sample = weight.expand(samples, -1, -1).contiguous()

    def routes(left: Tensor, right: Tensor) -> list[Callable[[], object]]:
        jobs: list[Callable[[], object]] = [partial(torch.matmul, left, right), partial(product, left, right)]
        if torch.backends.mkldnn.is_available():
            # oneDNN sample by sample, direct and transposed, with each small operand laid out as it likes best.
            lefts, big = left.expand(samples, -1, -1), right.numel() == x.numel()
            for rows, weights in ((lefts.contiguous(), right.mT), (right.mT if big else right.mT.contiguous(), lefts)):
                weights = weights if big and weights is not lefts else weights.mT.contiguous().mT
                pairs = list(zip(rows, weights, strict=True))
                jobs.append(lambda pairs=pairs: [onednn_linear(a, w) for a, w in pairs])
        return jobs

    scores, sums = routes(weight, x.mT), routes(assignments, x)
    if x.stride(1) == 1:
        scores.append(partial(conv2d, x.mT[..., None], weight[..., None, None]))
    elif torch.backends.mkldnn.is_available():
        scores.append(partial(onednn_linear, x, weight.T.contiguous().T))
    if not backward:
        return [scores, sums]
    # The two products for x's gradient share their output, so they run as one of twice the depth.
    mix, directions = torch.cat([assignments, assignments], 1), torch.cat([per_sample, per_sample], 1)
    to_x = routes(directions.mT, mix) if x.stride(1) == 1 else routes(mix.mT, directions)
    return [scores, sums, routes(per_sample, x.mT), sums, to_x]
