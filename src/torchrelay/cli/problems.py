"""The first line of `why`, for the commands that show it unasked."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from torchrelay.client import Client, JobInfo
from torchrelay.explain.diagnosis import FAILED, RESTARTING, Diagnosis
from torchrelay.model.errors import TorchrelayError

_PATIENCE_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 15
_LONGEST_CALM_PAUSE_SECONDS = 60
_JOBS_AT_A_LOOK = 3
_SAME_CAUSE_SECONDS = 30


def diagnose(client: Client, *jobs: JobInfo) -> dict[str, Diagnosis]:
    """By UID, those answers that come in time: a command must neither hang nor fail for an aside."""
    from torchrelay.client import diagnosis

    answers: dict[str, Diagnosis] = {}

    def ask(job: JobInfo) -> None:
        with suppress(Exception):  # `why` itself shows what went wrong.
            answers[job.uid] = diagnosis.diagnose(client.backend, job)

    threads = [threading.Thread(target=ask, args=(job,), daemon=True) for job in jobs]
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return {job.uid: answers[job.uid] for job in jobs if job.uid in answers}


class Lookout:
    """Tells each cause once, also if many jobs share it."""

    def __init__(
        self,
        client: Client,
        jobs: Callable[[], Sequence[JobInfo]],
        tell: Callable[[str], None],
        is_news: Callable[[Diagnosis], bool] = lambda _: True,
    ) -> None:
        self._client = client
        self._jobs = jobs
        self._tell = tell
        self._is_news = is_news
        self._told: set[tuple[object, ...]] = set()
        self._due: dict[str, float] = {}
        """When each job is worth another diagnosis, by its UID."""
        self._ended = threading.Event()
        self._telling = threading.Lock()

    @contextmanager
    def keeping_watch(self) -> Iterator[None]:
        """By polling, since a pod's troubles change nothing in the job that a watch would show."""
        threading.Thread(target=self._poll, daemon=True).start()
        try:
            yield
        finally:
            with self._telling:
                self._ended.set()

    def _poll(self) -> None:
        pause, is_calm = 1.0, False
        while not self._ended.wait(pause):
            try:
                # Whatever fails here fails in the main thread too, and is reported there.
                with suppress(TorchrelayError, OSError):
                    is_calm = self._look()
            except RuntimeError:  # An interpreter that is ending starts no thread.
                if not self._ended.is_set():
                    raise
            pause = min(pause * 1.3, _LONGEST_CALM_PAUSE_SECONDS if is_calm else _LONGEST_PAUSE_SECONDS)

    def _look(self) -> bool:
        """Whether no job called for a diagnosis."""
        now = time.monotonic()
        unwell = [
            job
            for job in self._jobs()
            if not (job.finished or job.seems_well or _stall(job) in self._told)
            if self._due.get(job.uid, 0) <= now
        ]
        chosen = sorted(unwell, key=lambda each: self._due.get(each.uid, 0))[:_JOBS_AT_A_LOOK]
        answers = diagnose(self._client, *chosen)
        for job in chosen:
            if (answer := answers.get(job.uid)) is None:
                self._due[job.uid] = now + _SAME_CAUSE_SECONDS
                continue
            cause = _stall(job) or (answer.kind, answer.subject)
            is_known = cause in self._told and answer.verdict != RESTARTING
            self._due[job.uid] = now + _SAME_CAUSE_SECONDS * is_known
            is_new = answer.is_trouble and answer.verdict != FAILED and cause not in self._told
            with self._telling:
                if is_new and not self._ended.is_set():
                    self._told.add(cause)
                    if self._is_news(answer):
                        self._tell(answer.summary)
        return not chosen


def _stall(job: JobInfo) -> tuple[object, ...]:
    """Each stall is news once, and its ranks are then left in peace."""
    attempt = job.supervision and job.supervision.attempt
    is_stalled = attempt and attempt.stalled_since and not (attempt.stopped_at or attempt.ended_at)
    return (job.uid, attempt.stalled_since) if attempt and is_stalled else ()
