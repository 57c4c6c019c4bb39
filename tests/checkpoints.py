"""Other projects' checkpoints, built from their documented keys, and their formula written out."""

from typing import NamedTuple

import numpy as np
import torch
import torchvision
from scipy.io import savemat
from torch import nn
from torch.nn.functional import normalize

CLUSTERS, COMPONENTS = 3, 5


def trunk(name):
    """A randomly initialised trunk as the projects cut it, and its channels."""
    with torch.device("meta"):
        network = torchvision.models.get_model(name.partition("-")[0])
    children = list(network.children())[: -3 if "conv4" in name else -2] if "resnet" in name else network.features[:-2]
    layers = nn.Sequential(*children).to_empty(device="cpu").eval()
    for key, tensor in layers.state_dict().items():
        nn.init.kaiming_uniform_(tensor) if tensor.ndim == 4 else tensor.copy_(0.5 + torch.rand(tensor.shape) / 4)
        tensor.mul_(0.1) if key.endswith(("bias", "mean")) else None
    return layers, layers(torch.zeros(1, 3, 64, 64)).shape[1]


class Original(NamedTuple):
    trunk: nn.Module
    weight: torch.Tensor
    bias: torch.Tensor | None
    centres: torch.Tensor
    whitening: tuple | None
    d_major: bool

    @classmethod
    def random(cls, name="vgg16", bias=False, whitening=False, d_major=False):
        layers, dim = trunk(name)
        projection = (torch.randn(COMPONENTS, CLUSTERS * dim), torch.randn(COMPONENTS) / 4) if whitening else None
        weight, centres = 3 * torch.randn(CLUSTERS, dim), torch.randn(CLUSTERS, dim) / dim**0.5
        return cls(layers, weight, torch.randn(CLUSTERS) if bias else None, centres, projection, d_major)

    def pool(self, features):
        x = normalize(features.flatten(2), dim=1)
        logits = self.weight @ x + (0 if self.bias is None else self.bias[:, None])
        rows = normalize((logits.softmax(1)[:, :, None] * (x[:, None] - self.centres[..., None])).sum(3), dim=2)
        return normalize((rows.mT if self.d_major else rows).flatten(1))

    @torch.no_grad()
    def describe(self, x):
        pooled = self.pool(self.trunk(x))
        return pooled if self.whitening is None else normalize(pooled @ self.whitening[0].T + self.whitening[1])

    def state(self, trunk, layer, whitening=None):
        """The state dict under these prefixes. A projection is a 1×1 convolution unless its name says otherwise."""
        tensors = {} if trunk is None else {trunk + key: value for key, value in self.trunk.state_dict().items()}
        if self.d_major:
            tensors |= {f"{layer}score_proj.weight": self.weight[..., None], f"{layer}centers": self.centres.T}
        else:
            tensors |= {f"{layer}conv.weight": self.weight[..., None, None], f"{layer}centroids": self.centres}
        if self.bias is not None:
            tensors[f"{layer}conv.bias"] = self.bias
        if whitening is not None:
            weight, bias = self.whitening
            is_linear = whitening.endswith(("whiten.", "aggregation.1."))
            tensors |= {
                f"{whitening}weight": weight if is_linear else weight[..., None, None],
                f"{whitening}bias": bias,
            }
        return tensors

    def save_matlab(self, path, mean):
        def cell(*items):
            array = np.empty(len(items), object)
            for place, item in enumerate(items):
                array[place] = item.detach().numpy() if isinstance(item, torch.Tensor) else item
            return array

        layers = [
            {"weights": cell(part.weight.permute(2, 3, 1, 0), part.bias)}
            if hasattr(part, "weight")
            else {"type": "relu"}
            for part in self.trunk
        ]
        biases = [] if self.bias is None else [self.bias]
        layers += [{"type": "l2"}, {"weights": cell(self.weight.T[None, None], *biases, -self.centres.T[None, None])}]
        layers += [{"type": "l2"}] * 2
        if self.whitening is not None:
            layers += [{"weights": cell(self.whitening[0].T[None, None], self.whitening[1])}, {"type": "l2"}]
        meta = {"normalization": {"averageImage": np.tile(np.float32(mean), (4, 4, 1))}}
        savemat(path, {"net": {"layers": cell(*layers), "meta": meta}})
