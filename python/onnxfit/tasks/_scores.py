"""How well a model does on some data, and where it goes wrong."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

MOST_SHOWN = 10


class Mistake(NamedTuple):
    badness: float
    place: int
    given: str
    expected: str
    answer: str


@dataclass
class Scores:
    metrics: dict[str, float] = field(default_factory=dict)  # The main one first.
    confusions: Counter[tuple[str, str]] = field(default_factory=Counter)  # Of a label and the class given for it.
    worst: list[Mistake] = field(default_factory=list)  # A heap.
    loss: float | None = None  # If the scoring has found it anyway.

    def note(self, badness: float, place: int, given: object, expected: object, answer: object) -> None:
        if len(self.worst) < MOST_SHOWN or badness > self.worst[0].badness:
            push = heapq.heappush if len(self.worst) < MOST_SHOWN else heapq.heappushpop
            push(self.worst, Mistake(float(badness), place, str(given), str(expected), str(answer)))


def f1(hits: ArrayLike, expected: ArrayLike, found: ArrayLike) -> NDArray[np.float64]:
    return np.asarray(2 * np.asarray(hits) / np.maximum(np.add(expected, found), 1))


def macro_f1(hits: NDArray[Any], expected: NDArray[Any], found: NDArray[Any]) -> float:
    """Over the classes that occur among the labels or the answers."""
    occurs = expected + found > 0
    return float(f1(hits, expected, found)[occurs].mean()) if occurs.any() else 0.0


def pearson(a: ArrayLike, b: ArrayLike) -> float:
    x, y = (np.ravel(each) - np.mean(np.ravel(each), dtype=float) for each in (a, b))
    return float(x @ y / max(np.sqrt((x @ x) * (y @ y)), 1e-300))


def spearman(a: ArrayLike, b: ArrayLike) -> float:
    def ranks(values: ArrayLike) -> NDArray[np.float64]:
        _, places, counts = np.unique(np.ravel(values), return_inverse=True, return_counts=True)
        return np.asarray((np.cumsum(counts) - (counts - 1) / 2)[places])

    return pearson(ranks(a), ranks(b))


def rank_of_best(scores: NDArray[Any], is_relevant: NDArray[np.bool_]) -> int:
    """Of the first relevant candidate, from 1. A tie counts against it."""
    return 1 + int((scores[~is_relevant] >= scores[is_relevant].max()).sum())


def ranking_metrics(ranks: list[int]) -> dict[str, float]:
    places = np.array(ranks)
    return {"mrr": float(np.mean(1 / places)), "recall_at_1": float(np.mean(places == 1))} if ranks else {}


def edit_distance(a: Sequence[str], b: Sequence[str]) -> int:
    """The fewest items to change, add or remove."""
    steps, others = np.arange(len(b) + 1), np.array(list(b), str)
    row = steps
    for count, item in enumerate(a, 1):
        row = np.append(count, np.minimum(row[1:] + 1, row[:-1] + (others != item)))
        row = np.minimum.accumulate(row - steps) + steps
    return int(row[-1])


def softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(np.exp(logits - np.logaddexp.reduce(logits.astype(float), -1, keepdims=True)))


def sigmoid(logits: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(np.exp(-np.logaddexp(0, -logits.astype(float))))
