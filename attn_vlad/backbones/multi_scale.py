"""The maps of several stages, merged into one and refined by self-attention."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, scaled_dot_product_attention

from ..layers.inputs import check_choice, check_count
from ..layers.weights import ZeroLinear
from .base import Backbone, ImageSize, UnsupportedModelError, evaluating
from .grid_pools import replace_grid_pools
from .pruning import drop_unused
from .timm_networks import (
    create_network,
    is_foreign,
    is_timm_name,
    name_of,
    preprocessing_of,
    registered_name,
    stage_index,
    stage_maps,
)

_HEADS, _HEAD_WIDTH = 2, 32


class MultiScale(Backbone):
    """A backbone from images [B,C,H,W] to one map [B,D,h,w] that holds several stages of a timm network.

    Args:
        name: a timm name, or "five_conv".
        stages: their names or numbers. All are resized to the size of the first that is listed.
        merge: "concat" keeps every channel; "add" projects each stage to the widest one's channels, and sums.
        attention: add self-attention over the positions. It starts as the identity.
        pretrained: whether to download the network's weights.
        image_size: as in `create_model`.
        backbone_options: keyword arguments for the network's constructor.

    Examples:
        >>> backbone = av.MultiScale("resnet18", ["layer2", "layer3"], pretrained=False)
        >>> backbone(torch.randn(2, 3, 64, 64)).shape  # 128 + 256 channels
        torch.Size([2, 384, 8, 8])
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        name: str,
        stages: Sequence[str | int] = (-3, -2, -1),
        merge: Literal["concat", "add"] = "concat",
        attention: bool = True,
        *,
        pretrained: bool = True,
        image_size: ImageSize | None = None,
        backbone_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        check_choice("merge", merge, ("concat", "add"))
        check_count("the number of stages", len(stages))
        if not is_timm_name(name):
            raise ValueError(f"expected the name of a timm model, got {name!r}")
        self.network, options = create_network(name, pretrained, image_size, backbone_options or {})
        replace_grid_pools(self.network)
        self.came_ready_made = is_foreign(self.network)
        self.preprocessing = preprocessing_of(self.network, image_size)
        self.fixed_size = self.preprocessing.resize == "stretch"
        indices = [stage_index(self.network, stage) for stage in stages]
        self._stages = sorted(set(indices))
        if len(self._stages) < len(indices):
            raise ValueError(f"expected each stage once, got {list(stages)}")
        self._sets_size = self._stages.index(indices[0])
        self.config = {
            "kind": "multi_scale",
            "name": name_of(self.network),
            "features": indices,
            "options": {"merge": merge, "attention": attention, "backbone_options": options},
        }
        with evaluating(self.network), torch.no_grad():
            example = self.example()
            try:
                widths = [stage.shape[1] for stage in stage_maps(self.network, example, self._stages)]
            except (AttributeError, RuntimeError, TypeError) as error:
                raise UnsupportedModelError(f"{name} does not give the maps of its stages: {error}") from error
        # Stages differ in scale by orders of magnitude.
        self.norms = nn.ModuleList(nn.GroupNorm(1, width) for width in widths)
        self.projections = None
        if merge == "add":
            self.projections = nn.ModuleList(
                nn.Identity() if width == max(widths) else nn.Conv2d(width, max(widths), 1) for width in widths
            )
        merged_width = max(widths) if merge == "add" else sum(widths)
        self.attention = _SelfAttention(merged_width) if attention else None
        with evaluating(self):
            self.record_shape(drop_unused(self, example))

    def _untrained(self) -> "MultiScale":
        name, size = registered_name(self.config["name"]), list(self.preprocessing.size)
        return MultiScale(name, self.config["features"], pretrained=False, image_size=size, **self.config["options"])

    def forward(self, images: Tensor) -> Tensor:
        """The merged map [B,D,h,w] of normalised images [B,C,H,W]."""
        stages = stage_maps(self.network, images, self._stages)
        maps = [norm(stage) for norm, stage in zip(self.norms, stages, strict=True)]
        if self.projections is not None:
            maps = [project(part) for project, part in zip(self.projections, maps, strict=True)]
        size = maps[self._sets_size].shape[2:]
        maps = [
            part if n == self._sets_size else interpolate(part, size, mode="bilinear") for n, part in enumerate(maps)
        ]
        merged = torch.cat(maps, 1) if self.projections is None else sum(maps[1:], maps[0])
        return merged if self.attention is None else self.attention(merged)


class _SelfAttention(nn.Module):
    """A map [B,D,h,w] plus what each position gathers from all the others."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.inputs = nn.Linear(dim, 3 * _HEADS * _HEAD_WIDTH)
        self.output = ZeroLinear(_HEADS * _HEAD_WIDTH, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        projected = self.inputs(x.flatten(2).transpose(1, 2)).unflatten(2, (3, _HEADS, _HEAD_WIDTH))
        queries, keys, values = projected.permute(2, 0, 3, 1, 4).unbind()
        gathered = scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)
        return x + self.output(gathered).transpose(1, 2).unflatten(2, x.shape[2:])
