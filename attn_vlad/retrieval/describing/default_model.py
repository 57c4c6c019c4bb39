"""The model that an index uses unless it is given one."""

from importlib.resources import files

from safetensors.torch import load

from ...models import Model, create_model

DEFAULT_MODEL = "vit_small_patch14_dinov2.lvd142m"
# For a vocabulary from an index's own photos, nearly hard assignments retrieve a little better than the textbook α.
SHARPNESS = 4.0
# The default model's weights beyond DINOv2's own. `python -m tools.make_vocabulary` makes them.
VOCABULARY = "vocabulary.safetensors"
_DINO_SIZE = 296


def retrieval_model(name: str = DEFAULT_MODEL) -> Model:
    """A pretrained backbone under a VLAD layer, with the settings that retrieve best without training.

    The default one has a vocabulary. Any other is still to be fitted.
    """
    if name == DEFAULT_MODEL:
        model = default_architecture()
        model.load_state_dict(model.state_dict() | load(files(__package__).joinpath(VOCABULARY).read_bytes()))
        return model
    is_dino = name.startswith("vit_") and "dinov" in name
    options: dict = {"features": "value", "image_size": _DINO_SIZE} if is_dino else {}
    return create_model(name, num_clusters=32, attention=None, non_local="softmax", **options).eval()


def default_architecture(pretrained: bool = True) -> Model:
    """The default model before it gets its vocabulary, which also turns the 192 values onto their principal axes."""
    options: dict = {"num_clusters": 64, "features": "value:-1:192", "image_size": _DINO_SIZE, "burstiness": True}
    return create_model(DEFAULT_MODEL, "netvlad", pretrained=pretrained, **options).eval()
