"""Combine two pretrained networks, reduce their descriptors by PCA, and save them as one model.

python examples/combine_backbones.py PHOTOS MODEL
attn-vlad index PHOTOS -o INDEX --model MODEL
"""

import sys

import attn_vlad as av

photos, folder = sys.argv[1:]
model = av.combine_models(
    [
        av.create_model("resnet18", "avg", features="logits"),
        av.create_model("vit_small_patch14_dinov2.lvd142m", "avg", features="pre_logits", image_size=224),
    ]
).eval()
files = av.list_photos([photos])
files = files[:: len(files) // 2000 + 1]
model.fit_whitening((av.read_photo(file, model.preprocessing) for file in files), min(256, len(files) - 1), shrinkage=1)
model.save_pretrained(folder)
print(f"wrote {folder}, whose descriptors have {model.descriptor_size} values")
