"""Explain a job that trains, but is held up by one rank or by its data. The planner has decided that."""

from torchrelay.explain import diagnosis as kinds
from torchrelay.explain.diagnosis import Finding
from torchrelay.explain.facts import Facts
from torchrelay.model.progress import COMPUTE, DATA, GC, RankRow, Slowness, parse_rows
from torchrelay.model.safe_text import count

_ADVICE = {
    COMPUTE: "check its GPU's clocks and its node's load, and whether it has longer samples or more layers",
    DATA: "check its node's disk and network, and whether its share of the data is slower to read",
    GC: "call gc.freeze() after set-up, or gc.disable() and then gc.collect() on all ranks at the same step",
}
_DATA_BOUND_ADVICE = (
    "give the DataLoader more num_workers and the pods more CPUs, or prepare the data beforehand"
)


def explain(facts: Facts, slowness: Slowness, training: Finding) -> Finding:
    """Put the slowness in front of `training`, the finding on the job's progress."""
    assert facts.state.progress
    rows = sorted((row for row in parse_rows(facts.state.progress.ranks) if _work(row)), key=_work)
    own = [f"Rank {row.rank}'s step: {_split(row)}" for row in rows if row.rank == slowness.rank]
    typical = [f"The median rank's step: {_split(rows[(len(rows) - 1) // 2])}"] if rows else []
    others = slowness.other_ranks and f"Slow as well: {count(slowness.other_ranks, 'other rank')}"
    is_one_rank = slowness.rank is not None
    return Finding(
        kinds.SLOW_RANK if is_one_rank else kinds.DATA_BOUND,
        slowness.message,
        (*own, *typical, others or "", f"Now: {training.cause}", *training.evidence),
        _ADVICE.get(slowness.cause, "") if is_one_rank else _DATA_BOUND_ADVICE,
        ("torchrelay", "top", "job", facts.job.name),
        kinds.DEGRADED,
        subject=f"rank {slowness.rank}" if is_one_rank else "",
        rank=slowness.rank,
        pod=slowness.pod,
        node=slowness.node,
    )


def _work(row: RankRow) -> float:
    return (row.data_ms or 0) + (row.compute_ms or 0) + (row.gc_ms or 0)


def _split(row: RankRow) -> str:
    parts = {
        "data": row.data_ms,
        "compute": row.compute_ms,
        "waiting for peers": row.waiting_ms,
        "garbage collection": row.gc_ms,
    }
    return ", ".join(f"{name} {milliseconds or 0:.1f} ms" for name, milliseconds in parts.items())
