"""The formulas of docs/pools.md for one sample at a time, in loops. Each takes a float64 pool in eval mode."""

import math

import torch
from torch.nn.functional import normalize


def l2(vector):
    return normalize(vector, dim=-1)


def affine(layer, vector):
    return layer.weight @ vector + (0 if layer.bias is None else layer.bias)


def mlp(layers, vector):
    return affine(layers[-1], affine(layers[0], vector).relu())


def layer_norm(norm, vector):
    return (vector - vector.mean()) / (vector.var(correction=0) + 1e-5).sqrt() * norm.weight + norm.bias


def batch_norm(norm, vector):
    return (vector - norm.running_mean) / (norm.running_var + 1e-5).sqrt() * norm.weight + norm.bias


def salad(pool, x, used, token=None):
    rows, clusters = x[used], pool.num_clusters
    # Any score will do for the dustbin.
    scores = torch.stack([torch.cat([mlp(pool.score, row), row.new_tensor([0.7])]) for row in rows]).T
    masses, v = [1] * clusters + [max(len(rows) - clusters, 1)], rows.new_zeros(len(rows))
    for _ in range(pool.iterations):
        u = torch.stack([math.log(mass) - (row + v).logsumexp(0) for mass, row in zip(masses, scores, strict=True)])
        v = torch.stack([-(column + u).logsumexp(0) for column in scores.T])
    features = [mlp(pool.features, row) for row in rows]
    sums = [sum((scores[k, i] + u[k] + v[i]).exp() * f for i, f in enumerate(features)) for k in range(clusters)]
    token = mlp(pool.token, rows.mean(0) if token is None else token)
    return l2(torch.cat([l2(token), l2(torch.stack(sums)).T.flatten()]))


def attention(layer, query, tokens):
    q = affine(layer.query, query)
    keys, values = (torch.stack([affine(part, token) for token in tokens]) for part in (layer.key, layer.value))
    heads = [slice(start, start + 64) for start in range(0, len(q), 64)]
    return affine(layer.out, torch.cat([(keys[:, h] @ q[h] / 8).softmax(0) @ values[:, h] for h in heads]))


def boq(pool, x, used):
    places, tokens, answers = used.nonzero().tolist(), [], []
    for i, j in places:
        around = [(a, b) for a, b in places if abs(a - i) <= 1 and abs(b - j) <= 1]
        total = sum(pool.project.weight[:, :, a - i + 1, b - j + 1] @ x[a, b] for a, b in around)
        tokens.append(layer_norm(pool.norm, total + pool.project.bias))
    for block in pool.blocks:
        tokens = [layer_norm(block.attention_norm, t + attention(block.attention, t, tokens)) for t in tokens]
        tokens = [layer_norm(block.mlp_norm, t + mlp(block.mlp, t)) for t in tokens]
        for query in block.queries[0]:
            query = layer_norm(block.query_norm, query + attention(block.query_attention, query, block.queries[0]))
            answers.append(layer_norm(block.answer_norm, attention(block.answer_attention, query, tokens)))
    return l2(torch.cat([affine(pool.mix, channel) for channel in torch.stack(answers).T]))


def vlad(pool, x, used):
    """SuperVLAD and burstiness among others."""
    rows, sums = l2(x[used]), [0] * pool.num_clusters
    for row in rows:
        shares = affine(pool.assign, row).softmax(0)
        if (burst := pool.burstiness) is not None:
            count = sum((burst.slope * (2 * row @ other - 2) + burst.offset).sigmoid() for other in rows)
            shares = shares / count**burst.power
        for k in range(pool.num_clusters):
            sums[k] = sums[k] + shares[k] * (row if pool.centroids is None else row - pool.centroids[k])
    return l2(l2(torch.stack(sums)).flatten())


def next_vlad(pool, x, used):
    sums = [0] * pool.num_clusters
    for row in x[used]:
        wide = affine(pool.expand, row)
        gates, scores = affine(pool.gate, wide).sigmoid(), batch_norm(pool.assign_norm, affine(pool.assign, wide))
        for part, gate, logits in zip(wide.chunk(pool.groups), gates, scores.chunk(pool.groups), strict=True):
            for k, share in enumerate(logits.softmax(0)):
                sums[k] = sums[k] + gate * share * (part - pool.centroids[k])
    return batch_norm(pool.norm, l2(torch.stack(sums)).T.flatten())


def covariance(pool, x, used):
    rows = x[used]
    if pool.reduce is not None:
        rows = torch.stack([batch_norm(pool.norm, affine(pool.reduce, row)).relu() for row in rows])
    sigma = sum(torch.outer(row, row) for row in rows - rows.mean(0)) / len(rows)
    identity = torch.eye(len(sigma), dtype=sigma.dtype)
    y, z = sigma / sigma.trace(), identity
    for _ in range(pool.iterations):
        t = (3 * identity - z @ y) / 2
        y, z = y @ t, t @ z
    return torch.cat([row[i:] for i, row in enumerate(sigma.trace().sqrt() * y)])
