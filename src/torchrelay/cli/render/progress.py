"""Format a job's progress, and its ranks' use of time and GPUs."""

from collections.abc import Iterable, Sequence

from torchrelay.cli.render.output import NONE, print_table
from torchrelay.client import Progress, RankUsage
from torchrelay.model.units import precise_duration, readable_rate

_GIB = 2**30


def summary(progress: Progress) -> str:
    """Return a text such as `step 120 of 500 (24%), 12.3 steps/s, 30.9s left`."""
    total = f" of {progress.total_steps} ({_percent_done(progress)})" if progress.percent is not None else ""
    parts = [
        progress.step is not None and f"step {progress.step}{total}",
        progress.steps_per_second is not None and readable_rate(progress.steps_per_second),
        progress.seconds_left and f"{precise_duration(progress.seconds_left)} left",
    ]
    return ", ".join(part for part in parts if part)


def logged_values(progress: Progress) -> str:
    """Return the latest logged numbers, losses first."""
    names = sorted(progress.values, key=lambda name: (name != "loss", "loss" not in name))
    return ", ".join(f"{name} {progress.values[name]:.5g}" for name in names)


def progress_columns(jobs: Sequence[Progress | None]) -> dict[str, list[object]]:
    """Return a table's columns for speed, percent done and time left, or none if no job has any."""
    known = [each or Progress() for each in jobs]
    if all(each.steps_per_second is None and each.percent is None for each in known):
        return {}
    return {
        "STEPS/S": [
            NONE if each.steps_per_second is None else f"{each.steps_per_second:g}" for each in known
        ],
        "DONE": [_percent_done(each) for each in known],
        "LEFT": [
            NONE if each.seconds_left is None else precise_duration(each.seconds_left) for each in known
        ],
    }


def _percent_done(progress: Progress) -> str:
    return NONE if progress.percent is None else f"{int(progress.percent)}%"


def print_ranks(ranks: Sequence[RankUsage]) -> None:
    columns: dict[str, list[object]] = {
        "RANK": [each.rank for each in ranks],
        "POD": [each.pod or NONE for each in ranks],
        "NODE": [each.node or NONE for each in ranks],
    }
    for title, name in (("DATA", "data"), ("COMPUTE", "compute"), ("WAITING", "waiting"), ("GC", "gc")):
        spent = (getattr(each, name) for each in ranks)
        columns[title] = [NONE if seconds is None else f"{seconds * 1000:.1f}ms" for seconds in spent]
    if gpus_among(ranks):
        columns |= gpu_columns([[each] for each in ranks])
    print_table(columns, section="Ranks")


def gpus_among(ranks: Iterable[RankUsage]) -> list[RankUsage]:
    """Return one rank for each GPU that has a reading. An index counts only within its pod."""
    return list({(each.pod, each.gpu_index): each for each in ranks if each.gpu_index is not None}.values())


def gpu_columns(
    rows: Sequence[Iterable[RankUsage]], titles: tuple[str, str, str] = ("GPU", "GPU(Use)", "GPU(Memory)")
) -> dict[str, list[object]]:
    """Return a table's columns for the indexes, mean use and total memory of each row's GPUs."""
    gpus, cells = [gpus_among(row) for row in rows], (_gpu_indexes, gpu_use, gpu_memory)
    return {title: [*map(cell, gpus)] for title, cell in zip(titles, cells, strict=True)}


def _gpu_indexes(gpus: Sequence[RankUsage]) -> str:
    return ",".join(str(each.gpu_index) for each in gpus) or NONE


def gpu_use(gpus: Sequence[RankUsage]) -> str:
    percents = [each.gpu_percent for each in gpus if each.gpu_percent is not None]
    return f"{sum(percents) / len(percents):.0f}%" if percents else NONE


def gpu_memory(gpus: Sequence[RankUsage]) -> str:
    used = sum(each.gpu_memory or 0 for each in gpus) / _GIB
    total = sum(each.gpu_memory_total or 0 for each in gpus) / _GIB
    return f"{used:.1f}/{total:.1f}GiB" if gpus else NONE


def gpu_metrics(gpu: RankUsage) -> dict[str, int | None]:
    """Return a GPU's figures under Arena's keys."""
    return {
        "gpuDutyCycle": gpu.gpu_percent,
        "usedGPUMemory": gpu.gpu_memory,
        "totalGPUMemory": gpu.gpu_memory_total,
    }


def by_pod(ranks: Iterable[RankUsage]) -> dict[str, list[RankUsage]]:
    found: dict[str, list[RankUsage]] = {}
    for rank in ranks:
        found.setdefault(rank.pod, []).append(rank)
    return found
