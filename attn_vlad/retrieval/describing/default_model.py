"""The model that an index uses unless it is given one."""

from ...models import Model, create_model

DEFAULT_MODEL = "vit_small_patch14_dinov2.lvd142m"
# Nearly hard assignments retrieve a little better than the textbook α.
SHARPNESS = 4.0


def retrieval_model(name: str = DEFAULT_MODEL) -> Model:
    """A pretrained backbone under an AttnVLAD, with the settings that retrieve best without training."""
    is_dino = name.startswith("vit_") and "dinov" in name
    options: dict = {"features": "value", "image_size": 296} if is_dino else {}
    return create_model(name, num_clusters=32, attention=None, non_local="softmax", **options).eval()
