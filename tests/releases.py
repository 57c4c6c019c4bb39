"""Files like the releases of MegaLoc, SALAD, BoQ, SuperVLAD and VLAD-BuFF, and what their descriptors must be.

The keys and formulas are the documented ones, with stock torch modules. benchmarks/importing runs the projects' code.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import timm
import torch
from torch import nn
from torch.nn.functional import interpolate, normalize

from .cases import perturb
from .checkpoints import trunk

DIM, CLUSTERS = 384, 3


class Release(NamedTuple):
    content: dict
    describe: Callable


@cache
def dinov2():
    return timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, dynamic_img_size=True).eval()


def meta_positions(grid, rows, columns):
    """[H,W,D] to [rows,columns,D]."""
    if (rows, columns) == grid.shape[:2]:
        return grid
    scales = (rows + 0.1) / grid.shape[0], (columns + 0.1) / grid.shape[1]
    return interpolate(grid.permute(2, 0, 1)[None], scale_factor=scales, mode="bicubic")[0].permute(1, 2, 0)


def tokens(images, final_norm=True):
    """The class token [B,D] and the map [B,D,h,w]."""
    network = dinov2()
    patches = network.patch_embed(images)
    patches = patches + meta_positions(network.pos_embed[0, 1:].view(37, 37, DIM), *patches.shape[1:3])
    first = (network.cls_token + network.pos_embed[:, :1]).expand(len(images), -1, -1)
    output = network.blocks(torch.cat([first, patches.flatten(1, 2)], 1))
    output = network.norm(output) if final_norm else output
    return output[:, 0], output[:, 1:].mT.unflatten(2, patches.shape[1:3])


def dinov2_state(prefix):
    return dinov2().state_dict(prefix=prefix) | {f"{prefix}mask_token": torch.zeros(1, DIM)}


def salad(trunk_prefix="backbone.model.", prefix="aggregator."):
    def convolutions(outputs):
        return nn.Sequential(nn.Conv2d(DIM, 9, 1), nn.Identity(), nn.ReLU(), nn.Conv2d(9, outputs, 1))

    token = nn.Sequential(nn.Linear(DIM, 9), nn.ReLU(), nn.Linear(9, 6))
    head = nn.ModuleDict(
        {"token_features": token, "cluster_features": convolutions(5), "score": convolutions(CLUSTERS)}
    )

    def describe(images):
        first, maps = tokens(images)
        plan = torch.cat([head.score(maps).flatten(2), torch.ones_like(maps[:, :1].flatten(2))], 1).exp()
        masses = torch.tensor([1] * CLUSTERS + [plan.shape[2] - CLUSTERS])[:, None]
        for _ in range(3):
            plan = normalize(masses * normalize(plan, 1, 2), 1, 1)
        sums = normalize(head.cluster_features(maps).flatten(2) @ plan[:, :-1].mT)
        return normalize(torch.cat([normalize(token(first)), sums.flatten(1)], 1))

    state = dinov2_state(trunk_prefix) | head.state_dict(prefix=prefix) | {f"{prefix}dust_bin": torch.tensor(1.0)}
    return Release(state, describe)


def salad_cm():
    state, describe = salad()
    return Release({"state_dict": state, "epoch": 3, "hyper_parameters": {"agg_arch": "SALAD"}}, describe)


def megaloc(trunk_prefix="backbone."):
    (state, describe), linear = salad(trunk_prefix, "aggregator.agg."), nn.Linear(6 + 5 * CLUSTERS, 7)
    del state[f"{trunk_prefix}mask_token"]
    return Release(state | linear.state_dict(prefix="aggregator.linear."), lambda x: normalize(linear(describe(x))))


def boq(on_resnet=False):
    resnet, dim = trunk("resnet50-conv4") if on_resnet else (None, DIM)
    width, blocks = 128, nn.ModuleList()
    for _ in range(2):
        block = nn.ModuleDict({"encoder": nn.TransformerEncoderLayer(width, 2, 4 * width, 0, batch_first=True)})
        block.update({name: nn.MultiheadAttention(width, 2, batch_first=True) for name in ("self_attn", "cross_attn")})
        block.update({name: nn.LayerNorm(width) for name in ("norm_q", "norm_out")})
        block.queries = nn.Parameter(torch.randn(1, 4, width))
        blocks.append(block)
    head = nn.ModuleDict({"proj_c": nn.Conv2d(dim, width, 3, padding=1), "norm_input": nn.LayerNorm(width)})
    head.update({"boqs": blocks, "fc": nn.Linear(8, 3)})
    perturb(head, 0.05)

    def describe(images):
        maps = resnet(images) if on_resnet else tokens(images, final_norm=False)[1]
        x, answers = head.norm_input(head.proj_c(maps).flatten(2).mT), []
        for block in blocks:
            x, q = block.encoder(x), block.queries.expand(len(x), -1, -1)
            answers.append(block.norm_out(block.cross_attn(block.norm_q(q + block.self_attn(q, q, q)[0]), x, x)[0]))
        return normalize(head.fc(torch.cat(answers, 1).mT).flatten(1))

    state = resnet.state_dict(prefix="backbone.net.") if on_resnet else dinov2_state("backbone.dino.")
    return Release(state | head.state_dict(prefix="aggregator."), describe)


def supervlad(clusters=4, ghosts=1):
    weight = 3 * torch.randn(clusters + ghosts, DIM)

    def describe(images):
        x = normalize(tokens(images)[1].flatten(2))
        return normalize(normalize((weight @ x).softmax(1)[:, :clusters] @ x.mT, dim=2).flatten(1))

    state = dinov2_state("module.backbone.") | {"module.aggregation.conv.weight": weight[..., None, None]}
    return Release({"model_state_dict": state, "epoch_num": 7}, describe)


def vlad_buff(reduced=False):
    dim = 12 if reduced else DIM
    weight, centres = 3 * torch.randn(CLUSTERS, dim), torch.randn(CLUSTERS, dim) / dim
    mean, rotation, whitening = torch.randn(DIM) / 40, torch.randn(dim, DIM), nn.Conv2d(CLUSTERS * dim, 5, 1)

    def describe(images):
        x = normalize(tokens(images)[1].flatten(2))
        x = normalize(rotation @ (x - mean[:, None])) if reduced else x
        shares = (weight @ x).softmax(1) / (6 * (2 * x.mT @ x - 2) + 5).sigmoid().sum(1, keepdim=True) ** 0.8
        pooled = normalize(normalize(shares @ x.mT - shares.sum(2, keepdim=True) * centres, dim=2).flatten(1))
        return normalize(whitening(pooled[..., None, None]).flatten(1))

    layer = {"conv.weight": weight[..., None, None], "centroids": centres, "ab_params": torch.tensor([6, 5, 0.8])}
    layer |= {"pca_mean": mean, "pca_rot": rotation} if reduced else {}
    state = dinov2_state("backbone.model.") | {f"aggregator.{key}": value for key, value in layer.items()}
    state |= whitening.state_dict(prefix="WPCA_5.0.") | nn.Conv2d(CLUSTERS * dim, 2, 1).state_dict(prefix="WPCA_2.0.")
    return Release({"num_pcs": 5, "state_dict": state}, describe)
