"""The options' types, for editors and type checkers. `./dev generate` writes this file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict

from onnxfit._options import StrPath


class CommonOptions(TypedDict, total=False):
    adapter: StrPath | None
    plugin: Sequence[StrPath] | None
    model_output: str | None
    batch_size: int | None
    threads: int | None
    device: str | None
    precision: str | None
    replicas: int | None
    bucket_mb: float | None
    collectives: str | None
    timeout: float | None


class RunOptions(CommonOptions, total=False):
    per_replica: bool | None


class EvalOptions(CommonOptions, total=False):
    loss: str | None
    labels: str | None
    class_axis: int | None
    label_smoothing: float | None
    class_weights: Sequence[float] | None
    pool: str | None
    assume_causal: bool | None
    carry_state: bool | None
    teacher: StrPath | None
    teacher_weight: float | None
    temperature: float | None
    dpo_beta: float | None
    huber_delta: float | None
    ctc_blank: int | None
    keep_padding: bool | None


class WeightOptions(TypedDict, total=False):
    plugin: Sequence[StrPath] | None
    train: Sequence[str] | None
    freeze: Sequence[str] | None
    train_zeros: Sequence[str] | None


class TrainOptions(EvalOptions, WeightOptions, total=False):
    head: str | None
    batch_norm: str | None
    dropout: float | None
    padding_row: Sequence[str] | None
    lora: int | None
    lora_alpha: float | None
    lora_target: Sequence[str] | None
    adapter_out: StrPath | None
    optimizer: str | None
    optimizer_state: str | None
    lr: float | None
    lr_for: Sequence[str] | None
    momentum: float | None
    nesterov: bool | None
    beta1: float | None
    beta2: float | None
    rho: float | None
    eps: float | None
    weight_decay: float | None
    no_decay: Sequence[str] | None
    no_bias_correction: bool | None
    max_weight_norm: float | None
    clip_norm: float | None
    skip_nonfinite: bool | None
    sparse_updates: bool | None
    schedule: str | None
    warmup: int | None
    accumulate: int | None
    epochs: int | None
    steps: int | None
    seed: int | None
    no_shuffle: bool | None
    recompute: str | None
    memory_limit: str | None
    page_weights: bool | None
    offload: StrPath | None
    layouts: str | None
    checkpoint: StrPath | None
    checkpoint_minutes: float | None
    checkpoint_every: int | None
    keep: int | None
    resume: bool | None
    eval_every: int | None
    early_stopping: int | None
    keep_best: bool | None
    monitor: str | None
    log: StrPath | None
    tensorboard: StrPath | None
    report: StrPath | None
    profile: bool | None
    trace: StrPath | None
    shard: str | None
    shard_min_elements: int | None
    shard_group: int | None
    tensor_parallel: int | None
    pipeline: int | None
