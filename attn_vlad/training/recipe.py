"""The settings of a training run."""

import math
from dataclasses import dataclass, field
from typing import Any


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class Recipe:
    """AdamW, with warm-up and a cosine decay in each stage. The defaults suit a pretrained backbone.

    A rate that is None is chosen to suit the model, or is that of the run which is resumed. Each field is also
    an option of the training scripts, whose `--help` says what it means.

    Examples:
        >>> from attn_vlad.training import Recipe
        >>> head_alone = Recipe(frozen_epochs=10, epochs=0)
        >>> from_scratch = Recipe(frozen_epochs=0, epochs=90, pretrained=False, freeze_batch_norm=False)
    """

    frozen_epochs: int = _option(5, "epochs with the backbone frozen")
    epochs: int = _option(15, "epochs after those, with the backbone training too")
    batch_size: int = _option(64, "samples per batch, over all processes together")
    backbone_lr: float | None = _option(None, "learning rate of the backbone and of any whitening")
    pool_lr: float | None = _option(None, "learning rate of the reduction and the pool, but for its gates")
    gate_lr: float = _option(1e-3, "learning rate of the gates and the non-local branches")
    head_lr: float | None = _option(None, "learning rate of the head")
    dropout: float = _option(0.0, "on the pooled vector, before the head")
    weight_decay: float = _option(0.05, "on matrices, but for embeddings, vocabularies and gates")
    sharpness: float = _option(0.25, "factor on the textbook α at initialisation")
    freeze_batch_norm: bool = _option(True, "keep the backbone's batch statistics while it trains")
    mixed_precision: bool = _option(True, "bfloat16 where the hardware has it, else float16 on a GPU")
    cache_gb: float = _option(4.0, "per process; the frozen stage caches unaugmented features if they fit in this")
    seed: int = _option(0, "of the initialisation, the order of samples and the augmentation")
    workers: int = _option(16, "loader processes, at most one per spare core")
    checkpoint_minutes: float = _option(10.0, "time between checkpoints, beside the one after each epoch")
    pretrained: bool = _option(True, "whether the backbone starts from trained weights, which sets the default rates")
    last_blocks: int = _option(0, "train only this many blocks at the end of the backbone; 0 trains it all")
    accumulate: int = _option(1, "batches whose gradients make one step")
    mixup: float = _option(0.0, "α of mixup, or 0 for none")
    cutmix: float = _option(0.0, "α of CutMix, or 0 for none; with both, each batch gets one")
    ema: float = _option(0.0, "decay of a moving average of the weights, which is what is validated and saved")
    compile: bool = _option(False, "run the training step through torch.compile")

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is None:
                continue
            least = 1 if name in ("batch_size", "accumulate") else 0
            if math.isnan(value) or value < least:
                raise ValueError(f"expected {name} of at least {least}, got {value}")
            if name in ("dropout", "ema") and value >= 1:
                raise ValueError(f"expected {name} under 1, got {value}")
        if self.frozen_epochs == 0 and self.epochs == 0:
            raise ValueError("expected at least one epoch, got none")

    @property
    def mixes(self) -> bool:
        """Whether mixup or CutMix is on."""
        return self.mixup > 0 or self.cutmix > 0
