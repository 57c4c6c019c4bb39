"""The scripts' options for full runs. docs/training.md has their sources, and says how far each has been run."""

from typing import Any

NAMED_RECIPES: dict[str, dict[str, Any]] = {
    "imagenet": {
        "backbone": "convnext_tiny",
        "pretrained": False,
        "epochs": 300,
        "batch_size": 1024,
        "accumulate": 4,
        "backbone_lr": 4e-3,
        "min_crop": 0.08,
        "rand_augment": 9,
        "mixup": 0.8,
        "cutmix": 1.0,
        "ema": 0.9999,
    },
    "ucf101": {
        "backbone": "r2plus1d_18",
        "frozen_epochs": 5,
        "epochs": 100,
        "batch_size": 128,
        "frames": 16,
        "dropout": 0.5,
        "test_clips": 5,
    },
    "gsv-cities": {
        "backbone": "vit_base_patch14_dinov2.lvd142m",
        "num_clusters": 64,
        "reduce_dim": 128,
        "last_blocks": 4,
        "epochs": 4,
        "batch_size": 240,
        "backbone_lr": 6e-5,
        "weight_decay": 0.0,
        "miner": 0.1,
    },
}
