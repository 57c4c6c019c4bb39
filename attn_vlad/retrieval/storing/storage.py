"""The index's folder: creating it safely, its lock, and the model in it."""

import copy
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file

from ...files import PathLike, replacing
from ...models import Model, load_model
from ...models.saving import CONFIG, WEIGHTS, model_config
from ...models.tensor_files import raw_bytes
from ...registry import NotRegisteredError
from ..catalogue import VERSION, Catalogue, UnusableIndexError, from_key, to_key
from ..describing.default_model import DEFAULT_MODEL, retrieval_model

CATALOGUE, NETWORK, LOCK, COMPRESSED = "catalogue.sqlite", "network", "attn_vlad.lock", "search.cache"

type ModelSource = Model | PathLike | None


def open_catalogue(path: Path) -> Catalogue:
    if not (path / CATALOGUE).is_file():
        raise UnusableIndexError(f"{path} is not an index" if path.exists() else f"there is no index at {path}")
    return Catalogue(path / CATALOGUE)


class Choices(NamedTuple):
    """What is fixed when an index is made, beside its model."""

    seed: int
    ignore_exif: bool
    fit_vocabulary: bool
    patches: bool


def open_or_create(path: Path, source: ModelSource, choices: Choices) -> Catalogue:
    """The index at `path`, which must use `source` if that is given; or a new, empty one."""
    if (path / CATALOGUE).exists():
        catalogue = open_catalogue(path)
        _check_choices(catalogue, source, choices)
        return catalogue

    # The lock file marks a folder as ours, should an earlier attempt have died half-way.
    if path.exists() and not (path / LOCK).exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} exists and is not an index; choose a new or empty folder")
    model = _resolve(source, choices)
    if model.backbone.takes_clips:
        raise ValueError("expected a model for images, got one that takes video clips only")
    if model.uses_class_token:
        # The index fits a pool to the patches that it stores, and those hold no class token.
        model.pool.check_fitted("this model, whose pool takes the class token,")
    staging = path if path.exists() else path.with_name(f".{path.name}.partial")
    staging.mkdir(parents=True, exist_ok=True)
    with write_lock(staging):
        if not (path / CATALOGUE).exists():
            name = "a model in memory" if isinstance(source, Model) else str(source or DEFAULT_MODEL)
            _fill(staging, model, name, choices)
    if staging != path:
        staging.rename(path)
    return open_catalogue(path)


@contextmanager
def write_lock(folder: Path) -> Iterator[None]:
    """The system releases it when its holder dies."""
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UnusableIndexError(
            f"another process is writing to the index {folder}; try again when it is done"
        ) from None
    try:
        yield
    finally:
        lock.release()


def upgrade(catalogue: Catalogue) -> None:
    """Bring an older index to the current version. Only a writer needs that, so read-only ones still open."""
    if catalogue.version() == 1:
        _check_network(catalogue)
        catalogue.upgrade(config=config_digest(catalogue.path.parent / NETWORK))
    elif catalogue.version() < VERSION:
        catalogue.upgrade()


def load_network(catalogue: Catalogue) -> Model:
    """The index's model, before any vocabulary that the index fitted."""
    _check_network(catalogue)
    try:
        return load_model(catalogue.path.parent / NETWORK)
    except (ValueError, FileNotFoundError) as error:
        if isinstance(error.__cause__, NotRegisteredError):
            raise
        raise catalogue.damaged(error) from error


def network_identity(catalogue: Catalogue) -> str:
    """The same for two indices whose networks give the same features, whatever vocabularies they have fitted."""
    return catalogue.setting("fingerprint") + config_digest(catalogue.path.parent / NETWORK)


def fingerprint(network: Path) -> str:
    """A hash of a saved model's weights and of its pre-processing's numbers."""
    rule = json.loads((network / CONFIG).read_bytes())["preprocessing"]
    digest = hashlib.sha256(json.dumps([rule["mean"], rule["std"], rule["size"]]).encode())
    for _, tensor in sorted(load_file(network / WEIGHTS).items()):
        digest.update(raw_bytes(tensor))
    return digest.hexdigest()


def config_digest(network: Path) -> str:
    """A hash of the values in a saved model's config. Line ends, spacing and the keys' order do not count."""
    config = json.loads((network / CONFIG).read_bytes())
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()


def _check_network(catalogue: Catalogue) -> None:
    """By the files alone, so that it holds however later releases build the model from them."""
    network = catalogue.path.parent / NETWORK
    try:
        config = config_digest(network)
    except (ValueError, FileNotFoundError) as error:
        raise catalogue.damaged(f"{NETWORK}/{CONFIG}: {error}") from error
    if catalogue.version() > 1 and config != catalogue.setting("config"):
        raise catalogue.damaged(f"{NETWORK}/{CONFIG} is not the one that described its photos")
    try:
        weights = fingerprint(network)
    except (SafetensorError, FileNotFoundError) as error:
        raise catalogue.damaged(f"{NETWORK}/{WEIGHTS}: {error}") from error
    except (KeyError, TypeError) as error:
        raise catalogue.damaged(f"{NETWORK}/{CONFIG}: {error!r}") from error
    if weights != catalogue.setting("fingerprint"):
        raise catalogue.damaged(f"the model in {NETWORK}/ is not the one that described its photos")


