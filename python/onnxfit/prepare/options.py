"""What the user asked for. Each field is the flag of the same name, and docs/data.md describes them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike

from .errors import UserError

AnyPath = str | PathLike[str]

LOSSES = ("cross-entropy", "bce", "mse", "l1", "contrastive", "next-token")
DECIMAL_MARKS = {"point": ".", "comma": ","}


@dataclass(frozen=True, kw_only=True)
class Options:
    loss: str | None
    eval_data: AnyPath | None
    holdout: float
    eval_out: AnyPath | None
    seed: int
    like: AnyPath | None
    labels: Sequence[str]
    text: str | None
    text_pair: str | None
    features: Sequence[str]
    ignore: Sequence[str]
    no_header: bool
    encoding: str | None
    decimal: str | None
    standardize: bool
    tokenizer: AnyPath | None
    max_length: int | None
    preprocessor: AnyPath | None
    image_size: int | None
    image_mean: Sequence[float]
    image_std: Sequence[float]
    notice: Callable[[str], None]

    def __post_init__(self) -> None:
        rules = {
            f"--loss must be one of {', '.join(LOSSES)}": self.loss in (None, *LOSSES),
            "--decimal must be point or comma": self.decimal in (None, *DECIMAL_MARKS),
            "--holdout must be a share of the examples, such as 0.1": 0 <= self.holdout < 1,
            "--holdout and --eval-data both give the held-out data. Use one": not (self.holdout and self.eval_data),
            "--eval-out must be used with --holdout or --eval-data": not self.eval_out or self.holds_out,
            "--seed must not be negative": self.seed >= 0,
            "--max-length must be at least 2": self.max_length is None or self.max_length >= 2,
            "--image-size must be at least 1": self.image_size is None or self.image_size >= 1,
            "--image-std must be positive": all(value > 0 for value in self.image_std),
        }
        for name in ("loss", "standardize", "max_length", "preprocessor", "image_size", "image_mean", "image_std"):
            flag = "--" + name.replace("_", "-")
            rules[f"{flag} cannot be used with --like, which takes it from that file"] = not (
                self.like and getattr(self, name)
            )
        for complaint, holds in rules.items():
            if not holds:
                raise UserError(complaint)

    @property
    def holds_out(self) -> bool:
        return bool(self.holdout or self.eval_data)
