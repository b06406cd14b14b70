"""The options' types, for editors and type checkers. A test keeps them equal to the commands' own table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict

from onnxfit._options import StrPath


class CommonOptions(TypedDict, total=False):
    threads: int | None
    device: str | None
    precision: str | None
    replicas: int | None
    bucket_mb: float | None


class RunOptions(CommonOptions, total=False):
    batch_size: int | None
    per_replica: bool | None


class EvalOptions(CommonOptions, total=False):
    loss: str | None
    labels: str | None
    model_output: str | None
    class_axis: int | None
    batch_size: int | None
    keep_padding: bool | None


class WeightOptions(TypedDict, total=False):
    train: Sequence[str] | None
    freeze: Sequence[str] | None


class TrainOptions(EvalOptions, WeightOptions, total=False):
    """Each is the flag of the same name in `onnxfit train --help`. None stands for its default."""

    head: str | None
    pool: str | None
    batch_norm: str | None
    padding_row: Sequence[str] | None
    dropout: float | None

    optimizer: str | None
    lr: float | None
    schedule: str | None
    warmup: int | None
    weight_decay: float | None
    no_decay: Sequence[str] | None
    clip_norm: float | None
    sparse_updates: bool | None
    momentum: float | None
    nesterov: bool | None
    beta1: float | None
    beta2: float | None
    eps: float | None
    no_bias_correction: bool | None
    max_weight_norm: float | None

    accumulate: int | None
    epochs: int | None
    steps: int | None
    seed: int | None
    no_shuffle: bool | None

    recompute: str | None
    memory_limit: str | None
    layouts: str | None
    shard: str | None
    shard_min_elements: int | None
    shard_group: int | None

    checkpoint: StrPath | None
    checkpoint_every: int | None
    resume: bool | None
    log: StrPath | None
    profile: bool | None
    trace: StrPath | None
