"""`status.supervision.progress`: a job's speed, the numbers that it logs, and how its ranks spend a step.

The docstrings of status fields are also their descriptions in the CRD.
"""

from contextlib import suppress
from typing import NamedTuple

from torchrelay.model.meta import Int64, Record

SLOW_RANK = "SlowRank"
DATA_BOUND = "DataBound"

DATA, COMPUTE, GC = "data", "compute", "gc"
CAUSE_NAMES = {DATA: "loading data", COMPUTE: "compute", GC: "garbage collection"}

MAX_RANK_ROWS = 512


class Slowness(Record, frozen=True):
    """What holds the training back: one slow rank, or data that all ranks wait for."""

    kind: str
    """SlowRank or DataBound."""
    cause: str
    """Where the time goes: data, compute or gc."""
    cost_percent: int
    """The share of the job's time that it costs."""
    rank: int | None = None
    """The slowest rank."""
    pod: str = ""
    """That rank's pod."""
    node: str = ""
    """That rank's node."""
    slower_percent: int = 0
    """How much longer that rank works on a step than its peers do."""
    other_ranks: int = 0
    """How many other ranks are slow too."""

    @property
    def message(self) -> str:
        if self.kind == DATA_BOUND:
            return f"its ranks wait for their data for {self.cost_percent}% of each step"
        who = f"rank {self.rank} on {self.node}" if self.node else f"rank {self.rank}"
        slower = self.slower_percent
        degree = f"{slower}% slower than" if slower < 200 else f"{slower / 100 + 1:.0f} times as slow as"
        return (
            f"{who} is {degree} its peers, in {CAUSE_NAMES.get(self.cause, self.cause)}, "
            f"which costs the job {self.cost_percent}% of its time"
        )


class TrainingProgress(Record, frozen=True):
    """The training's latest figures. They are rewritten every few seconds while it runs."""

    attempt: int = 0
    """The attempt that they come from."""
    step: Int64 | None = None
    """Its current step. If the script reports none, the optimizer steps of all attempts."""
    step_offset: Int64 = 0
    """If the script reports no steps, the optimizer steps of the earlier attempts."""
    total_steps: Int64 | None = None
    """The step at which the script expects to end."""
    steps_per_second: float | None = None
    """Its speed over the last 20 s."""
    snapshot_step: Int64 | None = None
    """The step of its newest snapshot in memory."""
    series: dict[str, str] = {}
    """The logged numbers by name, downsampled, as space-separated STEP:VALUE."""
    throughput: str = ""
    """Its steps a second, in the same form."""
    ranks: str = ""
    """Comma-separated rows of a rank; its ms a step for data, compute, waiting and garbage collection; and
    its GPU's index, percent of use, and MiB used and in all. A dash is unknown. Beyond 512 ranks, the
    slowest of each run of ranks."""
    slowness: Slowness | None = None

    @property
    def seconds_left(self) -> float | None:
        if self.step is None or not (self.total_steps and self.steps_per_second):
            return None
        return max(0, self.total_steps - self.step) / self.steps_per_second

    @property
    def percent(self) -> float | None:
        if self.step is None or not self.total_steps:
            return None
        return min(100, 100 * self.step / self.total_steps)


class RankRow(NamedTuple):
    """One row of `TrainingProgress.ranks`."""

    rank: int
    data_ms: float | None = None
    compute_ms: float | None = None
    waiting_ms: float | None = None
    gc_ms: float | None = None
    gpu_index: float | None = None
    gpu_percent: float | None = None
    gpu_used_mib: float | None = None
    gpu_total_mib: float | None = None


def format_rows(rows: list[RankRow]) -> str:
    def cell(value: float | None) -> str:
        return "-" if value is None else f"{round(value, 2 if value < 10 else 1 if value < 1000 else 0):.9g}"

    return ",".join(" ".join(map(cell, row)).rstrip(" -") for row in rows)


def parse_rows(text: str) -> list[RankRow]:
    """Return the rows of `format_rows`. One that is damaged is left out."""
    rows = []
    for rank, *cells in filter(None, map(str.split, text.split(","))):
        with suppress(ValueError):
            values = [None if each == "-" else float(each) for each in cells[: len(RankRow._fields) - 1]]
            rows.append(RankRow(int(rank), *values))
    return rows
