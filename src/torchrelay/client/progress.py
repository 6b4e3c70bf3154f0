"""Read a job's progress, its logged numbers and its ranks' use of time and GPUs from its status."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

from msgspec.structs import replace

from torchrelay.model.meta import Manifest, Record
from torchrelay.model.pod import Pod
from torchrelay.model.progress import Slowness, parse_rows
from torchrelay.model.status import RUNNING, SUCCEEDED
from torchrelay.model.supervision import Supervision
from torchrelay.protocol.series import parse_points

_MIB = 2**20
_LIVE_FIELDS = ("progress", "step", "stepRecordedAt", "history")


class Progress(Record, frozen=True):
    """How far a supervised job has come. What is not known is None."""

    step: int | None = None
    """If the script reports no steps, the optimizer steps of all attempts."""
    total_steps: int | None = None
    percent: float | None = None
    steps_per_second: float | None = None
    """None unless the job is training, as are `seconds_left` and `slowness`."""
    seconds_left: float | None = None
    values: dict[str, float] = {}
    """The latest of each number that the script has logged."""
    slowness: Slowness | None = None


class RankUsage(Record, frozen=True):
    """How a rank spends a typical step, in seconds, and how it uses its GPU. What is not known is None."""

    rank: int
    pod: str = ""
    node: str = ""
    data: float | None = None
    compute: float | None = None
    waiting: float | None = None
    """For its peers, in collectives."""
    gc: float | None = None
    gpu_index: int | None = None
    """None unless the job is training, as are the other figures of the GPU."""
    gpu_percent: int | None = None
    gpu_memory: int | None = None
    """The bytes in use."""
    gpu_memory_total: int | None = None


def progress_of(state: Supervision, job_state: str) -> Progress | None:
    if (stored := state.progress) is None:
        return None if state.step is None else Progress(step=state.step)
    if job_state != RUNNING or not state.current_progress:
        stored = replace(stored, steps_per_second=None, slowness=None)
    latest = {name: parse_points(text.rpartition(" ")[2]) for name, text in stored.series.items()}
    return Progress(
        step=stored.step,
        total_steps=stored.total_steps,
        percent=100 if stored.total_steps and job_state == SUCCEEDED else stored.percent,
        steps_per_second=stored.steps_per_second,
        seconds_left=stored.seconds_left,
        values={name: points[0][1] for name, points in latest.items() if points},
        slowness=stored.slowness,
    )


def ranks_of(state: Supervision, pods: Iterable[Pod]) -> tuple[RankUsage, ...]:
    """Return the ranks of the newest attempt that has reported any."""
    if not (state.progress and state.attempt):
        return ()
    members = state.attempt.ranks_by_member if state.attempt.number == state.progress.attempt else {}
    key_length = max(map(len, members), default=0)
    by_key = {pod.metadata.uid[:key_length]: pod for pod in pods}
    member_pods, ends = [*map(by_key.get, members), None], list(accumulate(members.values()))
    ranks, is_current = [], bool(state.current_progress)
    for row in parse_rows(state.progress.ranks):
        pod = member_pods[bisect_right(ends, row.rank)]
        milliseconds = (row.data_ms, row.compute_ms, row.waiting_ms, row.gc_ms)
        data, compute, waiting, gc = (
            None if each is None else round(each / 1000, 5) for each in milliseconds
        )
        gpu = ((row.gpu_index, 1), (row.gpu_percent, 1), (row.gpu_used_mib, _MIB), (row.gpu_total_mib, _MIB))
        index, percent, used, total = (
            int(value) * unit if is_current and value is not None else None for value, unit in gpu
        )
        name, node = (pod.name, pod.spec.node_name) if pod else ("", "")
        ranks.append(RankUsage(row.rank, name, node, data, compute, waiting, gc, index, percent, used, total))
    return tuple(ranks)


def without_progress_updates(versions: Iterable[Manifest]) -> Iterator[Manifest]:
    """Yield the versions of a job that differ from the one before in more than their progress."""
    last = None
    for manifest in versions:
        status = manifest.get("status", {})
        state = {
            key: value for key, value in status.get("supervision", {}).items() if key not in _LIVE_FIELDS
        }
        metadata = manifest["metadata"] | {"resourceVersion": "", "managedFields": ()}
        rest = manifest | {"metadata": metadata, "status": status | {"supervision": state}}
        if rest != last:
            last = rest
            yield manifest
