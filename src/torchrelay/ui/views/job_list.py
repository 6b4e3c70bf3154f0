"""The list of jobs: filtered, sorted and paged here, so that a browser gets one page of thousands."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from torchrelay.client.progress import Progress
from torchrelay.explain import history_view
from torchrelay.explain.diagnosis import Diagnosis
from torchrelay.model.status import FAILED, RUNNING, SUCCEEDED
from torchrelay.protocol.series import Points, parse_points
from torchrelay.ui.dashboard import Dashboard, Page, Parameters, whole_number
from torchrelay.ui.job_cache import CachedJob
from torchrelay.ui.queries import Result
from torchrelay.ui.views.overview import loss_name

PAGE_SIZE = 50
_WAITING, _DELETED = "Waiting", "Deleted"
_GROUPS = (RUNNING, _WAITING, FAILED, SUCCEEDED, _DELETED)


def _progress(job: CachedJob) -> Progress:
    return job.info.progress or Progress()


def _created(job: CachedJob) -> str:
    return str(job.manifest["metadata"].get("creationTimestamp", ""))


def _loss(job: CachedJob) -> float | None:
    values = _progress(job).values
    return values.get(loss_name(values) or "")


def _wasted_gpu_hours(job: CachedJob) -> float | None:
    history = job.history
    is_known = history.attempts and history.gpu_seconds.total
    return history_view.time_lost(history.gpu_seconds) / 3600 if is_known else None


_COLUMNS: dict[str, Callable[[CachedJob], Any]] = {
    "name": lambda job: job.name,
    "step": lambda job: _progress(job).step,
    "left": lambda job: _progress(job).seconds_left,
    "speed": lambda job: _progress(job).steps_per_second,
    "loss": _loss,
    "useful": lambda job: history_view.training_share(job.history),
    "wasted": _wasted_gpu_hours,
    "created": _created,
}
"""The value of each column that the list can be sorted by. None is unknown."""


class Row(NamedTuple):
    job: CachedJob
    diagnosis: Result[Diagnosis]
    progress: Progress
    columns: dict[str, Any]
    sparkline: str


def view(dashboard: Dashboard, parameters: Parameters) -> Page:
    live, deleted = dashboard.jobs(), dashboard.deleted_jobs()
    uids = {job.uid for job in live}
    jobs = [*live, *(job for job in deleted.value or () if job.uid not in uids)]
    words = parameters.get("q", "").lower().split()
    jobs = [job for job in jobs if all(word in _searched_text(job) for word in words)]
    groups, wanted = {job: _group(job) for job in jobs}, parameters.get("state", "")
    counts = Counter(groups.values())
    chosen = _sorted([job for job in jobs if wanted in ("", groups[job])], parameters.get("sort", ""))
    pages = max(1, math.ceil(len(chosen) / PAGE_SIZE))
    page = min(whole_number(parameters, "page") or 1, pages)
    flags = ["--deleted"] * (wanted == _DELETED) + ["-A"] * (dashboard.namespace is None)
    values = {
        "rows": [_row(dashboard, job) for job in chosen[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]],
        "counts": {"": len(jobs)} | {name: counts[name] for name in _GROUPS},
        "deleted": deleted,
        "page": page,
        "pages": pages,
        "command": dashboard.command("torchrelay", "list", "-o", "wide", *flags),
    }
    return Page("job_list.html", values)


def _searched_text(job: CachedJob) -> str:
    labels = job.manifest["metadata"].get("labels", {})
    return " ".join([f"{job.namespace}/{job.name}", *map("=".join, labels.items())]).lower()


def _group(job: CachedJob) -> str:
    state = job.status.state
    return _DELETED if job.deleted_as else state if state in _GROUPS else _WAITING


def _sorted(jobs: list[CachedJob], order: str) -> list[CachedJob]:
    """Sort by a column, descending after a minus, with unknown values last.

    By default unfinished jobs come first and deleted ones last, and the newest first among each.
    """
    jobs = sorted(jobs, key=lambda job: (_created(job), job.name), reverse=True)
    if not (column := _COLUMNS.get(order.removeprefix("-"))):
        return sorted(jobs, key=lambda job: (bool(job.deleted_as), job.status.finished))
    values = {job: column(job) for job in jobs}
    known = {job: value for job, value in values.items() if value is not None and value == value}  # Not NaN.
    in_order = sorted(known, key=known.__getitem__, reverse=order.startswith("-"))
    return in_order + [job for job in jobs if job not in known]


def _row(dashboard: Dashboard, job: CachedJob) -> Row:
    progress, stored = _progress(job), job.status.supervision_state.progress
    loss = loss_name(progress.values)
    return Row(
        job,
        dashboard.diagnosis(job, for_list=True),
        progress,
        {name: column(job) for name, column in _COLUMNS.items()},
        _sparkline(parse_points(stored.series[loss])) if stored and loss else "",
    )


def _sparkline(points: Points) -> str:
    """Return the points of an SVG polyline that fills a square of 100 by 100."""
    points = [(step, value) for step, value in points if math.isfinite(value)]
    if len(points) < 2:
        return ""
    steps, values = zip(*points, strict=True)
    left, top = min(steps), max(values)
    width, height = max(steps) - left or 1, top - min(values) or 1
    return " ".join(f"{100 * (x - left) / width:.0f},{100 * (top - y) / height:.0f}" for x, y in points)
