"""A model or a layer as one ONNX file."""

import copy
import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..extras import require
from ..files import PathLike, replacing
from ..layers import Pooling
from .model import Model

# Of an output's length. Runtimes sum in other orders, and a sharp assignment magnifies that.
_TOLERANCE = 2e-3
_MAX_BYTES = 2**31 - 2**24  # What one ONNX file can hold.


def export_onnx(module: Model | Pooling, path: PathLike, *, clips: bool = False, mask: bool = False) -> None:
    """Write `module` in float32, once ONNX Runtime has given its output at another batch and input size.

    The file's input "x" is normalised images [B,C,H,W], or for a layer [B,D,H,W] ([B,N,D] if its layout is
    "channels_last"). `clips` adds the axis T, and `mask` the input "mask": a model's [B,T], or one per position of a
    layer. Every size but the channels is dynamic, except H and W for a backbone that takes one size only, or several
    resized ones. The pre-processing is in the metadata, as JSON.

    Examples:
        >>> layer = av.NetVLAD(16, num_clusters=4).init_from_data(torch.randn(2, 16, 7, 7))
        >>> av.export_onnx(layer, "layer.onnx")  # "x" [B,16,H,W] to "output" [B,64]
    """
    require("onnxscript", "export")
    runtime = require("onnxruntime", "export")
    if (module.pool if isinstance(module, Model) else module).needs_fitting:
        raise ValueError("expected fitted centroids, got random ones; call init_from_data, or export an index's model")
    if 4 * sum(tensor.numel() for tensor in module.state_dict().values()) > _MAX_BYTES:
        raise ValueError("expected weights of under 2 GB, the limit of one ONNX file; use torch.onnx.export")
    module = copy.deepcopy(module).to("cpu", torch.float32).eval()
    axes = _input_axes(module, clips, mask)
    example = _random_inputs([[axis.traced for axis in part] for part in axes], seed=0)
    larger = _random_inputs([[axis.checked for axis in part] for part in axes], seed=1)
    dynamic = [{place: axis.name for place, axis in enumerate(part) if axis.name} for part in axes]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            program = torch.onnx.export(
                module,
                example,
                input_names=["x", "mask"][: len(example)],
                output_names=["output"],
                dynamic_shapes=dynamic,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise ValueError(f"PyTorch cannot export this model: {error.__cause__ or error}") from error
    assert program is not None
    if isinstance(module, Model):
        program.model.metadata_props["attn_vlad.preprocessing"] = json.dumps(asdict(module.preprocessing))
    with replacing(Path(path).expanduser()) as partial:
        partial.write_bytes(program.model_proto.SerializeToString())
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # Its errors come as exceptions too.
        session = runtime.InferenceSession(partial, options, providers=["CPUExecutionProvider"])
        _verify(session, module, larger)
        if isinstance(module, Model) and not module.backbone.fixed_size:
            _check_uneven_size(session, module, larger)


class _Axis(NamedTuple):
    """One axis of an input, with its size when the graph is traced and when it is checked. A fixed one has no name."""

    name: str | None
    traced: int
    checked: int


_BATCH = _Axis("batch", 2, 3)


def _fixed(size: int) -> _Axis:
    return _Axis(None, size, size)


def _input_axes(module: Model | Pooling, clips: bool, mask: bool) -> list[list[_Axis]]:
    """The axes of x, and with `mask` those of the mask."""
    if isinstance(module, Model):
        clips = clips or module.backbone.takes_clips
        if mask and not clips:
            raise ValueError("a model's mask is one of frames, so it needs clips=True")
        x_axes, mask_axes = _model_axes(module, clips)
    else:
        x_axes, mask_axes = _layer_axes(module, clips)
    return [x_axes, mask_axes] if mask else [x_axes]


def _model_axes(model: Model, clips: bool) -> tuple[list[_Axis], list[_Axis]]:
    backbone, rule = model.backbone, model.preprocessing
    length = backbone.example_frames if backbone.takes_clips else 2
    frames = [_Axis("frames", length, length + 8)] if clips else []
    if backbone.fixed_size:
        sides = [_fixed(side) for side in rule.size]
    else:
        step = max(rule.multiple, 32)
        sides = [_Axis("height", 4 * step, 5 * step), _Axis("width", 5 * step, 7 * step)]
    return [_BATCH, _fixed(len(rule.mean)), *frames, *sides], [_BATCH, *frames]


def _layer_axes(layer: Pooling, clips: bool) -> tuple[list[_Axis], list[_Axis]]:
    frames = [_Axis("frames", 4, 6)] if clips else []
    if layer.layout == "channels_last":
        positions = [*frames, _Axis("positions", 7, 8)]
        return [_BATCH, *positions, _fixed(layer.dim)], [_BATCH, *positions]
    positions = [*frames, _Axis("height", 5, 6), _Axis("width", 7, 8)]
    return [_BATCH, _fixed(layer.dim), *positions], [_BATCH, *positions]


def _random_inputs(shapes: list[list[int]], seed: int) -> tuple[Tensor, ...]:
    """x, and if there is a second shape a mask that leaves something out."""
    x = torch.rand(shapes[0], generator=torch.Generator().manual_seed(seed))
    if len(shapes) == 1:
        return (x,)
    mask = torch.ones(shapes[1], dtype=torch.bool)
    mask[0, -1] = False
    return x, mask


@torch.no_grad()
def _verify(session: Any, module: Model | Pooling, inputs: tuple[Tensor, ...]) -> None:
    try:
        (found,) = session.run(None, {name: x.numpy() for name, x in zip(("x", "mask"), inputs, strict=False)})
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise ValueError(f"the exported model does not run at another size: {error}") from error
    expected = module(*inputs)
    if not (gap := (torch.from_numpy(found) - expected).norm() / expected.norm()) <= _TOLERANCE:
        raise ValueError(f"ONNX Runtime's output differs from PyTorch's by {gap:.1e} of its length")


def _check_uneven_size(session: Any, model: Model, inputs: tuple[Tensor, ...]) -> None:
    """Some networks, such as MobileViT, branch in Python on whether the sides divide evenly."""
    uneven = (inputs[0][..., 19:, 45:].contiguous(), *inputs[1:])
    try:
        _verify(session, model, uneven)
    except (ValueError, AssertionError, RuntimeError):
        logging.getLogger("attn_vlad").warning(
            "this backbone's ONNX graph takes only sides that are multiples of %d, as read_photo gives them",
            model.preprocessing.multiple,
        )
