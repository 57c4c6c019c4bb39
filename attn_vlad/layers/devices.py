"""Apple's MPS has no float64, pools adaptively only between sizes that divide, and in torch 2.11 has no `eigh`."""

from torch import Tensor


def off_mps(tensor: Tensor) -> Tensor:
    """`tensor` on the CPU if it is on MPS, and else where it is."""
    return tensor.cpu() if tensor.device.type == "mps" else tensor
