"""The formulas of docs/pools.md as a careful user would write them in PyTorch, on the weights of our pools.

Each takes a map [B,D,H,W] whose channels are adjacent in memory, as a ViT gives it. Every sum is a matrix product.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear, normalize, pad


def _rows(x: Tensor) -> Tensor:
    return x.flatten(2).mT


def salad(pool: Any, x: Tensor, class_token: Tensor) -> Tensor:
    def mlp(layers: Any, rows: Tensor) -> Tensor:
        hidden = dropout(linear(rows, layers[0].weight, layers[0].bias), layers[1].p, pool.training)
        return linear(hidden.relu(), layers[3].weight, layers[3].bias)

    scores, clusters = pad(mlp(pool.score, _rows(x)), (0, 1)), pool.num_clusters
    masses = x.new_tensor([1] * clusters + [scores.shape[1] - clusters]).log()
    v = torch.zeros_like(scores[..., :1])
    for _ in range(pool.iterations):
        u = masses - (scores + v).logsumexp(1, keepdim=True)
        v = -(scores + u).logsumexp(2, keepdim=True)
    sums = mlp(pool.features, _rows(x)).mT @ (scores + u + v).exp()[..., :clusters]
    return normalize(torch.cat([normalize(mlp(pool.token, class_token)), normalize(sums).flatten(1)], 1))


class BoQ(nn.Module):
    """Of torch's stock transformer modules."""

    def __init__(self, pool: Any) -> None:
        super().__init__()
        self.pool, self.blocks, width = pool, nn.ModuleList(), pool.project.out_channels
        for ours in pool.blocks:
            encoder = nn.TransformerEncoderLayer(width, width // 64, 4 * width, dropout=0, batch_first=True)
            encoder.self_attn, encoder.norm1, encoder.norm2 = _stock(ours.attention), ours.attention_norm, ours.mlp_norm
            encoder.linear1.load_state_dict(ours.mlp[0].state_dict())
            encoder.linear2.load_state_dict(ours.mlp[2].state_dict())
            self.blocks.append(nn.ModuleList([encoder, _stock(ours.query_attention), _stock(ours.answer_attention)]))

    def forward(self, x: Tensor) -> Tensor:
        tokens, answers = self.pool.norm(_rows(self.pool.project(x))), []
        for ours, (encoder, among_queries, to_tokens) in zip(self.pool.blocks, self.blocks, strict=True):
            tokens, q = encoder(tokens), ours.queries.repeat(len(x), 1, 1)
            q = ours.query_norm(q + among_queries(q, q, q, need_weights=False)[0])
            answers.append(ours.answer_norm(to_tokens(q, tokens, tokens, need_weights=False)[0]))
        return normalize(self.pool.mix(torch.cat(answers, 1).mT).flatten(1))


def _stock(ours: Any) -> nn.MultiheadAttention:
    stock = nn.MultiheadAttention(ours.out.in_features, ours.out.in_features // 64, batch_first=True)
    parts = ours.query, ours.key, ours.value
    state = {f"in_proj_{kind}": torch.cat([getattr(part, kind) for part in parts]) for kind in ("weight", "bias")}
    stock.load_state_dict(state | ours.out.state_dict(prefix="out_proj."))
    return stock


def vlad(pool: Any, x: Tensor) -> Tensor:
    """SuperVLAD, or NetVLAD with burstiness."""
    rows = normalize(_rows(x), dim=2)
    shares = pool.assign(rows).softmax(2)[..., : pool.num_clusters]
    if (burst := pool.burstiness) is not None:
        counts = (burst.slope * (2 * (rows @ rows.mT) - 2) + burst.offset).sigmoid().sum(2, keepdim=True)
        shares = shares / counts**burst.power
    sums = shares.mT @ rows
    if pool.centroids is not None:
        sums = sums - shares.sum(1)[..., None] * pool.centroids
    return normalize(normalize(sums, dim=2).flatten(1))


def next_vlad(pool: Any, x: Tensor) -> Tensor:
    wide, samples = pool.expand(_rows(x)), len(x)
    scores = pool.assign_norm(pool.assign(wide).flatten(0, 1)).view(samples, -1, pool.num_clusters)
    shares = scores.softmax(2) * pool.gate(wide).sigmoid().view(samples, -1, 1)
    sums = shares.mT @ wide.view(samples, shares.shape[1], -1) - shares.sum(1)[..., None] * pool.centroids
    return pool.norm(normalize(sums, dim=2).mT.flatten(1))


def covariance(pool: Any, x: Tensor) -> Tensor:
    """Three steps, without the products by the identity and the last Z."""
    rows = linear(_rows(x), pool.reduce.weight)
    rows = pool.norm(rows.flatten(0, 1)).relu().view_as(rows)
    rows = rows - rows.mean(1, keepdim=True)
    sigma, three = rows.mT @ rows / rows.shape[1], 3 * torch.eye(pool.side, device=x.device)
    trace = sigma.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    y = sigma / trace
    z = (three - y) / 2
    y = y @ z
    t = (three - z @ y) / 2
    y, z = y @ t, t @ z
    row, column = torch.triu_indices(pool.side, pool.side, device=x.device)
    return (y @ ((three - z @ y) / 2) * trace.sqrt()).flatten(1).index_select(1, row * pool.side + column)
