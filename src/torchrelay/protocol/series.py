"""A series of logged numbers by step, downsampled to a bounded size, and its form as text.

Downsampling keeps real points: the first in each run of 2**n steps, and the newest. The result depends only
on what was logged, so a job that was interrupted ends with the series of an undisturbed one.
"""

from __future__ import annotations

from contextlib import suppress
from typing import List, Tuple

Points = List[Tuple[int, float]]

MAX_SERIES = 32
MAX_NAME_BYTES = 64
_MAX_POINTS = 128
_MAX_POINTS_IN_ALL = 2048
_MAX_STEP = 10**15


def extended(points: Points, newer: Points) -> Points:
    """Return `points` and then `newer`. A point replaces those of its own step and later ones."""
    result = list(points)
    for point in newer:
        while result and result[-1][0] >= point[0]:
            result.pop()
        result.append(point)
    return result


def downsampled(points: Points, series_count: int = 1) -> Points:
    """Return the points to keep, if the job has this many series."""
    if not points:
        return points
    limit = _MAX_POINTS if series_count * _MAX_POINTS <= _MAX_POINTS_IN_ALL else _MAX_POINTS // 2
    stride = 1
    while points[-1][0] // stride - points[0][0] // stride >= limit:
        stride *= 2
    kept = list({point[0] // stride: point for point in reversed(points)}.values())[::-1]
    return kept if kept[-1] is points[-1] else [*kept, points[-1]]


def format_points(points: Points) -> str:
    """Return points as `STEP:VALUE STEP:VALUE`. JSON's own numbers could not hold a loss of NaN."""
    return " ".join(f"{step}:{value:.5g}" for step, value in points)


def parse_points(text: str) -> Points:
    """Return the points of `format_points`, in order. Anything else in the text is left out."""
    points = []
    for word in text.split(maxsplit=2 * _MAX_POINTS)[: 2 * _MAX_POINTS]:
        step, _, value = word.partition(":")
        with suppress(ValueError):
            points.append((int(step), float(value)))
    return extended([], [point for point in points if 0 <= point[0] < _MAX_STEP])
