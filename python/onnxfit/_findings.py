"""Adds a task's metrics, confusions and worst examples to the page that a run has written."""

from __future__ import annotations

import html
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from onnxfit.reading.archive import partial_file
from onnxfit.tasks._scores import MOST_SHOWN, Scores

MARK = "<!-- findings -->"
LONGEST_CELL = 300


def cell(tag: str, value: object) -> str:
    text = f"{value:.4f}" if isinstance(value, float) else str(value)
    return f"<{tag}>{html.escape(text[:LONGEST_CELL])}{'...' * (len(text) > LONGEST_CELL)}</{tag}>"


def card(title: str, remark: str, heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Nothing if there are no rows."""
    body = "".join(f"<tr>{''.join(cell('td', value) for value in row)}</tr>\n" for row in rows)
    head = "".join(cell("th", each) for each in heads)
    return (
        body and f"<section><h2>{title}{cell('small', remark)}</h2><table><tr>{head}</tr>\n{body}</table></section>\n"
    )


def add_findings(
    report: Path, before: Scores, after: Scores, *, data: str, unit: str, paths: Mapping[str, str]
) -> None:
    """`paths` has the user's name for each file that stood in for one."""
    metrics = [(name, float(before.metrics[name]), float(value)) for name, value in after.metrics.items()]
    confusions = [(*pair, count) for pair, count in after.confusions.most_common(MOST_SHOWN)]
    worst = [mistake[1:] for mistake in sorted(after.worst, reverse=True)]
    rows = [
        card("Metrics", f"on {data}", ("Metric", "Before", "After"), metrics)
        + card("Most confused", "", ("Label", "Taken for", "Times"), confusions),
        card("Worst examples", "", (unit.capitalize(), "Input", "Expected", "The model"), worst),
    ]
    page = report.read_text(encoding="utf-8", errors="replace")
    for used, shown in paths.items():
        page = page.replace(f"<td>{used}", f"<td>{html.escape(shown)}")
    with partial_file(report) as partial:
        findings = "".join(f'<div class="cards findings">{row}</div>\n' for row in rows if row)
        partial.write_text(page.replace(MARK, findings, 1), encoding="utf-8", errors="replace")
