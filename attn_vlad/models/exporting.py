"""A model or a layer as one ONNX file."""

import copy
import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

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
    (example, names), (other, _) = (_inputs(module, clips, mask, grown) for grown in (0, 1))
    dynamic = [{axis: name for axis, name in enumerate(axes) if name} for axes in names]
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
        _verify(session, module, other)
        if isinstance(module, Model) and not module.backbone.fixed_size:
            _check_uneven_size(session, module, other)


def _inputs(module: Model | Pooling, clips: bool, mask: bool, grown: int) -> tuple[tuple[Tensor, ...], list[list[str]]]:
    """Inputs that are larger if `grown` is 1, and the names of their dynamic axes."""
    if isinstance(module, Model):
        backbone, rule = module.backbone, module.preprocessing
        clips = clips or backbone.takes_clips
        if mask and not clips:
            raise ValueError("a model's mask is one of frames, so it needs clips=True")
        frames = [("frames", (backbone.example_frames if backbone.takes_clips else 2) + 8 * grown)] * clips
        sides = [("", side) for side in rule.size]
        if not backbone.fixed_size:
            step = max(rule.multiple, 32)
            sides = [("height", (4 + grown) * step), ("width", (5 + 2 * grown) * step)]
        channels, positions, masked, last = len(rule.mean), frames + sides, frames, False
    else:
        last = module.layout == "channels_last"
        sides = [("positions", 7 + grown)] if last else [("height", 5 + grown), ("width", 7 + grown)]
        channels = module.dim
        positions = masked = [("frames", 4 + 2 * grown)] * clips + sides
    batch, generator = [("batch", 2 + grown)], torch.Generator().manual_seed(grown)
    axes = batch + ([*positions, ("", channels)] if last else [("", channels), *positions])
    inputs = [torch.rand([size for _, size in axes], generator=generator)]
    if mask:
        inputs.append(torch.ones([size for _, size in batch + masked], dtype=torch.bool))
        inputs[1][0, -1] = False
    return tuple(inputs), [[name for name, _ in part] for part in (axes, batch + masked)[: len(inputs)]]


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
