"""The options that a task gives `train` where the user has given none. docs/tasks.md has the reasons."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from onnxfit.reading.model import Model

LARGE_DECODER = 100_000_000
FEWEST_TO_HOLD_OUT = 100
FEWEST_OF_EACH_CLASS = 20
MOST_HELD_OUT = 500
MOST_EVALUATIONS = 20


@dataclass(frozen=True)
class Recipe:
    lr: float  # For a model of text that is 384 wide. A wider one gets less.
    epochs: int
    batch_size: int
    least_steps: int = 0  # Little data gets more epochs, to reach these.
    head_lr: float = 5e-3
    lora_lr: float = 1e-3
    dropout: float = 0
    monitor: str = "loss"
    most_epochs: int = 20
    augmentations: tuple[str, ...] = ()  # Of images.

    def batch_size_for(self, given: Mapping[str, Any]) -> int:
        return int(given.get("batch_size", max(self.batch_size, given.get("accumulate", 1))))

    def for_tables(self) -> Recipe:
        """Their networks are small, so that steps cost little."""
        return replace(self, lr=3e-3, epochs=10, least_steps=1500, most_epochs=300)

    def from_scratch(self) -> Recipe:
        return replace(self, lr=2e-3, epochs=max(self.epochs, 10), least_steps=1000, most_epochs=100)


def held_out_count(examples: int, classes: int) -> int:
    """A tenth, unless the training would miss them."""
    is_small = examples < max(FEWEST_TO_HOLD_OUT, FEWEST_OF_EACH_CLASS * classes)
    return 0 if is_small else min(examples // 10, max(MOST_HELD_OUT, examples // 1000))


def rate_for(recipe: Recipe, model: Model, *, is_text: bool, has_lora: bool) -> float:
    if has_lora:
        return recipe.lora_lr
    if not is_text or not model.matrices:
        return recipe.lr
    width = min(max(model.matrices, key=lambda matrix: math.prod(matrix["shape"]))["shape"])
    return float(f"{recipe.lr * min(1, 384 / width) ** 1.5:.0e}")


def defaults_for(
    recipe: Recipe, model: Model, given: Mapping[str, Any], *, examples: int, held_out: int, is_text: bool, writes: bool
) -> dict[str, Any]:
    """`given` has the user's options and the task's head, which these must go with."""
    chosen: dict[str, Any] = {}

    def choose(name: str, value: Any) -> Any:  # noqa: ANN401
        if name not in given and value:
            chosen[name] = value
        return given.get(name, value)

    wants_lora = model.is_coarse or (writes and model.parameters >= LARGE_DECODER)
    if wants_lora and not given.keys() & {"train", "freeze", "adapter"}:
        choose("lora", 16)
    has_lora = "lora" in given or "lora" in chosen or "adapter" in given
    rate = choose("lr", rate_for(recipe, model, is_text=is_text, has_lora=has_lora))
    head_rate = min(recipe.head_lr, float(f"{100 * rate:.2g}"))
    if "head" in given and head_rate > rate:
        choose("lr_for", [f"head.*:{head_rate:g}"])

    steps = math.ceil(examples / choose("batch_size", recipe.batch_size_for(given)))
    if "steps" not in given:
        epochs = min(max(recipe.epochs, math.ceil(recipe.least_steps / steps)), recipe.most_epochs)
        epochs = choose("epochs", epochs)
        if held_out and epochs > MOST_EVALUATIONS and "epochs" not in given and "early_stopping" not in given:
            choose("eval_every", steps * math.ceil(epochs / MOST_EVALUATIONS))
        steps *= epochs
    choose("schedule", "linear")
    choose("warmup", given.get("steps", steps) // 10)
    choose("weight_decay", 0.01)
    choose("clip_norm", 1)
    # Noise would only keep a model from matching its teacher.
    choose("dropout", recipe.dropout if is_text and not writes and "teacher" not in given else 0)
    # A few examples would choose by chance.
    if held_out >= FEWEST_TO_HOLD_OUT and choose("keep_best", True) and recipe.monitor != "loss":
        choose("monitor", recipe.monitor)
    choose("memory_limit", "auto")
    choose("precision", "auto")
    return chosen
