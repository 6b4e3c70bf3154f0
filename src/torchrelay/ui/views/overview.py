"""One job: its verdict, its progress, the numbers that it logs, and its history."""

import json
import math
from collections.abc import Iterable
from typing import NamedTuple

from torchrelay.client.progress import Progress
from torchrelay.explain.history_view import JobHistory
from torchrelay.model.safe_text import count
from torchrelay.model.supervision import Supervision
from torchrelay.model.units import precise_duration
from torchrelay.protocol.series import Points
from torchrelay.ui import history_page
from torchrelay.ui.dashboard import Dashboard, Page, Parameters
from torchrelay.ui.history_page import Headline
from torchrelay.ui.job_cache import CachedJob
from torchrelay.ui.templating import number


class SeriesChart(NamedTuple):
    title: str
    latest: float
    not_finite: int
    """How many of its points are NaN or infinite."""
    data: str
    """JSON for `charts.js`."""


def view(dashboard: Dashboard, parameters: Parameters) -> Page:
    job = dashboard.job(parameters)
    info, history, series = job.info, job.history, job.info.series
    loss = loss_name(series)
    scale = "log" if parameters.get("scale") == "log" else "linear"
    charts = [(name, series[name], scale) for name in sorted(series, key=lambda name: name != loss)]
    charts.insert(1, ("steps a second", info.throughput, "fromZero"))
    values = {
        "job": job,
        "diagnosis": dashboard.diagnosis(job),
        "figures": _figures(job, info.progress) if info.progress else [],
        "charts": [_chart(title, points, scale, history) for title, points, scale in charts if points],
    }
    return Page("overview.html", values | history_page.view_model(history))


def loss_name(names: Iterable[str]) -> str | None:
    """Return the name of the series to show first: `loss`, the training's loss, or else any other."""
    losses = (name for name in names if "loss" in name.lower())
    return min(losses, key=lambda name: (name != "loss", "train" not in name, len(name)), default=None)


def _figures(job: CachedJob, progress: Progress) -> list[Headline]:
    total, speed = progress.total_steps, progress.steps_per_second
    done = f"{math.floor(progress.percent or 0)}% of {total:,}" if total else "the script gives no total"
    step = Headline("Step", number(progress.step), done)
    if job.status.finished:
        return [step]
    state = job.status.supervision_state
    left = "unknown" if progress.seconds_left is None else precise_duration(progress.seconds_left)
    return [
        step,
        Headline("Time left", left, "at this speed" if speed else "it is not taking steps"),
        Headline("Steps a second", number(speed), f"{precise_duration(1 / speed)} a step" if speed else ""),
        *([_work_at_risk(state, progress.step, speed)] if speed and progress.step is not None else []),
    ]


def _work_at_risk(state: Supervision, step: int, speed: float) -> Headline:
    saved, snapshot = state.saved_step, state.progress.snapshot_step if state.progress else None
    kept, since = 0, "with no checkpoint"
    if snapshot is not None and snapshot > (saved or 0):
        kept, since = snapshot, f"since snapshot {snapshot:,}"
    elif saved is not None:
        kept, since = saved, f"since checkpoint {saved:,}"
    steps = max(0, step - kept)
    return Headline("A crash would lose", count(steps, "step"), f"{precise_duration(steps / speed)} {since}")


def _chart(title: str, points: Points, scale: str, history: JobHistory) -> SeriesChart:
    not_finite = [step for step, value in points if not math.isfinite(value)]
    finite = [value for _, value in points if math.isfinite(value)]
    data = {
        "steps": [step for step, _ in points],
        "values": [value if math.isfinite(value) else None for _, value in points],
        "notFinite": not_finite,
        "restarts": [
            {"attempt": each.number, "step": each.first_step}
            for each in history.attempts
            if each.number > 1 and each.first_step is not None
        ],
        "scale": "linear" if scale == "log" and min(finite, default=0) <= 0 else scale,
    }
    return SeriesChart(title, points[-1][1], len(not_finite), json.dumps(data, separators=(",", ":")))
