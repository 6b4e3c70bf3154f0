"""Combine the agents' reports into `status.supervision.progress`, within a bounded size."""

import math
from itertools import groupby

from msgspec.structs import replace

from torchrelay.model.progress import MAX_RANK_ROWS, RankRow, Slowness, TrainingProgress, format_rows
from torchrelay.plan.supervised.group import Group
from torchrelay.plan.supervised.slow_ranks import profiles_of
from torchrelay.protocol import series
from torchrelay.protocol.messages import Progress

_MAX_STEP = 2**63 - 1


def has_figures(reports: list[Progress]) -> bool:
    return any(each.step is not None or each.optimizer_steps or each.series or each.gpus for each in reports)


def combine(group: Group, slowness: Slowness | None) -> TrainingProgress | None:
    """Return the stored progress, brought up to date with what the newest attempt has reported."""
    attempt, stored = group.state.attempt, group.state.progress
    reports = [each.report.progress for each in group.last_contacts]
    if not (attempt and has_figures(reports)):
        return stored
    if stored is None or stored.attempt != attempt.number:
        stored = stored or TrainingProgress()
        stored = replace(stored, attempt=attempt.number, step_offset=stored.step or 0, steps_per_second=None)
    stored = replace(
        stored,
        ranks=format_rows(_rows(group, attempt.world_size)),
        slowness=slowness,
        snapshot_step=max(each.snapshot_step or 0 for each in reports) or None,
    )

    steps = [each.step for each in reports if each.step is not None]
    # A Session that has only a loop of epochs stays at step 0.
    counts_optimizer_steps = not (any(steps) or group.state.step)
    if steps and not counts_optimizer_steps:
        step, offset = max(steps), 0
        resumed_at = min([step, *(each.first_step for each in reports if each.first_step is not None)])
    elif counts_optimizer_steps:
        resumed_at = offset = stored.step_offset
        step = min(offset + max(each.optimizer_steps for each in reports), _MAX_STEP)
    else:
        return stored  # It has yet to say where it resumes.

    rate = next((each.steps_per_second for each in reports if each.steps_per_second is not None), None)
    throughput = series.parse_points(stored.throughput)
    if stored.steps_per_second is None:
        throughput = [point for point in throughput if point[0] <= resumed_at]
    throughput = series.extended(throughput, [(step, rate)] if rate else [])
    has_heard_all = len(reports) == len(group.members)
    return replace(
        stored,
        step=step if steps or step else None,
        step_offset=offset,
        total_steps=max((each.total_steps or 0 for each in reports), default=0) or stored.total_steps,
        steps_per_second=rate,
        throughput=series.format_points(series.downsampled(throughput)),
        series=_merged(stored.series, reports, resumed_at, offset) if has_heard_all else stored.series,
    )


def _merged(stored: dict[str, str], reports: list[Progress], resumed_at: int, offset: int) -> dict[str, str]:
    """Return the stored series up to where the attempt resumed, and the attempt's own from there on."""
    logged: dict[str, str] = {}
    for report in reports:
        for each in report.series:
            logged.setdefault(
                each.name.encode()[: series.MAX_NAME_BYTES].decode(errors="ignore"), each.points
            )
    names = list({**stored, **logged})[: series.MAX_SERIES]
    merged = {}
    for name in sorted(names):
        before = [point for point in series.parse_points(stored.get(name, "")) if point[0] <= resumed_at]
        newer = [(step + offset, value) for step, value in series.parse_points(logged.get(name, ""))]
        # What is logged before the first reported step has an earlier one, and must not displace the past.
        newer = [point for point in newer if point[0] >= resumed_at or not before]
        if points := series.extended(before, newer):
            merged[name] = series.format_points(series.downsampled(points, len(names)))
    return merged


def _rows(group: Group, world_size: int) -> list[RankRow]:
    """Return a row for each rank or, in a large job, for the slowest of each run of ranks."""
    profiles = {each.rank: each for each in profiles_of(group)}
    gpus = {
        gpu.rank: gpu
        for member in group.members
        if member.report
        for gpu in member.report.progress.gpus
        if gpu.rank in member.ranks
    }
    run_length, rows = math.ceil(world_size / MAX_RANK_ROWS), []
    for _, run in groupby(sorted(profiles.keys() | gpus.keys()), lambda rank: rank // run_length):
        row = RankRow(max(run, key=lambda rank: profiles[rank].work if rank in profiles else 0))
        if profile := profiles.get(row.rank):
            seconds = (profile.data, profile.compute, profile.waiting, profile.gc)
            row = RankRow(row.rank, *(1000 * each for each in seconds))
        if gpu := gpus.get(row.rank):
            row = row._replace(
                gpu_index=gpu.index,
                gpu_percent=gpu.percent,
                gpu_used_mib=gpu.used_mib,
                gpu_total_mib=gpu.total_mib,
            )
        rows.append(row)
    return rows
