"""BoQ: a bag of learnt queries that attend to the descriptors."""

import math

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from .. import ops
from ..ops.reference import unit
from .inputs import Layout, check_count, check_layout, flatten
from .pooling import Pooling, Role, register_pool
from .positionwise import Linear

HEAD_DIM = 64


@register_pool("boq")
class BoQ(Pooling):
    """Bag of Queries (Ali-bey et al., 2024): [B,D,H,W], [B,D,T,H,W] or [B,N,D] to unit vectors [B, width·num_rows].

    Learnt queries attend to the descriptors. A 3×3 convolution comes first, which runs on each frame of a clip, and
    reads tokens as one row of a map. The weights start random, so train the layer before you search with it.

    Args:
        dim: D, the channels of one local descriptor.
        width: C, the channels inside. Each 64 of them are one head.
        num_queries: the queries of each block.
        num_blocks: each block is a transformer layer, whose output its queries read.
        num_rows: how many mixtures of all queries' answers are kept.
        layout: as for `VLAD`.

    Examples:
        >>> av.BoQ(32, width=64, num_rows=4)(torch.randn(2, 32, 7, 7)).shape
        torch.Size([2, 256])
    """

    gives_unit_vectors = True
    pools_frames_apart = True

    def __init__(
        self,
        dim: int,
        *,
        width: int = 384,
        num_queries: int = 64,
        num_blocks: int = 2,
        num_rows: int = 32,
        layout: Layout = "auto",
    ) -> None:
        super().__init__(dim)
        sizes = {"width": width, "num_queries": num_queries, "num_blocks": num_blocks, "num_rows": num_rows}
        for name, count in sizes.items():
            check_count(name, count)
        if width % HEAD_DIM:
            raise ValueError(f"expected a width that is a multiple of {HEAD_DIM}, got {width}")
        check_layout(layout)
        self.out_features, self.layout = width * num_rows, layout
        self.project = nn.Conv2d(dim, width, 3, padding=1)
        self.norm = nn.LayerNorm(width)
        self.blocks = nn.ModuleList(_Block(width, num_queries) for _ in range(num_blocks))
        self.mix = nn.Linear(num_blocks * num_queries, num_rows)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Unit vectors [B, out_features] in the dtype of x. The convolution sees masked positions as zeros."""
        local = flatten(x, self.dim, self.layout, mask)
        *frames, rows, columns = (1, *local.grid)
        maps = rearrange(local.zeroed().contiguous(), "b (t h w) d -> (b t) d h w", h=rows, w=columns)
        tokens = self.norm(rearrange(self.project(maps), "(b t) c h w -> b (t h w) c", t=math.prod(frames)))
        keys = None
        if local.mask is not None:
            # A fully masked sample attends to its zeros, since attention to nothing is NaN on some devices.
            is_empty = ~local.mask.any(1, keepdim=True)
            keys = (local.mask | is_empty)[:, None, None]
        answers = []
        for block in self.blocks:
            tokens, answer = block(tokens, keys)
            answers.append(answer)
        mixed = self.mix(torch.cat(answers, 1).transpose(1, 2)).flatten(1)
        return unit(mixed.to(ops.wide(x.dtype))).to(x.dtype)

    def parameter_roles(self) -> dict[str, Role]:
        """All learn at the gates' low rate: at a vocabulary's, transformer layers collapse."""
        return dict.fromkeys(super().parameter_roles(), "gate")


class _Block(nn.Module):
    def __init__(self, width: int, num_queries: int) -> None:
        super().__init__()
        self.attention, self.attention_norm = _Attention(width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(Linear(width, 4 * width), nn.ReLU(inplace=True), Linear(4 * width, width))
        self.mlp_norm = nn.LayerNorm(width)
        self.queries = nn.Parameter(torch.randn(1, num_queries, width))
        self.query_attention, self.query_norm = _Attention(width), nn.LayerNorm(width)
        self.answer_attention, self.answer_norm = _Attention(width), nn.LayerNorm(width)

    def forward(self, tokens: Tensor, keys: Tensor | None) -> tuple[Tensor, Tensor]:
        """The next tokens [B,N,C] and the queries' answers [B,Q,C]. `keys` [B,1,1,N] marks the tokens to attend to."""
        tokens = self.attention_norm(tokens + self.attention(tokens, tokens, keys))
        tokens = self.mlp_norm(tokens + self.mlp(tokens))
        # Once for the whole batch.
        queries = self.query_norm(self.queries + self.query_attention(self.queries, self.queries, None))
        return tokens, self.answer_norm(self.answer_attention(queries, tokens, keys))


class _Attention(nn.Module):
    """`nn.MultiheadAttention`, with its initialisation, for queries that a batch may share."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (Linear(width, width) for _ in range(4))
        for part in (self.query, self.key, self.value):
            nn.init.xavier_uniform_(part.weight, gain=0.5**0.5)
        for part in (self.query, self.key, self.value, self.out):
            nn.init.zeros_(part.bias)

    def forward(self, queries: Tensor, tokens: Tensor, keys: Tensor | None) -> Tensor:
        projected = self.query(queries).expand(tokens.shape[0], -1, -1), self.key(tokens), self.value(tokens)
        q, k, v = (rearrange(part, "b n (h d) -> b h n d", d=HEAD_DIM) for part in projected)
        return self.out(rearrange(scaled_dot_product_attention(q, k, v, keys), "b h n d -> b n (h d)"))
