"""Make the vocabulary that the package ships for the index's default model.

    python -m tools.make_vocabulary GARDENS_POINT [--seed 0] [-o FILE]

GARDENS_POINT holds that set's 600 photos (Arren Glover, 2014, CC BY 4.0). Words from scenes also serve photos of
objects, but words from objects lose many points on streets.
"""

import argparse
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

import attn_vlad as av
from attn_vlad.layers.vocabulary import MAX_DESCRIPTORS, sample_rows
from attn_vlad.models.fitting import fit_to_sample
from attn_vlad.models.parts import Reduction
from attn_vlad.retrieval.describing import default_model

# Softer than the textbook α, so that scenes unlike these, such as corridors, still spread over many words.
SHARPNESS = 0.7
CREDIT = "Fitted to Gardens Point Walking (Arren Glover, 2014, CC BY 4.0), on DINOv2 (Meta, Apache 2.0)."


def make_vocabulary(photos: list[Path], seed: int) -> dict[str, Tensor]:
    """The default model's last projection and its pool, by their names in its state dict."""
    torch.manual_seed(seed)
    model = default_model.default_architecture()
    whole = av.create_model(default_model.DEFAULT_MODEL, features="value").backbone.eval()
    maps = (whole(av.read_photo(photo, model.preprocessing))[0] for photo in photos)
    sample = sample_rows((values.flatten(1).T for values in maps), MAX_DESCRIPTORS, seed)

    reduction = Reduction(whole.dim, model.backbone.dim)
    fit_to_sample(model, reduction.fit(sample), seed, SHARPNESS)
    # Folded into the projection to values, the reduction saves time instead of taking it.
    projection = "backbone.network.norm.1"
    values = whole.get_submodule(projection.removeprefix("backbone."))
    return {
        f"{projection}.weight": reduction.weight @ values.weight,
        f"{projection}.bias": reduction(values.bias),
        **model.pool.state_dict(prefix="pool."),
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    shipped = Path(default_model.__file__).with_name(default_model.VOCABULARY)
    parser.add_argument("-o", "--output", type=Path, default=shipped)
    arguments = parser.parse_args()
    # Neighbouring frames are nearly alike.
    photos = av.list_photos([arguments.photos])[::3]
    save_file(make_vocabulary(photos, arguments.seed), arguments.output, {"credit": CREDIT})


if __name__ == "__main__":
    main()
