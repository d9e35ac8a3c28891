"""Summing up what many images have to report, so that it takes a few lines."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from volproc.engine.reports import MOST_FAILURES, StageReport
from volproc.text import counted

_OBJECTS = re.compile(r"([\d,]+) objects?")
_MOST_FINDINGS = 3


def summed_stages(reports: Iterable[StageReport]) -> list[StageReport]:
    """Return one report for all that have the same output and the same name."""
    alike: dict[tuple[str, str], list[StageReport]] = defaultdict(list)
    for report in reports:
        alike[report.output, report.name].append(report)
    return [each[0] if len(each) == 1 else _sum(each) for each in alike.values()]


def _sum(reports: list[StageReport]) -> StageReport:
    remaining = sum(report.remaining for report in reports)
    return replace(
        reports[0],
        total=sum(report.total for report in reports),
        done=sum(report.done for report in reports),
        failed=sum(report.failed for report in reports),
        remaining=remaining,
        rate=None,
        time_left=None if remaining else 0.0,
        failures=[failure for report in reports for failure in report.failures][:MOST_FAILURES],
    )


def object_count(findings: Sequence[str]) -> int | None:
    """Return the number of objects that an output's findings state, if they state one."""
    match = _OBJECTS.fullmatch(findings[0]) if findings else None
    return None if match is None else int(match[1].replace(",", ""))


def summed_findings(of_images: Sequence[Sequence[str]]) -> list[str]:
    """Return the number of images and of their objects, and then the commonest of their other findings."""
    counts = [count for count in map(object_count, of_images) if count is not None]
    summed = [counted(len(of_images), "image")]
    if counts:
        summed.append(counted(sum(counts), "object"))
    others = Counter(line for findings in of_images for line in findings if not _OBJECTS.fullmatch(line))
    # Warnings come first. Of the rest, one that differs from image to image says little of the whole.
    warnings = [line for line, _ in others.most_common() if line.startswith("warning")]
    shared = [line for line, count in others.items() if count == len(of_images) and line not in warnings]
    summed += shared
    summed += [f"{line} ({counted(others[line], 'image')})" for line in warnings[:_MOST_FINDINGS]]
    return summed
