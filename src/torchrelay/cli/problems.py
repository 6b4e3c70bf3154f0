"""Print the summary line of `why` automatically, for `get`, `wait` and `run`."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from torchrelay.cli.render.output import print_message
from torchrelay.client import Client, JobInfo
from torchrelay.explain.diagnosis import FAILED, RESTARTING, Diagnosis
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.safe_text import sanitize

_TIMEOUT_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 15
_LONGEST_HEALTHY_PAUSE_SECONDS = 60
_JOBS_PER_POLL = 3
_SAME_CAUSE_SECONDS = 30
_LONGEST_MESSAGE = 2000


def diagnose(client: Client, *jobs: JobInfo) -> dict[str, Diagnosis]:
    """Return the diagnoses that finish in time, by job UID. They never hang or fail the calling command."""
    from torchrelay.client import diagnosis

    answers: dict[str, Diagnosis] = {}

    def ask(job: JobInfo) -> None:
        with suppress(Exception):  # `why` itself shows what went wrong.
            answers[job.uid] = diagnosis.diagnose(client.backend, job)

    threads = [threading.Thread(target=ask, args=(job,), daemon=True) for job in jobs]
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return {job.uid: answers[job.uid] for job in jobs if job.uid in answers}


class ProblemMonitor:
    """Diagnoses unhealthy jobs in the background, and reports each cause once, even if many jobs share it."""

    def __init__(
        self,
        client: Client,
        jobs: Callable[[], Sequence[JobInfo]],
        notify: Callable[[str], None],
        should_report: Callable[[Diagnosis], bool] = lambda _: True,
    ) -> None:
        self._client = client
        self._jobs = jobs
        self._notify = notify
        self._should_report = should_report
        self._reported: set[tuple[object, ...]] = set()
        self._due: dict[str, float] = {}
        """When each job is due for another diagnosis, by its UID."""
        self._ended = threading.Event()
        self._reporting = threading.Lock()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Poll for the duration of the block.

        A watch would miss a pod's problems, which do not change the job.
        """
        threading.Thread(target=self._poll, daemon=True).start()
        try:
            yield
        finally:
            with self._reporting:
                self._ended.set()

    def _poll(self) -> None:
        pause, all_healthy = 1.0, False
        while not self._ended.wait(pause):
            try:
                # Whatever fails here fails in the main thread too, and is reported there.
                with suppress(TorchrelayError, OSError):
                    all_healthy = self._check_jobs()
            except RuntimeError:  # An interpreter that is ending starts no thread.
                if not self._ended.is_set():
                    raise
            pause = min(
                pause * 1.3, _LONGEST_HEALTHY_PAUSE_SECONDS if all_healthy else _LONGEST_PAUSE_SECONDS
            )

    def _check_jobs(self) -> bool:
        """Diagnose a few unhealthy jobs, and return whether none was due."""
        now = time.monotonic()
        unhealthy = [
            job
            for job in self._jobs()
            if not (job.finished or job.seems_well or _stall_key(job) in self._reported)
            if self._due.get(job.uid, 0) <= now
        ]
        chosen = sorted(unhealthy, key=lambda each: self._due.get(each.uid, 0))[:_JOBS_PER_POLL]
        answers = diagnose(self._client, *chosen)
        for job in chosen:
            if (answer := answers.get(job.uid)) is None:
                self._due[job.uid] = now + _SAME_CAUSE_SECONDS
                continue
            cause = _stall_key(job) or (answer.kind, answer.subject)
            is_known = cause in self._reported and answer.verdict != RESTARTING
            self._due[job.uid] = now + _SAME_CAUSE_SECONDS * is_known
            is_new = answer.is_trouble and answer.verdict != FAILED and cause not in self._reported
            with self._reporting:
                if is_new and not self._ended.is_set():
                    self._reported.add(cause)
                    if self._should_report(answer):
                        self._notify(answer.summary)
        return not chosen


def _stall_key(job: JobInfo) -> tuple[object, ...]:
    """Return a key that de-duplicates stall warnings, so that ranks are asked for stacks only once."""
    attempt = job.supervision and job.supervision.attempt
    is_stalled = attempt and attempt.stalled_since and not (attempt.stopped_at or attempt.ended_at)
    return (job.uid, attempt.stalled_since) if attempt and is_stalled else ()


def report_result(job: JobInfo, client: Client | None = None) -> int:
    """Print how the job ended, and return the exit code. Scripts rely on the last line.

    With `client`, a failure is diagnosed too, unless the job was deleted before it finished.
    """
    if client and job.finished_at and not job.succeeded:
        answer = diagnose(client, job).get(job.uid)
        cause = answer.summary.partition(": ")[2].removeprefix("it ").removesuffix("...") if answer else ""
        if answer and cause not in sanitize(job.message, _LONGEST_MESSAGE):  # Or it would add nothing.
            print_message(answer.summary)
    print_message(job.message or f"PyTorchJob {job.name}: {job.state}")
    return 0 if job.succeeded else 1
