"""The model that users hold: a network that fits itself to data, saves itself, and follows timm's conventions."""

from typing import Any, Self

from ..files import PathLike
from ..layers.inputs import Batches
from ..layers.vocabulary import MAX_DESCRIPTORS
from . import fitting
from .network import Network
from .saving import save_model


class Model(Network):
    """Images [B,C,H,W] or clips [B,C,T,H,W], normalised as `preprocessing` says, to logits or unit descriptors.

    The parts run in this order: `backbone`, `reduce`, `pool`, `whitening`, `head`. All but the backbone and the pool
    may be None. Build one with `create_model` or `replace_pooling`, or as `Model(backbone, pool, num_classes)`.

    Examples:
        >>> backbone = av.create_model("test_resnet", pretrained=False).backbone  # 96 channels
        >>> images = torch.randn(4, 3, 64, 64)
        >>> model = av.Model(backbone, av.NetVLAD(96, num_clusters=4), num_classes=10).init_from_data(images)
        >>> model(images).shape, model.describe(images).shape
        (torch.Size([4, 10]), torch.Size([4, 384]))
    """

    @property
    def needs_fitting(self) -> bool:
        """Whether `init_from_data` is still due: for the pool or, if that has nothing to fit, the reduction."""
        if self.pool.can_be_fitted or self.reduce is None:
            return self.pool.needs_fitting
        return self.reduce.needs_fitting

    def init_from_data(
        self, batches: Batches, *, seed: int = 0, sharpness: float = 1.0, max_descriptors: int = MAX_DESCRIPTORS
    ) -> Self:
        """Set the reduction by PCA, the pool by its own fit, and the head's centre. Returns the model.

        `batches` is a tensor of normalised images [B,C,H,W] or clips [B,C,T,H,W], or an iterable of them or of tuples
        such as (x, labels) and (x, mask). See `Pooling.init_from_data` for the other arguments.
        """
        fitting.fit_to_features(self, fitting.each_local_features(self, batches), seed, sharpness, max_descriptors)
        return self

    def fit_whitening(self, batches: Batches, out_features: int, *, shrinkage: float | None = None) -> Self:
        """Shorten the model's descriptors to [B, out_features], by `Whitening.fit`. Returns the model.

        `batches` is as for `init_from_data`, and must hold more than `out_features` samples.
        """
        fitting.fit_whitening(self, batches, out_features, shrinkage)
        return self

    def save_pretrained(self, folder: PathLike) -> None:
        """Write config.json and model.safetensors, which `load_model` reads."""
        save_model(self, folder)

    # What timm's tools ask of a model.

    def no_weight_decay(self) -> set[str]:
        """The names of the parameters that must not decay, as timm's optimiser factory asks for them."""
        names = {f"backbone.{name}" for name in self.backbone.no_weight_decay()}
        names |= {f"pool.{name}" for name in self.pool.no_weight_decay()}
        return names | {name for name, role in self.parameter_roles().items() if role in ("vocabulary", "whitening")}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recompute the backbone's activations in the backward pass, instead of keeping them."""
        self.backbone.set_grad_checkpointing(enable)

    @property
    def pretrained_cfg(self) -> dict[str, Any]:
        """The pre-processing, as `timm.data.resolve_model_data_config` reads it. The whole photo is kept."""
        rule = self.preprocessing
        return {
            "input_size": (len(rule.mean), *rule.size),
            "fixed_input_size": self.backbone.fixed_size,
            "mean": rule.mean,
            "std": rule.std,
            "interpolation": "bicubic" if "bilinear" not in rule.resampling else "bilinear",
            "crop_pct": 1.0,
            "crop_mode": "squash",
            "num_classes": self.num_classes,
            "classifier": "head",
        }
