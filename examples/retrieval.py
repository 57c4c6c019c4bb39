"""Find each query's best matches among a folder of photos.

python examples/retrieval.py DATABASE QUERIES
"""

import sys
import tempfile
from pathlib import Path

import attn_vlad as av

if len(sys.argv) != 3:
    sys.exit(__doc__)
database, queries = map(Path, sys.argv[1:])

# Pretrained DINOv2-S under NetVLAD, with the vocabulary that comes with it. Give a lasting path to keep the index.
with tempfile.TemporaryDirectory() as scratch, av.Index.build(database, Path(scratch) / "index") as index:
    files = av.list_photos([queries])
    for query, matches in zip(files, index.search(files, k=3), strict=True):
        print(query)
        for match in matches:
            print(f"  {match.score:.3f}  {match.path}")
