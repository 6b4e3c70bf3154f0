"""Filter a job's log lines by rank, attempt, pod, container and time."""

from datetime import datetime
from itertools import accumulate
from typing import NamedTuple

from torchrelay.client.info import Instance, JobInfo
from torchrelay.client.logs.attribution import LineOrigin
from torchrelay.client.logs.source import records_of
from torchrelay.client.lookup import find_container
from torchrelay.model.errors import NotFound, TorchrelayError

NO_ORIGIN = LineOrigin(0, range(0))


class LineFilter(NamedTuple):
    """The lines that were asked for. None matches any."""

    rank: int | None
    attempt: int | None
    replica: str | None
    container: str | None
    """None for the one that trains."""
    since: datetime | None

    def matches(self, origin: LineOrigin, time: datetime) -> bool:
        return (
            (self.rank is None or self.rank in origin.ranks)
            and self.attempt in (None, origin.attempt)
            and (self.since is None or time >= self.since)
        )

    def pods(self, job: JobInfo, *, now_only: bool) -> list[Instance]:
        """Return the pods that may have matching lines. With `now_only`, earlier attempts do not count."""
        pods = [each for each in job.instances if each.trains or self.replica]
        pods = [each for each in pods if self.replica in (None, each.replica)]
        if self.rank is not None and (now_only or not job.supervised):
            held = origins_by_pod(job)
            return [each for each in pods if self.rank in held.get(each.pod.metadata.uid, NO_ORIGIN).ranks]
        return pods

    def is_complete(self, job: JobInfo) -> bool:
        """Return whether the chosen attempt has ended."""
        latest = job.supervision and job.supervision.attempt
        return bool(self.attempt and latest and latest.number + bool(latest.ended_at) > self.attempt)

    def check(self, job: JobInfo, *, can_wait: bool) -> None:
        """Raise if the job cannot have matching lines. With `can_wait`, a later attempt may bring them."""
        if self.container and (self.rank is not None or self.attempt is not None):
            raise TorchrelayError(f"container {self.container} has no ranks or attempts; use --all for it")
        pods = self.pods(job, now_only=False)
        if self.container and pods and not any(each.pod.container(self.container) for each in pods):
            find_container(pods[0], self.container)
        if self.attempt is not None and not job.supervised:
            raise TorchrelayError(
                f"job {job.name} is not supervised, so it has no attempts; use --rank or --all"
            )
        if self.rank is not None and not job.supervised and self.rank >= len(job.pod_names):
            raise NotFound(
                f"job {job.name} has no rank {self.rank}; its pods are ranks 0 to {len(job.pod_names) - 1}"
            )
        if not job.supervised or can_wait:
            return
        latest, advice = latest_attempt(job), "" if job.finished else ", or wait for it with -f"
        if (self.attempt or self.rank is not None) and not latest:
            raise NotFound(f"job {job.name} has had no attempt; see 'why {job.name}'{advice}")
        if self.attempt and self.attempt > latest:
            raise NotFound(
                f"job {job.name} has had no attempt {self.attempt}; ask for one up to {latest}{advice}"
            )
        sizes = {each.number: each.world_size for each in records_of(job)}
        if attempt := job.supervision and job.supervision.attempt:
            sizes[latest] = attempt.world_size
        largest = max(sizes.values(), default=0) if len(sizes) == latest else 0  # Unknown after compaction.
        size = sizes.get(self.attempt, 0) if self.attempt else largest
        if self.rank is not None and 0 < size <= self.rank:
            whose = f"attempt {self.attempt} of job {job.name}" if self.attempt else f"job {job.name}"
            advice = "" if self.attempt else advice
            raise NotFound(f"{whose} has no rank {self.rank}; ask for one up to {size - 1}{advice}")


def latest_attempt(job: JobInfo) -> int:
    return job.supervision.attempt.number if job.supervision and job.supervision.attempt else 0


def origins_by_pod(job: JobInfo) -> dict[str, LineOrigin]:
    """Return each pod's ranks in the latest attempt, by pod UID. An unsupervised pod counts as one rank."""
    if not job.supervised:
        ranks = {name: range(rank, rank + 1) for rank, name in enumerate(job.pod_names)}
        return {
            each.pod.metadata.uid: LineOrigin(0, ranks.get(each.replica, range(0))) for each in job.instances
        }
    attempt = job.supervision and job.supervision.attempt
    if not attempt:
        return {}
    counts = attempt.ranks_by_member
    held = {
        key: LineOrigin(attempt.number, range(end - count, end), is_guess=True)
        for (key, count), end in zip(counts.items(), accumulate(counts.values()), strict=True)
    }
    length = len(next(iter(held)))
    uids = (each.pod.metadata.uid for each in job.instances)
    return {uid: held[uid[:length]] for uid in uids if uid[:length] in held}
