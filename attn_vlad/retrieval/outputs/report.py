"""One self-contained HTML page that shows each query's matches and what they rest on."""

import base64
import colorsys
import io
import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...backbones import Preprocessing
from ...data.images import PhotoError, load_pixels
from ...data.videos import frame_near
from ...extras import require
from ...files import replacing
from ...models import Model
from ..describing import patches
from ..index import Index
from ..searching import matching
from ..searching.searcher import Answer, Match
from ..storing.naming import default_id

# A page with more would take a browser long to open.
MAX_QUERIES = 100
_THUMBNAIL = Preprocessing((0, 0, 0), (1, 1, 1), (240, 240))


def write_report(
    index: Index, answers: Sequence[Answer], path: Path, total: int, rerank: bool = True, links: bool = True
) -> None:
    """The page for `answers`, which are the first of `total` queries and have kept their features.

    With `links`, each photo leads to its file.
    """
    jinja2 = require("jinja2", "retrieval")
    template = jinja2.Template(files(__package__).joinpath("report.html").read_text("utf-8"), autoescape=True)
    page = _Page(index, rerank and index.catalogue.keeps_patches(), path.parent if links else None)
    queries = [page.query(answer) for answer in answers]
    html = template.render(queries=queries, total=total, photos=len(index), pictures=page.pictures.values())
    with replacing(path) as partial:
        partial.write_text(html, "utf-8", errors="replace")


@torch.no_grad()
def descriptor_shares(model: Model, features: Tensor, other: Tensor) -> Tensor:
    """Each patch's part [h,w] of the dot product between the descriptor of `features` [h,w,D] and `other`.

    A cluster's part is split exactly among its patches. What no patch accounts for, such as the non-local branch or
    all of a whitened descriptor, is spread evenly.
    """
    own = model.describe_features(features[None])[0]
    grid = model.patches(features)
    shares = features.new_zeros(grid.shape[:2])
    if model.whitening is None:
        parts = model.pool.contributions(_pool_input(model, grid).flatten(0, 2), own, other)
        shares = shares if parts is None else parts.view_as(shares)
    return shares + (own @ other - shares.sum()) / shares.numel()


def _pool_input(model: Model, features: Tensor) -> Tensor:
    return features[None] if model.reduce is None else model.reduce(features[None])


class _Page:
    def __init__(self, index: Index, rerank: bool, folder: Path | None) -> None:
        self._catalogue, self._encoder, self._rerank = index.catalogue, index.encoder(), rerank
        self._folder = folder
        # Each photo is embedded once, as a CSS class, however often it is shown.
        self.pictures: dict[tuple[Path, float | None], dict[str, str]] = {}

    def query(self, answer: Answer) -> dict[str, Any]:
        assert answer.query.features is not None
        assert answer.query.origin is not None
        file, time, _ = answer.query.origin
        features = answer.query.features.to(self._encoder.device, torch.float32)
        with self._catalogue.transaction():
            rows = [(match, row) for match in answer.matches if (row := self._catalogue.row_of(match.id)) is not None]
            shares = [self._shares(answer, features, row) for _, row in rows]
            peak = max((float(np.quantile(share, 0.99)) for share in shares), default=1)
            matches = [
                self._match(match, row, share / max(peak, 1e-9))
                for (match, row), share in zip(rows, shares, strict=True)
            ]
        shown = self._photo(file, time, answer.query.original_size, self._encoder.model.patches(features))
        return {"name": default_id(file.name, time), "folder": str(file.parent), "matches": matches} | shown

    def _match(self, match: Match, row: int, share: np.ndarray) -> dict[str, Any]:
        features = None
        if self._catalogue.keeps_patches():
            features = patches.unpack(self._catalogue.patches(row)).to(self._encoder.device)
        low, high = np.array([10, 10, 70, 130]), np.array([255, 190, 0, 210])
        heat = (low + (high - low) * share.clip(0, 1)[..., None]).astype(np.uint8)
        shown = self._photo(match.path, match.time, self._catalogue.original_size(row), features)
        return {"name": str(match.id), "score": match.score, "share": _data_url(heat, "PNG")} | shown

    def _shares(self, answer: Answer, features: Tensor, row: int) -> np.ndarray:
        if self._rerank:
            assert answer.query.patches is not None
            query = matching.Query(matching.prepare(answer.query.patches))
            if query.grid != (1, 1):
                return query.evidence([matching.prepare(self._catalogue.patches(row))])[0]
        other = self._catalogue.descriptors([row])[0].to(features.device)
        return descriptor_shares(self._encoder.model, features, other).cpu().numpy()

    @torch.no_grad()
    def _photo(
        self, path: Path | None, time: float | None, size: tuple[int, int], features: Tensor | None
    ) -> dict[str, Any]:
        model, clusters = self._encoder.model, None
        if features is not None and (found := model.pool.nearest_clusters(_pool_input(model, features))) is not None:
            nearest = found[0].cpu().numpy()
            # The golden ratio keeps successive hues far apart.
            hues = [(k * 0.618 % 1, 0.45 + 0.17 * (k % 3), 0.9) for k in range(nearest.max() + 1)]
            palette = np.array([(*colorsys.hls_to_rgb(*hue), 0.6) for hue in hues])
            clusters = _data_url((255 * palette[nearest]).astype(np.uint8), "PNG")
        return {
            "picture": self._picture(path, time),
            "link": self._link(path, time),
            "ratio": min(4, max(0.6, size[0] / size[1])),
            "clusters": clusters,
        }

    def _link(self, path: Path | None, time: float | None) -> str | None:
        """From the page, so that it holds when page and photos move together, and shows no more of their place."""
        if path is None or self._folder is None:
            return None
        folder = self._folder.resolve()
        if path.drive != folder.drive:
            return default_id(path.as_uri(), time)
        # Quoted, no name can pass for a scheme such as javascript:.
        return default_id(quote(os.fsencode(Path(os.path.relpath(path, folder)).as_posix())), time)

    def _picture(self, path: Path | None, time: float | None) -> str:
        if path is None:
            return "absent"
        if (key := (path.resolve(), time)) not in self.pictures:
            try:
                pixels = load_pixels(path if time is None else frame_near(path, time), _THUMBNAIL).values
            except PhotoError:
                return "absent"
            url = _data_url(pixels.permute(1, 2, 0).numpy(), "JPEG")
            self.pictures[key] = {"name": f"photo{len(self.pictures)}", "url": url}
        return self.pictures[key]["name"]


def _data_url(pixels: np.ndarray, format: str) -> str:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format)
    return f"data:image/{format.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"
