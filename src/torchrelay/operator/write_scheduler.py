"""Send the writes of each job's latest plan in the background, fairly, and each once."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from torchrelay.kube import KubeError, Unreachable
from torchrelay.model.job import Job
from torchrelay.model.status import Event
from torchrelay.operator.informers.jobs import JobKey
from torchrelay.operator.workqueue import FairQueue, WorkQueue, retry_delay
from torchrelay.operator.writes import CREATE, JOB, PATCH, Write, WriteResults

log = logging.getLogger(__name__)

EXPECTATION_SECONDS = 60
"""How long to wait for a watch to show a write. An object made and deleted in an outage never shows."""

# Writes under way. A job or a namespace whose writes hang, as on a dead webhook, leaves room for the rest.
_PER_JOB = 16
_PER_NAMESPACE = 32
_IN_TOTAL = 64

_Target: TypeAlias = tuple[str, str]
"""A kind and a name."""
Chains: TypeAlias = dict[_Target, list[Write]]
"""The writes to each object. They are sent in order, until one fails."""


@dataclass(slots=True)
class _Expectation:
    """Writes to one object that were sent, and that the watch has yet to show."""

    until: float
    writes: list[tuple[str, object]] = field(default_factory=list)


@dataclass(slots=True)
class _Outbox:
    """The state of one job's writes."""

    key: JobKey
    job: Job | None = None
    waiting: deque[list[Write]] = field(default_factory=deque)
    last: list[Write] | None = None
    """The writes to the job itself. They go last, as they may tell others that the rest is done."""
    slots: int = 0
    """How many concurrent sends are queued or in progress."""
    sending: set[_Target] = field(default_factory=set)
    expectations: dict[_Target, _Expectation] = field(default_factory=dict)
    """What was sent, until the watch shows a change to its object."""
    pending_creates: set[_Target] = field(default_factory=set)
    """The expectations that are for new pods and services."""
    results: WriteResults = field(default_factory=WriteResults)
    wants_plan: bool = False
    failures: int = 0
    not_before: float = 0
    """When the server's Retry-After ends."""
    rejection: tuple[int, str] | None = None
    """A job's generation, and why the API server found one of its children invalid."""
    pod_refusal: str | None = None


