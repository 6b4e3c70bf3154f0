"""A job's ranks: how each spends a step, how it uses its GPU, and where its stack is."""

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from statistics import median_high, median_low
from typing import NamedTuple

from torchrelay.client.logs.pod import latest_attempt
from torchrelay.client.progress import RankUsage
from torchrelay.client.stacks import RankStack
from torchrelay.model.units import format_indexes
from torchrelay.ui.dashboard import Dashboard, Page, Parameters
from torchrelay.ui.queries import FOREVER

PHASES = {"data": "data", "compute": "compute", "gc": "garbage collection", "waiting": "waiting for peers"}
"""The titles of a step's parts, by their field of `RankUsage`."""
_MOST_ROWS = 16
_LEAST_RANGE = 0.15
"""The share of a step that the heat map's full colour stands for at least, so that noise stays pale."""


class HeatRow(NamedTuple):
    phase: str
    median: float
    cells: list[tuple[RankUsage, float | None, float]]
    """Each rank, its seconds, and how far those are from the median: from -1 to 1."""


class HeatMap(NamedTuple):
    rows: list[HeatRow]
    range: float
    """The seconds from the median at which a colour is full."""


class StackGroup(NamedTuple):
    title: str
    stack: RankStack
    """Of the first rank."""


def view(dashboard: Dashboard, parameters: Parameters) -> Page:
    job = dashboard.job(parameters)
    info, pods_error = dashboard.with_pods(job)
    ranks, slowness = info.ranks, info.progress.slowness if info.progress else None
    is_cut = len(ranks) > _MOST_ROWS and not parameters.get("all")
    stacks = None
    # They take an exec in every pod, so they are taken once for each value of `stacks`.
    if request := parameters.get("stacks"):
        read = partial(dashboard.client.stacks, job.name, namespace=job.namespace)
        stacks = dashboard.queries.get(("stacks", job.uid), read, max_age=FOREVER, version=request)
    values = {
        "job": job,
        "pods": info.instances,
        "pods_error": pods_error,
        "slowness": slowness,
        "diagnosis": dashboard.diagnosis(job) if slowness or not (info.finished or info.seems_well) else None,
        "attempt": latest_attempt(info),
        "phases": PHASES,
        "ranks": ranks,
        "heat_map": _heat_map(ranks),
        "rows": sorted(ranks, key=_work, reverse=True)[:_MOST_ROWS] if is_cut else ranks,
        "longest_step": max(map(_step, ranks), default=0),
        "has_gpus": any(each.gpu_memory_total or each.gpu_percent is not None for each in ranks),
        "stacks": stacks,
        "stack_groups": _grouped(stacks.value or []) if stacks else [],
        "next_request": time.time_ns() // 10**6,
    }
    return Page("ranks.html", values)


def _work(rank: RankUsage) -> float:
    return (rank.data or 0) + (rank.compute or 0) + (rank.gc or 0)


def _step(rank: RankUsage) -> float:
    return _work(rank) + (rank.waiting or 0)


def _heat_map(ranks: Sequence[RankUsage]) -> HeatMap | None:
    """Compare each rank with the median. On an absolute scale, one that is 10% slower would not show."""
    seconds = {phase: [getattr(rank, phase) for rank in ranks] for phase in PHASES}
    known = {phase: [each for each in row if each is not None] for phase, row in seconds.items()}
    # Of two middle ranks, the median is the one that works less and so waits more, as for `why`.
    medians = {
        phase: (median_high if phase == "waiting" else median_low)(row) for phase, row in known.items() if row
    }
    if not any(medians.values()):
        return None
    furthest = max(abs(each - middle) for phase, middle in medians.items() for each in known[phase])
    full = max(furthest, _LEAST_RANGE * sum(medians.values()))
    rows = []
    for phase, middle in medians.items():
        heats = (0 if each is None else round((each - middle) / full, 2) for each in seconds[phase])
        rows.append(HeatRow(phase, middle, list(zip(ranks, seconds[phase], heats, strict=True))))
    return HeatMap(rows, full)


def _grouped(stacks: list[RankStack]) -> list[StackGroup]:
    """Group the ranks whose main threads are at the same place. The odd ones out come first."""
    groups: dict[object, list[RankStack]] = defaultdict(list)
    for stack in stacks:
        groups[stack.frames, stack.problem, stack.pod if stack.rank is None else ""].append(stack)
    return [StackGroup(_title(group), group[0]) for group in sorted(groups.values(), key=len)]


def _title(group: list[RankStack]) -> str:
    first, ranks = group[0], [each.rank for each in group if each.rank is not None]
    if len(ranks) > 1:
        return f"{len(ranks):,} ranks: {format_indexes(ranks)}"
    return f"Rank {first.rank} on {first.node}" if ranks else f"Pod {first.pod}"
