"""How a model wants its pixels, in the words of Transformers' preprocessor_config.json, whatever shows it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from .errors import UserError
from .model import Model, Port
from .options import Options
from .processors import family_of, find_settings, image_processor

BILINEAR, BICUBIC = 2, 3  # Pillow's numbers, which the configurations use too.
AS_BYTES = {"do_rescale": False}
AROUND_ZERO = {"image_mean": 0.5, "image_std": 0.5}
# ONNX's own words for the metadata of a model of images.
NOMINAL_RANGES: dict[str, dict[str, Any]] = {
    "nominalrange_0_255": AS_BYTES,
    "normalized_0_1": {},
    "normalized_1_1": AROUND_ZERO,
}

Settings = dict[str, Any]


def from_timm(timm: Mapping[str, Any]) -> Settings:
    height, width = timm["input_size"][-2:]
    share = 1 if timm.get("crop_mode") == "squash" else timm.get("crop_pct", 1)
    return {
        "size": {"height": height, "width": width},
        "crop_pct": None if timm.get("crop_mode") == "squash" else share,
        "resample": BICUBIC if timm.get("interpolation") == "bicubic" else BILINEAR,
        "image_mean": timm["mean"],
        "image_std": timm["std"],
    }


def from_metadata(model: Model) -> Settings | None:
    metadata = {key.casefold(): value for key, value in model.metadata.items()}
    if (nominal := metadata.get("image.nominalpixelrange", "").casefold()) in NOMINAL_RANGES:
        is_bgr = metadata.get("image.bitmappixelformat", "").casefold().startswith("bgr")
        return NOMINAL_RANGES[nominal] | {"do_flip_channel_order": is_bgr}
    if "ultralytics" in metadata.get("author", "").casefold() and "imgsz" in metadata:
        return {"size": json.loads(metadata["imgsz"]), "crop_pct": 1 if metadata.get("task") == "classify" else None}
    if "character" in metadata:  # A recogniser of PaddleOCR's.
        return AROUND_ZERO | {"size": [48, 320], "do_flip_channel_order": True, "is_line_of_text": True}
    return None


def takes_bytes(port: Port) -> bool:
    """Whether the graph itself brings pixels of 0 to 255 down, or takes their mean off."""
    scale, offset = port.facts["scale"], port.facts["offset"]
    return not port.is_float or 0 < scale < 1 / 32 or (scale > 0 and 32 < -offset / scale < 224)


def from_graph(port: Port) -> Settings | None:
    if takes_bytes(port):
        return AS_BYTES
    return {} if port.facts["scale"] > 0 and 0.1 < -port.facts["offset"] / port.facts["scale"] < 0.9 else None


def from_flags(options: Options) -> Settings:
    given: Settings = {"do_flip_channel_order": True} if options.bgr else {}
    if options.image_scale:
        given |= {"do_rescale": True, "rescale_factor": options.image_scale}
    for name, values in (("image_mean", options.image_mean), ("image_std", options.image_std)):
        given |= {"do_normalize": True, name: list(values)} if values else {}
    return given


def pixel_settings(model: Model, port: Port, options: Options) -> Settings:
    """With the defaults of its family's processor, if it has one. Nothing is guessed for a model that has learned."""
    path, settings = find_settings(model, options)
    given = from_flags(options)
    if path:
        options.notice(f"Preprocessor: {path}")
        if timm := settings.get("pretrained_cfg"):
            settings = from_timm(timm)
        elif family_of(settings):
            settings = json.loads(image_processor(settings).to_json_string()) | {
                "image_processor_type": f"{family_of(settings)}ImageProcessor"
            }
        if not port.is_float:
            return settings | AS_BYTES | {"do_normalize": False}
        if takes_bytes(port) and settings.get("do_rescale", True) and not options.image_scale:
            raise UserError(
                f"{path} scales pixels down, but so does the graph of {model.path}. If it takes them from 0 to 255, "
                "give --image-scale 1 --image-mean 0 --image-std 1. Otherwise give --image-scale 0.00392157."
            )
        if "do_normalize" in given and not settings.get("do_normalize", True):
            settings = settings | {"image_mean": 0, "image_std": 1}
        return settings | given
    shown = from_metadata(model)
    shown = from_graph(port) if shown is None else shown
    if shown is None and not given.keys() - {"do_flip_channel_order"} and model.has_learned:
        raise UserError(
            f"{model.folder.shown} has been trained, but nothing shows on what pixels. Put its "
            "preprocessor_config.json beside it, or say so: --image-mean 0.485,0.456,0.406 --image-std "
            "0.229,0.224,0.225 is usual for ImageNet, --image-mean 0 leaves them from 0 to 1, and "
            "--image-scale 1 from 0 to 255."
        )
    # The flags' mean and deviation are of pixels from 0 to 1.
    return (shown or {}) | ({"do_rescale": True} if port.is_float and "do_normalize" in given else {}) | given
