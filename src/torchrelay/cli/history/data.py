"""A history for programs."""

from typing import Any

import msgspec

from torchrelay.cli.history import figures
from torchrelay.explain.ledger import JobHistory
from torchrelay.model.history import Times


def as_data(history: JobHistory) -> dict[str, Any]:
    """A ledger has all its lines, also those at zero, so that no script need test for one."""
    data: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(history))
    data["seconds"], data["gpuSeconds"] = _lines(history.seconds), _lines(history.gpu_seconds)
    data["wait"] = _lines(history.wait)
    for item, attempt in zip(data["attempts"], figures.attempts(history), strict=True):
        item.update(seconds=_lines(attempt.record.seconds), lostSteps=attempt.lost_steps)
    return data


def _lines(times: Times) -> dict[str, float]:
    return {activity: round(float(seconds), 6) for activity, seconds in times.items()}
