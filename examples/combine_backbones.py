"""Combine two pretrained networks, reduce their descriptors by PCA, and save them as one model.

python examples/combine_backbones.py PHOTOS MODEL
attn-vlad index PHOTOS -o INDEX --model MODEL
"""

import argparse
import sys

import attn_vlad as av


def readable(files, preprocessing):
    for file in files:
        try:
            yield av.read_photo(file, preprocessing)
        except ValueError as error:
            print(f"skipped {error}", file=sys.stderr)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("photos", help="a folder; up to 1,000 of its photos set the PCA")
parser.add_argument("model", help="the folder to write")
arguments = parser.parse_args()
files = av.list_photos([arguments.photos])
model = av.combine_models(
    [
        av.create_model("resnet18", "avg", features="logits"),
        av.create_model("vit_small_patch14_dinov2.lvd142m", "avg", features="pre_logits", image_size=224),
    ]
).eval()
images = list(readable(files[:: len(files) // 1001 + 1], model.preprocessing))
model.fit_whitening(images, min(256, len(images) - 1), shrinkage=1).save_pretrained(arguments.model)
print(f"wrote {arguments.model}, whose descriptors have {model.descriptor_size} values")