class WriteScheduler:
    """Schedules plans' writes. Call `prepare` after planning, and `submit` once the status is stored."""

    def __init__(
        self,
        queue: WorkQueue[JobKey],
        priority_of: Callable[[JobKey], int],
        emit: Callable[[Job, Iterable[Event]], None],
        on_unreachable: Callable[[], None],
    ) -> None:
        self._queue = queue
        self._priority_of = priority_of
        self._emit = emit
        self._on_unreachable = on_unreachable
        self._outboxes: dict[JobKey, _Outbox] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._fair_queue = FairQueue[_Outbox](_PER_NAMESPACE)

    def prepare(self, key: JobKey, writes: Iterable[Write]) -> Chains:
        """Drop the last plan's unsent writes, and return those of `writes` that were not sent already."""
        outbox, now = self._outboxes.get(key) or _Outbox(key), time.monotonic()
        outbox.waiting.clear()
        outbox.last, outbox.wants_plan = None, False
        for target in [target for target, sent in outbox.expectations.items() if sent.until <= now]:
            _stop_expecting(outbox, target)
        if now < outbox.not_before:
            self._queue.add_after(key, outbox.not_before - now)
            return {}
        chains: Chains = {}
        for write in writes:
            target = (write.kind, write.name)
            if (
                target in outbox.expectations
                and (write.verb, write.content) in outbox.expectations[target].writes
            ):
                continue
            if target in outbox.sending:
                outbox.wants_plan = True
            else:
                chains.setdefault(target, []).append(write)
        return chains

    def submit(self, key: JobKey, job: Job | None, chains: Chains) -> None:
        """Start sending what `prepare` returned."""
        outbox = self._outboxes.get(key)
        if chains:
            outbox = self._outboxes[key] = outbox or _Outbox(key)
            outbox.job, outbox.last = job, chains.pop((JOB, key.name), None)
            outbox.waiting.extend(chains.values())
            self._advance(outbox)
        elif outbox and not (
            outbox.slots or outbox.expectations or outbox.rejection or time.monotonic() < outbox.not_before
        ):
            del self._outboxes[key]

    def observe_change(self, key: JobKey, kind: str, name: str) -> bool:
        """Record that the watch showed a change to a child. Return whether its creation was expected."""
        if (outbox := self._outboxes.get(key)) is None:
            return False
        was_pending = (kind, name) in outbox.pending_creates
        _stop_expecting(outbox, (kind, name))
        return was_pending

    def enqueue_when_settled(self, key: JobKey) -> None:
        """Queue the job once its writes are done and seen, so that it is not planned again for each pod."""
        outbox = self._outboxes.get(key)
        if outbox and (outbox.slots or outbox.pending_creates):
            outbox.wants_plan = True
        else:
            self._queue.add(key)

    def take_rejection(self, key: JobKey, generation: int) -> str | None:
        """Return, once, why the API server found a child of this generation invalid."""
        if (outbox := self._outboxes.get(key)) is None or outbox.rejection is None:
            return None
        (refused, problem), outbox.rejection = outbox.rejection, None
        return problem if refused == generation else None

    def pod_refusal(self, key: JobKey) -> str | None:
        """Return why the job's last pods were refused: empty if they were not, and None if unknown."""
        outbox = self._outboxes.get(key)
        return outbox.pod_refusal if outbox else None

    def has_backlog(self) -> bool:
        """Return whether as many writes are under way as one namespace may have, so that others may wait."""
        return len(self._tasks) >= _PER_NAMESPACE

    def forget(self, key: JobKey) -> None:
        if outbox := self._outboxes.pop(key, None):
            outbox.waiting.clear()
            outbox.last = None

    def stop(self) -> None:
        for key in list(self._outboxes):
            self.forget(key)
        for task in self._tasks:
            task.cancel()

    def _advance(self, outbox: _Outbox) -> None:
        if outbox.last and not (outbox.slots or outbox.waiting):
            outbox.waiting.append(outbox.last)
            outbox.last = None
        while outbox.slots < min(_PER_JOB, len(outbox.sending) + len(outbox.waiting)):
            outbox.slots += 1
            self._fair_queue.add(outbox, outbox.key.namespace, self._priority_of(outbox.key))
        if not outbox.slots:
            self._finish_batch(outbox)
        while self._fair_queue and len(self._tasks) < _IN_TOTAL:
            self._tasks.add(asyncio.create_task(self._use_slot(self._fair_queue.take())))

    async def _use_slot(self, outbox: _Outbox) -> None:
        # Chosen only now, as a newer plan may have come meanwhile.
        if outbox.waiting:
            await self._send(outbox, outbox.waiting.popleft())
        outbox.slots -= 1
        self._fair_queue.finish(outbox.key.namespace)
        self._tasks.discard(asyncio.current_task())
        self._advance(outbox)

    async def _send(self, outbox: _Outbox, chain: list[Write]) -> None:
        target = (chain[0].kind, chain[0].name)
        outbox.sending.add(target)
        for write in chain:
            if outbox.results.should_give_up(write) or outbox.results.is_blocked(write):
                break
            _expect(outbox, target, write)
            try:
                await write.send()
            except Exception as error:
                _stop_expecting(outbox, target)
                outbox.results.failed(write, error)
                break
            outbox.results.succeeded(write)
        outbox.sending.remove(target)

    def _finish_batch(self, outbox: _Outbox) -> None:
        """Emit the events for a job's finished writes, and queue it again if it needs another plan."""
        results, outbox.results = outbox.results, WriteResults()
        if outbox.job:
            self._emit(outbox.job, results.events(outbox.job, subject=str(time.time_ns())))
        if self._outboxes.get(outbox.key) is not outbox:
            return
        if problem := results.problem:
            is_bug = not isinstance(problem, KubeError)
            log.warning(
                "will retry",
                extra={"job": outbox.key, "error": problem},
                exc_info=problem if is_bug else None,
            )
            if isinstance(problem, Unreachable):
                self._on_unreachable()
            outbox.not_before = time.monotonic() + results.retry_after
            self._queue.add_after(outbox.key, retry_delay(outbox.failures))
        outbox.failures = outbox.failures + 1 if problem else 0
        if outbox.job and results.rejection:
            outbox.rejection = (outbox.job.metadata.generation, results.rejection)
        if results.pod_refusal is not None:
            outbox.pod_refusal = results.pod_refusal
        if outbox.wants_plan and not outbox.pending_creates:
            self._queue.add(outbox.key)
        elif not (outbox.job or problem):
            del self._outboxes[outbox.key]


def _expect(outbox: _Outbox, target: _Target, write: Write) -> None:
    """Record an expectation. Call it before the write, as the watch event may arrive before the response."""
    if (write.verb, write.kind) != (PATCH, JOB):  # That one names a version, and so cannot be applied twice.
        sent = outbox.expectations.setdefault(target, _Expectation(time.monotonic() + EXPECTATION_SECONDS))
        sent.writes.append((write.verb, write.content))
        if write.verb == CREATE and write.is_required:
            outbox.pending_creates.add(target)


def _stop_expecting(outbox: _Outbox, target: _Target) -> None:
    outbox.expectations.pop(target, None)
    outbox.pending_creates.discard(target)
