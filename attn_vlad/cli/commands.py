"""The commands."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..text import printable, to_json
from . import targets
from .output import print_guesses, print_matches, print_scores, print_summary, progress_bar, say

if TYPE_CHECKING:
    from ..retrieval import Index
    from ..retrieval.outputs.hloc_names import Names

app = typer.Typer(
    help="Search and classify photos with VLAD descriptors.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

IndexPath = Annotated[Path, typer.Argument(metavar="INDEX", help="A folder written by `attn-vlad index`.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="Where to write.")]
Count = Annotated[int, typer.Option("-k", min=1, help="Matches for each query.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, mps. By default a GPU if there is one.")]
Rerank = Annotated[bool, typer.Option(help="Compare the best candidates patch by patch.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
FullPrecision = Annotated[bool, typer.Option("--full-precision", help="Keep the backbone in float32.")]
Fps = Annotated[
    float | None,
    typer.Option(help="Frames to take from each second of a video (1). Give it to include videos beside photos."),
]
Root = Annotated[
    Path | None,
    typer.Option(help="hloc's folder of images, from which names start. By default the nearest that holds them all."),
]

# Above the 200 megapixels of phone cameras. Pillow refuses twice its setting, and warns from the setting on.
_MAX_PIXELS = 260_000_000
_DEMO_PHOTOS, _DEMO_QUERIES = 300, 6


@app.command()
def demo(
    photos: Annotated[
        Path | None, typer.Argument(help="A folder of photos. By default scikit-image's samples.")
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Also write a page with pictures to this HTML file.")] = None,
    device: Device = None,
) -> None:
    """Try a search. It indexes some photos in a temporary folder, and finds them from altered views."""
    import tempfile

    from ..data.folders import list_photos
    from ..retrieval import Index
    from ..retrieval.outputs.demo import copy_samples, make_views
    from ..retrieval.outputs.report import write_report
    from .queries import answer_files

    _set_up()
    targets.check_report(report)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        if photos is None:
            say("No folder given: using the real photos that scikit-image ships.")
            photos = scratch / "photos"
            copy_samples(photos)
        files = list_photos([photos])
        if len(files) > _DEMO_PHOTOS:
            say(f"Using {_DEMO_PHOTOS} of the {len(files)} photos; `attn-vlad index` takes them all.")
            files = [files[place * len(files) // _DEMO_PHOTOS] for place in range(_DEMO_PHOTOS)]
        say("Loading DINOv2-S (an 88 MB download the first time).")
        with Index.create(scratch / "index", device=device) as index:
            with progress_bar("Indexing") as progress:
                index.add(
                    files,
                    [str(file.relative_to(photos if photos.is_dir() else photos.parent)) for file in files],
                    progress=progress,
                )
            say("The queries are warped and relit views of indexed photos.")
            views = make_views([photo.path for photo in index if photo.path], scratch / "views", _DEMO_QUERIES)
            answers = list(answer_files(index, list(views), 3, keep_features=True))
            for view, answer in answers:
                print_matches(f"view of {views[view].name}", [replace(match, path=None) for match in answer.matches])
            found = sum(answer.matches[0].path == views[view] for view, answer in answers)
            print(f"{found} of {len(views)} views found their own photo first, among {len(index)} photos.")
            if report is not None:
                # The views, and any samples, end with the temporary folder.
                write_report(index, [answer for _, answer in answers], report, len(answers), links=False)
                say(f"wrote {report}")


@app.command()
def index(
    photos: Annotated[Path, typer.Argument(help="A folder of photos, read with its subfolders; or a video.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="INDEX", help="The index to create or update.")],
    model: Annotated[
        str | None, typer.Option(help="A timm name, a saved model, or gberton/MegaLoc. By default DINOv2-S.")
    ] = None,
    device: Device = None,
    full_precision: FullPrecision = False,
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="For a new index's k-means.")] = 0,
    ignore_exif: Annotated[
        bool, typer.Option("--ignore-exif", help="A new index does not turn photos upright, as hloc does not.")
    ] = False,
    prune: Annotated[bool, typer.Option("--prune", help="Drop missing photos even if most are missing.")] = False,
    fps: Fps = None,
    fit_vocabulary: Annotated[
        bool,
        typer.Option("--fit-vocabulary", help="A new index fits a vocabulary to its photos, not using its model's."),
    ] = False,
    no_patches: Annotated[
        bool, typer.Option("--no-patches", help="A new index is smaller, and ranks by descriptors alone.")
    ] = False,
) -> None:
    """Index a folder or a video. Run again, it handles only new, changed and deleted files."""
    from ..data.videos import check_fps, is_video
    from ..retrieval import Index
    from ..retrieval.describing import distributed
    from ..retrieval.storing import sync

    _set_up()
    with distributed.launched_team(device, full_precision) as team:
        if team is not None and not distributed.is_first():
            team.serve()
            return
        check_fps(fps)
        is_one_video = is_video(photos) and photos.is_file()
        if not is_one_video:
            sync.check_folder(photos)
        with (
            Index.create(
                output,
                model,
                seed=seed,
                ignore_exif=ignore_exif,
                fit_vocabulary=fit_vocabulary,
                patches=not no_patches,
                device=team.device if team else device,
                full_precision=full_precision,
            ) as built,
            progress_bar("Indexing") as progress,
        ):
            if is_one_video:
                summary = built.add(photos, fps=fps, progress=progress)
            else:
                summary = built.update(photos, prune=prune, fps=fps, progress=progress, team=team)
            total = len(built)
    print_summary(summary, total)
    if not total:
        raise ValueError(f"none of the photos in {photos} could be read")


@app.command()
def search(
    index: IndexPath,
    queries: Annotated[list[Path], typer.Argument(metavar="QUERY...", help="Photos and videos, or folders of them.")],
    k: Count = 5,
    as_json: Json = False,
    report: Annotated[Path | None, typer.Option(help="Also write a page with pictures to this HTML file.")] = None,
    rerank: Rerank = True,
    min_score: Annotated[float | None, typer.Option(help="Leave out matches that score less.")] = None,
    fps: Fps = None,
    device: Device = None,
    full_precision: FullPrecision = False,
) -> None:
    """Find each query's best matches."""
    from ..data.videos import check_fps
    from ..retrieval.outputs.report import MAX_QUERIES, write_report
    from .queries import answer_files, list_queries

    _set_up()
    check_fps(fps)
    targets.check_report(report)
    opened, files = _open(index, device, full_precision), list_queries(queries, fps)
    answered, answers = 0, []
    for file, answer in answer_files(opened, files, k, rerank, fps, min_score, keep_features=report is not None):
        print_matches(file, answer.matches, as_json, answer.query.origin.time if answer.query.origin else None)
        answered += 1
        if report is not None and answered <= MAX_QUERIES:
            answers.append(answer)
    if (folder := opened.folder) is not None and not folder.is_dir():
        say(f"the photos are no longer in {folder}; run `attn-vlad index` on their new place to update the paths")
    if not answered:
        raise ValueError("none of the queries could be read")
    if report is not None:
        write_report(opened, answers, report, answered, rerank)
        say(f"wrote {report}")


