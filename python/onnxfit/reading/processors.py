"""Transformers' own image processors and feature extractors, from the settings in a model's folder."""

from __future__ import annotations

import functools
import json
import re
from pathlib import Path
from typing import Any

from .errors import UserError, import_transformers
from .folder import read_json
from .model import Model
from .options import Options

FILE_NAMES = ("preprocessor_config.json", "processor_config.json")
TYPE_KEYS = ("image_processor_type", "feature_extractor_type")


def find_settings(model: Model, options: Options) -> tuple[Path | None, dict[str, Any]]:
    """Those of Transformers, or else the config.json of timm."""
    names = (*FILE_NAMES, "config.json")
    given = Path(options.preprocessor) if options.preprocessor else None
    places = map(model.folder.companion, names) if not given else [given / name for name in names]
    for path in [given] if given and not given.is_dir() else (place for place in places if place and place.is_file()):
        settings = read_json(path)
        nested = [
            settings[key] for key in ("image_processor", "feature_extractor") if isinstance(settings.get(key), dict)
        ]
        if nested or path == given or path.name == FILE_NAMES[0] or "pretrained_cfg" in settings:
            return path, nested[0] if nested else settings
    if given:
        raise UserError(f"--preprocessor {given} has no {FILE_NAMES[0]}")
    return None, {}


def family_of(settings: dict[str, Any]) -> str | None:
    """Such as "ConvNext"."""
    name = next((settings[key] for key in TYPE_KEYS if settings.get(key)), None)
    return re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(name)) if name else None


@functools.lru_cache(8)
def _load(class_name: str, extra: str, settings: str) -> Any:  # noqa: ANN401
    transformers = import_transformers(extra, "a preprocessor")
    try:
        return getattr(transformers, class_name).from_dict(json.loads(settings))
    except Exception as error:  # That library has no class of its own.
        reason = str(error).strip().split("\n")[0]
        raise UserError(
            f"the model's preprocessor needs Transformers' {class_name}, which cannot be used here ({reason}). "
            "Give other settings with --preprocessor, or save the arrays with numpy.savez."
        ) from error


def image_processor(settings: dict[str, Any]) -> Any:  # noqa: ANN401
    # AutoImageProcessor would choose this class too, but needs PyTorch to do so.
    return _load(f"{family_of(settings)}ImageProcessorPil", "images", json.dumps(settings))


def feature_extractor(settings: dict[str, Any]) -> Any:  # noqa: ANN401
    return _load(f"{family_of(settings)}FeatureExtractor", "audio", json.dumps(settings))
