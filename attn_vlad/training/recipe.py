"""The settings of a training run."""

from dataclasses import dataclass, field
from typing import Any


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class Recipe:
    """AdamW, with warm-up and a cosine decay in each stage. The defaults suit a pretrained backbone."""

    frozen_epochs: int = _option(5, "epochs with the backbone frozen")
    epochs: int = _option(15, "epochs after those, with the backbone training too")
    batch_size: int = _option(64, "samples per step, over all processes together")
    backbone_lr: float = _option(1e-4, "learning rate of the backbone and of any whitening")
    pool_lr: float = _option(1e-2, "learning rate of the reduction, the centroids and the assignment")
    gate_lr: float = _option(1e-3, "learning rate of the gates and the non-local branches")
    head_lr: float = _option(1e-2, "learning rate of the head")
    dropout: float = _option(0.0, "on the pooled vector, before the head")
    weight_decay: float = _option(0.05, "on the backbone's and the head's matrices")
    sharpness: float = _option(0.25, "factor on the textbook α at initialisation")
    freeze_batch_norm: bool = _option(True, "keep the backbone's batch statistics while it trains")
    mixed_precision: bool = _option(True, "bfloat16 where the hardware has it, else float16 on a GPU")
    cache_gb: float = _option(4.0, "per process; the frozen stage caches unaugmented features if they fit in this")
    seed: int = _option(0, "of the initialisation, the order of samples and the augmentation")
    workers: int = _option(8, "loader processes, at most one per spare core")
    checkpoint_minutes: float = _option(10.0, "time between checkpoints, beside the one after each epoch")

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not value >= (name == "batch_size"):
                raise ValueError(f"expected {name} of at least {int(name == 'batch_size')}, got {value}")
        if self.dropout >= 1:
            raise ValueError(f"expected a dropout under 1, got {self.dropout}")
        if not self.frozen_epochs + self.epochs:
            raise ValueError("expected at least one epoch, got none")
