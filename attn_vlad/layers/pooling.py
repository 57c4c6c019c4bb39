"""The contract between a pooling layer and everything that uses one."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from .. import ops
from ..registry import Registry
from .fittable import Fittable
from .inputs import Batches, Layout, check_count, each_batch, flatten, reads_channels_first
from .recorded import accepts
from .vocabulary import MAX_DESCRIPTORS, sample_rows
from .weights import plain_name

type Role = Literal["vocabulary", "gate", "weights"]
"""What training makes of a pool's parameter. A "vocabulary" learns at the pool's rate, and a "gate" at the gates' lower
one; neither decays. Ordinary "weights" learn at the pool's rate, and their matrices decay."""


class Pooling(Fittable):
    """The base of all pooling layers: local descriptors of `dim` channels in, one vector [B, out_features] out.

    A subclass takes `dim` first, and gives `out_features` and `forward(x, mask=None)`. All else has a default.
    A model hands it x [B,...,D] with one to three axes of positions, and None or a bool mask [B,...] (True = use).

    Examples:
        >>> class MaxPool(av.Pooling):
        ...     def __init__(self, dim):
        ...         super().__init__(dim)
        ...         self.out_features = dim
        ...
        ...     def forward(self, x, mask=None):
        ...         if mask is not None:
        ...             x = x.masked_fill(~mask[..., None], -1e4)
        ...         return x.flatten(1, -2).amax(1)
        >>> MaxPool(32)(torch.randn(2, 7, 7, 32)).shape
        torch.Size([2, 32])
    """

    out_features: int
    layout: Layout = "channels_last"
    """How `forward` reads x. A model arranges its features to suit."""

    takes_class_token: ClassVar[bool] = False
    """`forward` has a keyword `class_token`, which is [B,D], or None where the backbone has none."""
    gives_unit_vectors: ClassVar[bool] = False
    """Otherwise a model scales the output to unit length to make a descriptor of it."""
    ends_in_batch_norm: ClassVar[bool] = False
    """Each value of the output is then about 1 in size, so a classifier's head trains at a lower rate."""
    pools_frames_apart: ClassVar[bool] = False
    """A model pools each frame of a clip alone, and averages the results."""
    classifier_dim: ClassVar[int | None] = None
    """The channels that a classifier reduces the backbone's to by default, where the output grows with them."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        check_count("dim", dim)
        self.dim = int(dim)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Its base's options need not fit a constructor of its own.
        if "__init__" in vars(cls) and "options" not in vars(cls):
            cls.options = Pooling.options  # type: ignore[method-assign]

    @classmethod
    def for_model(cls, dim: int, num_clusters: int | None = None, **options: Any) -> Self:
        """The pool that `create_model` builds. One without clusters ignores their number."""
        if num_clusters is not None and accepts(cls, "num_clusters"):
            options["num_clusters"] = num_clusters
        if accepts(cls, "layout"):
            options.setdefault("layout", "channels_last")
        return cls(dim, **options)

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that, with `dim`, build a pool like this one. Saving needs them to be JSON values."""
        return dict(list(self.arguments.items())[1:])

    def rebuilt(self) -> Self:
        with torch.device("cpu"):
            return nn.utils.parametrize.type_before_parametrizations(self)(self.dim, **self.options)

    @property
    def can_be_fitted(self) -> bool:
        """Whether `init_from_data` has anything to set."""
        kind = type(self)
        return kind.fit is not Pooling.fit or kind.init_from_data is not Pooling.init_from_data

    def check_fitted(self, owner: str) -> None:
        """Raise a `ValueError` that names `owner` if the pool still needs fitting."""
        if self.needs_fitting:
            raise ValueError(f"{owner} has random centroids; call its init_from_data first")

    def fit(self, sample: Tensor, *, seed: int, sharpness: float) -> None:
        """Set the parameters from descriptors [n,D] in float32 or wider. A pool that defines this needs fitting."""

    @torch.no_grad()
    def init_from_data(
        self, batches: Batches, *, seed: int = 0, sharpness: float = 1.0, max_descriptors: int = MAX_DESCRIPTORS
    ) -> Self:
        """Fit the pool to a sample of local descriptors, such as a VLAD layer's centroids by k-means. Returns it.

        Args:
            batches: one input of `forward`, such as [B,D,H,W], or an iterable of inputs or of tuples such as
                (x, labels) and (x, mask).
            seed: the same seed and data give the same weights.
            sharpness: a factor on α. At 1, a descriptor's best assignment is typically 100 times its second best.
            max_descriptors: the size of the uniform sample, which bounds the memory.
        """
        check_count("max_descriptors", max_descriptors, self.least_descriptors)
        if not 0 < sharpness < math.inf:
            raise ValueError(f"expected a positive, finite sharpness, got {sharpness}")
        if type(self).fit is Pooling.fit:
            return self
        # The batches may run the caller's backbone, so only the fitting leaves autocast.
        sample = sample_rows((self._rows(*batch) for batch in each_batch(batches)), max_descriptors, seed)
        with ops.full_precision(sample):
            self.fit(sample.to(ops.wide(sample.dtype)), seed=seed, sharpness=sharpness)
        self.needs_fitting = False
        return self

    @property
    def least_descriptors(self) -> int:
        """How many descriptors `fit` needs."""
        return getattr(self, "num_clusters", 1)

    def parameter_roles(self) -> dict[str, Role]:
        """Each parameter's `Role`, by name. By default its own are "vocabulary", and its submodules' "weights"."""
        return {name: "weights" if "." in plain_name(name) else "vocabulary" for name, _ in self.named_parameters()}

    def no_weight_decay(self) -> set[str]:
        """The names of the parameters that must not decay, as timm's optimiser factory asks for them."""
        return {name for name, role in self.parameter_roles().items() if role != "weights"}

    def arranged(self, features: Tensor) -> Tensor:
        """`features` [B,...,D], viewed as `forward` reads them."""
        return features.movedim(-1, 1) if reads_channels_first(self.layout, features.ndim) else features

    def nearest_clusters(self, features: Tensor) -> Tensor | None:
        """For pictures: the cluster [B,...] of each of `features` [B,...,D], or None without clusters."""
        return None

    def contributions(self, features: Tensor, own: Tensor, other: Tensor) -> Tensor | None:
        """For pictures: the part [N] of own·other that each of `features` [N,D] accounts for, or None if unknown.

        `own` is the pool's output for those features, and `other` any other output.
        """
        return None

    def _rows(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """The unmasked descriptors [n,D] of one batch, on the pool's device."""
        device = next(self.parameters(), x).device
        return flatten(x.to(device), self.dim, self.layout, None if mask is None else mask.to(device)).rows()


POOLS = Registry("pool", Pooling)


def register_pool[Subclass: type](name: str) -> Callable[[Subclass], Subclass]:
    """A decorator that gives a `Pooling` subclass the name that models are built, saved and loaded by.

    Examples:
        >>> @av.register_pool("small_vlad")
        ... class SmallVLAD(av.NetVLAD):
        ...     def __init__(self, dim):
        ...         super().__init__(dim, num_clusters=4)
        >>> av.create_model("test_resnet", pool="small_vlad", pretrained=False).pool.num_clusters
        4
    """
    return POOLS.register(name)


def list_pools() -> list[str]:
    """The names of all pools: this package's, those that the program registered, and installed packages'.

    Examples:
        >>> "netvlad" in av.list_pools()
        True
    """
    return POOLS.names()