def photo_folder(catalogue: Catalogue) -> Path | None:
    """Where the indexed folder is now: it may have moved together with the index."""
    if (recorded := catalogue.setting("folder")) is None:
        return None
    absolute = Path(from_key(recorded))
    beside = (catalogue.path.parent / from_key(catalogue.setting("folder_from_index"))).resolve()
    if beside == absolute or not beside.is_dir() or not absolute.is_dir():
        return beside if beside.is_dir() else absolute
    examples = catalogue.examples(8)

    def evidence(folder: Path) -> int:
        return sum((file := folder / name).is_file() and file.stat().st_size == size for name, size, _ in examples)

    return max(beside, absolute, key=evidence)


def record_folder(catalogue: Catalogue, folder: Path) -> None:
    index = catalogue.path.parent
    relative = Path(os.path.relpath(folder, index)) if folder.drive == index.drive else folder
    catalogue.set(folder=to_key(str(folder)), folder_from_index=to_key(relative.as_posix()))


def _check_choices(catalogue: Catalogue, source: ModelSource, choices: Choices) -> None:
    """Defaults accept the index as it is. Anything else must be what it was made with."""

    def refuse(reason: str) -> NoReturn:
        raise ValueError(f"the index {catalogue.path.parent} {reason}; build a new one elsewhere")

    recorded = from_key(catalogue.setting("model"))
    by_name = source is None or _is_backbone_name(source)
    same = source in (None, recorded) if by_name else _is_model_of(catalogue, _resolve(source, choices))
    if not same:
        refuse(f"was built with another model ({recorded})")
    # A whole model was compared with its EXIF rule already.
    if by_name and choices.ignore_exif and load_network(catalogue).preprocessing.use_exif:
        refuse("turns its photos by their EXIF tag")
    if choices.fit_vocabulary and catalogue.setting("fitted_on") is None:
        refuse("uses its model's own vocabulary")
    if not choices.patches and catalogue.keeps_patches():
        refuse("keeps patches")


@torch.no_grad()
def _is_model_of(catalogue: Catalogue, model: Model) -> bool:
    """The same weights may sit under other options, such as another resizing or activation."""
    candidate = copy.deepcopy(model).to("cpu", torch.float32).eval()
    stored = load_network(catalogue).to("cpu", torch.float32).eval()
    if any(model_config(candidate)[part] != model_config(stored)[part] for part in ("pool", "preprocessing")):
        return False
    weights, stored_weights = candidate.state_dict(), stored.state_dict()
    if weights.keys() != stored_weights.keys() or not all(weights[key].equal(stored_weights[key]) for key in weights):
        return False
    # One backbone has several spellings in a config, so compare what they compute.
    example = stored.backbone.example()
    found, expected = candidate.backbone(example), stored.backbone(example)
    return found.shape == expected.shape and bool((found - expected).norm() <= 1e-4 * expected.norm())


def _is_backbone_name(source: ModelSource) -> bool:
    """A name such as "resnet18" or "torchvision/resnet18", as opposed to a saved model's folder or Hub name."""
    if not isinstance(source, str) or Path(source).expanduser().is_dir():
        return False
    return "/" not in source or source.startswith(("torchvision/", "hf-hub:"))


def _resolve(source: ModelSource, choices: Choices) -> Model:
    if isinstance(source, Model):
        model = copy.deepcopy(source) if choices.ignore_exif or choices.fit_vocabulary else source
    elif source is None or _is_backbone_name(source):
        model = retrieval_model(str(source or DEFAULT_MODEL))
    else:
        model = load_model(source)
    if choices.ignore_exif:
        model.backbone.preprocessing = replace(model.preprocessing, use_exif=False)
    if choices.fit_vocabulary:
        if not model.pool.can_be_fitted:
            raise ValueError("this model's pooling has no vocabulary to fit")
        if model.whitening is not None or model.uses_class_token:
            raise ValueError("this model's whitening or class token suits its own vocabulary alone; do not fit another")
        model.pool.needs_fitting = True
    return model


def _fill(folder: Path, model: Model, name: str, choices: Choices) -> None:
    model.save_pretrained(folder / NETWORK)
    if model.backbone.config_is_guessed:
        load_model(folder / NETWORK)  # Refuses a backbone that could not be rebuilt for a query.
    settings = {
        "model": to_key(name),
        "fingerprint": fingerprint(folder / NETWORK),
        "config": config_digest(folder / NETWORK),
        "descriptor_size": model.descriptor_size,
        "seed": choices.seed,
        "without_patches": not choices.patches,
        "count": 0,
        "generation": 0,
        "fitted_on": 0 if model.pool.needs_fitting else None,
    }
    with replacing(folder / CATALOGUE) as partial:
        Catalogue.create(partial, settings)
