"""Adaptive pooling inside a network, such as VGG's to 7×7, for maps of any size on any device."""

from torch import Tensor, nn

from ..layers.devices import off_mps


class _GridPool(nn.AdaptiveAvgPool2d):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(off_mps(input)).to(input.device)


def replace_grid_pools(network: nn.Module) -> None:
    for name, part in list(network.named_modules()):
        if type(part) is nn.AdaptiveAvgPool2d and part.output_size not in (1, (1, 1)):
            network.set_submodule(name, _GridPool(part.output_size))
