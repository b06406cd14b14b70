"""What the calls return. The native module fills the fields in by position."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(slots=True)
class Evaluation:
    loss: float
    accuracy: float | None
    """None for a loss that has none."""
    examples: int
    metrics: dict[str, float] = field(default_factory=dict)
    """The task's own, such as "macro_f1", if the data was raw."""


@dataclass(slots=True)
class StepReport:
    step: int
    """From 1, over all calls."""
    total_steps: int | None
    """The step at which this call will end, if that is known."""
    epoch: int
    examples: int
    loss: float
    """Before this step's update."""
    lr: float
    seconds: float
    gradient_norm: float | None
    """Before clipping, with `clip_norm`."""
    evaluation: Evaluation | None
    """On the held-out data, if that was evaluated after this step."""
    skipped: bool
    """By `skip_nonfinite`. Only then can the loss or the norm be infinite or NaN."""


@dataclass(slots=True)
class TrainResult:
    steps: list[StepReport] = field(repr=False)
    evaluation: Evaluation | None
    """Of the final weights, on the held-out data."""
    profile: str
    """The tables of `profile=True`."""
    before: dict[str, float] = field(default_factory=dict)
    """The task's metrics before training, if the data was raw. They are of the held-out data, if there is any."""
    after: dict[str, float] = field(default_factory=dict)
