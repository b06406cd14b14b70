"""What the step benchmark measured: kept as JSON, and shown as a table or a chart."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from html import escape
from pathlib import Path
from statistics import geometric_mean, median

FORMAT_VERSION = 1
OURS = "onnxfit"
HEADING = (
    "| Workload | Trainer | Step | onnxfit's speed-up (range) | Peak memory | First step | Share of FMA peak |\n"
    "|---|---|---|---|---|---|---|"
)


@dataclass
class Measurements:
    seconds: list[float] = field(default_factory=list)  # The median step of each round.
    first_step: float = 0  # From the start of the process.
    peak_bytes: int = 0


def ratios(side: Measurements, base: Measurements) -> list[float]:
    return [theirs / ours for theirs, ours in zip(side.seconds, base.seconds, strict=True)]


def ratio_to(side: Measurements, base: Measurements) -> str:
    each = ratios(side, base)
    return "" if side is base else f"{median(each):.2f}x ({min(each):.2f}-{max(each):.2f})"


@dataclass
class Result:
    workload: str
    sides: dict[str, Measurements]
    gigaflops: float  # In one step.
    fma_peaks: list[float]  # In each round.
    planned_bytes: int

    def speed_up(self) -> float:
        """Over the fastest peer."""
        return min(median(ratios(side, self.sides[OURS])) for name, side in self.sides.items() if name != OURS)

    def memory_ratio(self) -> float:
        """To PyTorch in its leaner mode."""
        pytorch = min(side.peak_bytes for name, side in self.sides.items() if name.startswith("PyTorch"))
        return self.sides[OURS].peak_bytes / pytorch

    def rows(self) -> str:
        lines = []
        for name, side in self.sides.items():
            share = median(
                self.gigaflops / each / peak for each, peak in zip(side.seconds, self.fma_peaks, strict=True)
            )
            planned = f" (`plan`: {self.planned_bytes / 1e9:.2f})" if name == OURS else ""
            lines.append(
                f"| {self.workload} | {name} | {median(side.seconds):.3f} s | {ratio_to(side, self.sides[OURS])}"
                f" | {side.peak_bytes / 1e9:.2f} GB{planned} | {side.first_step:.1f} s"
                f" | {share:.0%} of {median(self.fma_peaks):.0f} GFLOP/s |"
            )
        return "\n".join(lines)


def save(results: Sequence[Result], path: Path) -> None:
    path.write_text(json.dumps({"version": FORMAT_VERSION, "results": [asdict(each) for each in results]}) + "\n")


def load(path: Path) -> list[Result]:
    saved = json.loads(path.read_text())
    if saved.get("version") != FORMAT_VERSION:
        sys.exit(f"error: {path} was not written by this version of --save. Measure it again.")
    return [
        Result(**each | {"sides": {name: Measurements(**side) for name, side in each["sides"].items()}})
        for each in saved["results"]
    ]


def summary(results: Sequence[Result]) -> str:
    speed_up = geometric_mean(each.speed_up() for each in results)
    memory = geometric_mean(each.memory_ratio() for each in results)
    return f"In geometric mean: {speed_up:.2f}x the fastest peer's speed, in {memory:.2f}x PyTorch's memory."


def chart(results: Sequence[Result]) -> str:
    """Two bar charts side by side, as SVG. A dashed line marks the peer."""
    top, pitch, labels, longest, panel = 34, 24, 120, 210, 290
    names = [each.workload for each in results] + ["geometric mean"]
    bottom = top + pitch * len(names)
    shapes = [
        f'<text x="{labels - 8}" y="{top + pitch * row + 16}" text-anchor="end">{escape(name)}</text>'
        for row, name in enumerate(names)
    ]
    panels = [
        ("Speed over the fastest peer's", "#2b7bba", [each.speed_up() for each in results]),
        ("Peak memory over PyTorch's", "#d9822b", [each.memory_ratio() for each in results]),
    ]
    for column, (title, colour, values) in enumerate(panels):
        left, unit = labels + panel * column, longest / max(1, *values)
        shapes.append(f'<text x="{left}" y="22" font-weight="bold">{title}</text>')
        for row, value in enumerate([*values, geometric_mean(values)]):
            y, fill = top + pitch * row, colour if row < len(values) else "#777"
            shapes.append(f'<rect x="{left}" y="{y + 3}" width="{value * unit:.0f}" height="18" fill="{fill}"/>')
            shapes.append(f'<text x="{left + max(value, 1) * unit + 5:.0f}" y="{y + 16}">{value:.2f}x</text>')
        shapes.append(f'<path d="M{left + unit:.0f} {top}V{bottom}" stroke="black" stroke-dasharray="3"/>')
    size = f'width="{labels + 2 * panel - 20}" height="{bottom + 10}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
