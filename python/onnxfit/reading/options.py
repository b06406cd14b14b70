"""How raw data is to be read. Each field is the flag of the same name, and docs/data.md describes them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import TypedDict

from .augmentation import KINDS
from .errors import UserError

AnyPath = str | PathLike[str]

DECIMAL_MARKS = {"point": ".", "comma": ","}
# Those that say what a model is to get of a file.
MEDIA_OPTIONS = (
    "preprocessor",
    "image_size",
    "image_scale",
    "image_mean",
    "image_std",
    "bgr",
    "sample_rate",
    "max_seconds",
)


class DataOptions(TypedDict, total=False):
    """The keywords that `train`, `evaluate` and `predict` have for raw data, besides those for arrays."""

    task: str | None
    holdout: float | None
    like: AnyPath | None
    text: str | None
    text_pair: str | None
    features: str | Sequence[str]
    ignore: str | Sequence[str]
    no_header: bool
    sheet: str | None
    encoding: str | None
    decimal: str | None
    na_is_class: bool
    standardize: bool | None
    tokenizer: AnyPath | None
    max_length: int | None
    system: str | None
    max_new_tokens: int | None
    preprocessor: AnyPath | None
    image_size: int | Sequence[int] | None
    image_scale: float | None
    image_mean: Sequence[float]
    image_std: Sequence[float]
    bgr: bool
    augment: str | Sequence[str] | None
    mask_out: AnyPath | None
    sample_rate: int | None
    max_seconds: float | None
    language: str | None
    alphabet: str | None


class PrepareOptions(DataOptions, total=False):
    loss: str | None
    labels: str | Sequence[str]
    seed: int
    eval_data: AnyPath | None
    eval_out: AnyPath | None
    notice: Callable[[str], None]


@dataclass(kw_only=True)
class Options:
    task: str | None = None
    loss: str | None = None
    eval_data: AnyPath | None = None
    holdout: float | None = None
    eval_out: AnyPath | None = None
    seed: int = 0
    like: AnyPath | None = None
    labels: Sequence[str] = ()
    text: str | None = None
    text_pair: str | None = None
    features: Sequence[str] = ()
    ignore: Sequence[str] = ()
    no_header: bool = False
    sheet: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    na_is_class: bool = False
    standardize: bool | None = None
    tokenizer: AnyPath | None = None
    max_length: int | None = None
    system: str | None = None
    max_new_tokens: int | None = None
    preprocessor: AnyPath | None = None
    image_size: int | Sequence[int] | None = None
    image_scale: float | None = None
    image_mean: Sequence[float] = ()
    image_std: Sequence[float] = ()
    bgr: bool = False
    augment: str | Sequence[str] | None = None
    mask_out: AnyPath | None = None
    sample_rate: int | None = None
    max_seconds: float | None = None
    language: str | None = None
    alphabet: str | None = None
    notice: Callable[[str], None] = lambda message: None

    def __post_init__(self) -> None:
        self.labels, self.features, self.ignore = (
            [names] if isinstance(names, str) else list(names) for names in (self.labels, self.features, self.ignore)
        )
        sides = self.image_sides
        rules = {
            "--decimal must be point or comma": self.decimal in (None, *DECIMAL_MARKS),
            "--holdout must be a share of the examples, such as 0.1": 0 <= (self.holdout or 0) < 1,
            "--holdout and --eval-data both give the held-out data. Use one": not (self.holdout and self.eval_data),
            "--eval-out must be used with --holdout or --eval-data": not self.eval_out or self.holds_out,
            "--seed must not be negative": self.seed >= 0,
            "--max-length must be at least 2": self.max_length is None or self.max_length >= 2,
            "--max-new-tokens must be at least 1": self.max_new_tokens is None or self.max_new_tokens >= 1,
            "--image-size must be one size, or a height and a width": len(sides) in (0, 2)
            and min(sides, default=1) > 0,
            f"--augment must be none, or some of {','.join(KINDS)}": set(self.augmentations or ()) <= set(KINDS),
            "--image-std must be positive": all(value > 0 for value in self.image_std),
        }
        for name in ("image_scale", "sample_rate", "max_seconds"):
            rules[f"--{name.replace('_', '-')} must be positive"] = (
                getattr(self, name) is None or getattr(self, name) > 0
            )
        for name in ("task", "loss", "standardize", "max_length", "language", "alphabet", *MEDIA_OPTIONS):
            flag = "--" + name.replace("_", "-")
            rules[f"{flag} cannot be used with --like, which takes it from that file"] = not (
                self.like and getattr(self, name)
            )
        for complaint, holds in rules.items():
            if not holds:
                raise UserError(complaint)

    @property
    def image_sides(self) -> list[int]:
        """Height and width, if they are given."""
        sides = [self.image_size] if isinstance(self.image_size, int) else list(self.image_size or ())
        return sides * 2 if len(sides) == 1 else sides

    @property
    def augmentations(self) -> list[str] | None:
        names = self.augment.split(",") if isinstance(self.augment, str) else self.augment
        return None if names is None else [name.replace("color", "colour") for name in names if name != "none"]

    @property
    def holds_out(self) -> bool:
        return bool(self.holdout or self.eval_data)