@app.command()
def pairs(
    index: IndexPath,
    output: Output,
    queries: Annotated[Path | None, typer.Option(help="A folder of queries. By default the indexed photos.")] = None,
    k: Count = 20,
    min_gap: Annotated[
        int, typer.Option(min=1, help="Pair photos of one folder or video only if they are so many places apart.")
    ] = 1,
    min_score: Annotated[float | None, typer.Option(help="Leave out pairs that score less.")] = None,
    root: Root = None,
    separate_roots: Annotated[
        bool,
        typer.Option("--separate-roots", help="Name the queries and the indexed photos each from their own folder."),
    ] = False,
    rerank: Rerank = True,
    device: Device = None,
) -> None:
    """Write image pairs for hloc or COLMAP."""
    from ..retrieval.outputs.hloc import write_pairs
    from ..retrieval.outputs.hloc_names import Names

    _set_up()
    opened = _open(index, device)
    targets.check_pairs(output, opened)
    names = Names(opened, queries, root, separate_roots)
    with progress_bar("Pairing") as progress:
        count = write_pairs(opened, output, k, names, rerank, progress, min_gap, min_score)
    say(f"wrote {count} pairs to {output}{_from_root(names)}")


@app.command("eval")
def evaluate(
    index: IndexPath,
    queries: Annotated[Path, typer.Argument(help="A folder of queries.")],
    truth: Annotated[
        str, typer.Option(help="What counts as a match: utm, frames, classes, or a .csv, .npy or .npz file.")
    ],
    tolerance: Annotated[float | None, typer.Option(min=0, help="Metres for utm (25), or frames (2).")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw recall@N to this .png, .svg or .pdf file.")] = None,
    embedding: Annotated[
        Path | None, typer.Option(help="With classes, draw a t-SNE of the queries to this file.")
    ] = None,
    as_json: Json = False,
    rerank: Rerank = True,
    device: Device = None,
) -> None:
    """Measure recall@N and mAP. With classes, it also tells how far apart they lie."""
    from ..data.folders import list_photos
    from ..retrieval.measuring import evaluation

    _set_up()
    targets.check_plots(plot, embedding)
    if embedding is not None and truth != "classes":
        raise ValueError("--embedding colours by class, so it needs --truth classes")
    opened, files = _open(index, device), list_photos([queries])
    sample = evaluation.ClassSample(len(files)) if truth == "classes" else None
    with progress_bar("Searching") as progress:
        scores = evaluation.evaluate(opened, files, truth, tolerance, rerank, progress, sample)
    print_scores(scores, None if sample is None else sample.diagnose(), as_json)
    for picture, subject in ((plot, scores), (embedding, sample)):
        if picture is not None and subject is not None:
            subject.plot(picture)
            say(f"wrote {picture}")


@app.command()
def info(index: IndexPath, as_json: Json = False) -> None:
    """Describe an index."""
    facts = _open(index, "cpu").info()
    print(to_json(facts) if as_json else "\n".join(f"{name:16} {printable(value)}" for name, value in facts.items()))


@app.command()
def predict(
    model: Annotated[str, typer.Argument(help="A trained classifier's folder, such as run/model.")],
    files: Annotated[list[Path], typer.Argument(help="Photos and videos, or folders of them.")],
    k: Annotated[int, typer.Option("-k", min=1, help="Classes for each file.")] = 5,
    frames: Annotated[
        int | None, typer.Option(min=1, help="Of each video, as in training: 16 for a video network, else 8.")
    ] = None,
    as_json: Json = False,
    device: Device = None,
) -> None:
    """Name the classes of photos and videos."""
    from .. import prediction
    from ..models import load_model
    from ..retrieval.describing.encoder import choose_device

    _set_up()
    files = prediction.list_photos_and_videos(files)
    named = 0
    answers = prediction.predict(load_model(model).to(choose_device(device)), files, k, frames)
    for file, answer in zip(files, answers, strict=True):
        if isinstance(answer, list):
            print_guesses(file, answer, as_json)
            named += 1
        elif len(files) == 1:
            raise answer
        else:
            say(f"skipped {answer}")
    if not named:
        raise ValueError("none of the files could be read")


@app.command("import")
def import_weights(
    checkpoint: Annotated[Path, typer.Argument(help="Another project's .pth, .ckpt, .safetensors or .mat file.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="A new folder for the model.")],
    source: Annotated[
        str | None,
        typer.Option(
            help="megaloc, salad, boq, supervlad, vlad-buff, pytorch-netvlad, patch-netvlad, lyakaap, openibl, "
            "hloc or dvg. By default the keys tell."
        ),
    ] = None,
    whitening: Annotated[Path | None, typer.Option(help="OpenIBL's separate .h5 file.")] = None,
    image_size: Annotated[
        tuple[int, int] | None, typer.Option(metavar="H W", help="Resize photos to this, not as the project does.")
    ] = None,
    use_exif: Annotated[bool, typer.Option("--use-exif", help="Turn photos upright, unlike the project.")] = False,
    num_ghosts: Annotated[int | None, typer.Option(help="The ghost clusters of a SuperVLAD that you trained.")] = None,
) -> None:
    """Convert another project's weights. The result is a model for `attn-vlad index --model`."""
    from ..models import Model, import_checkpoint

    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ValueError(f"will not overwrite {output}; choose a new or empty folder")
    model = import_checkpoint(
        checkpoint, source=source, whitening=whitening, image_size=image_size, use_exif=use_exif, num_ghosts=num_ghosts
    )
    if not isinstance(model, Model):
        raise ValueError(f"{checkpoint} has a pooling layer but no backbone; load it with attn_vlad.import_checkpoint")
    model.save_pretrained(output)
    say(f"wrote {output}, whose descriptors have {model.descriptor_size} values")
    if not use_exif:
        say("Like its project, it takes photos as stored; --use-exif turns those from a phone upright.")


@app.command()
def export(
    source: Annotated[Path, typer.Argument(metavar="INDEX_OR_MODEL", help="An index, or a saved model's folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="An .onnx or .h5 file.")],
    clips: Annotated[bool, typer.Option("--clips", help="The ONNX model takes clips and a mask of frames.")] = False,
    queries: Annotated[Path | None, typer.Option(help="A folder of queries to describe in the .h5 file too.")] = None,
    root: Root = None,
    device: Device = None,
) -> None:
    """Export a model or descriptors. A model becomes ONNX, and an index's descriptors .h5 for hloc."""
    from ..models import export_onnx, load_model
    from ..retrieval.outputs.hloc import write_descriptors
    from ..retrieval.outputs.hloc_names import Names
    from ..retrieval.storing.storage import CATALOGUE

    _set_up()
    targets.check_export(output)
    if output.suffix.lower() != ".onnx":
        opened = _open(source, device if queries else "cpu")
        names = Names(opened, queries, root)
        say(f"wrote {write_descriptors(opened, output, names)} descriptors to {output}{_from_root(names)}")
        return
    if queries is not None or root is not None:
        raise ValueError("--queries and --root are for an .h5 file of descriptors")
    # An index searches with descriptors, even if its model has a classifier.
    model = _open(source, "cpu").model.reset_head(0) if (source / CATALOGUE).exists() else load_model(source)
    export_onnx(model, output, clips=clips, mask=clips)
    say(f"wrote {output}; ONNX Runtime gives the same output")


def _set_up() -> None:
    """Set this process's limit on photo sizes, and silence the decoders."""
    import warnings

    from PIL import Image

    from ..data.videos import silence_decoder

    silence_decoder()
    Image.MAX_IMAGE_PIXELS = _MAX_PIXELS // 2
    warnings.filterwarnings("ignore", module="PIL")


def _open(path: Path, device: str | None, full_precision: bool = False) -> "Index":
    from ..retrieval import Index

    return Index.open(path, device=device, full_precision=full_precision)


def _from_root(names: "Names") -> str:
    return "" if names.root is None else f"; names start from {names.root}"
