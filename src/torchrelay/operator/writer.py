"""Sends the writes of each job's latest plan in the background, fairly, and none twice."""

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
"""How long to trust that a write will show. An object made and deleted during an outage never does."""

# Writes under way. A job or a namespace whose writes hang, as on a dead webhook, leaves room for the rest.
_PER_JOB = 16
_PER_NAMESPACE = 32
_IN_TOTAL = 64

_Target: TypeAlias = tuple[str, str]
"""A kind and a name."""
Chains: TypeAlias = dict[_Target, list[Write]]
"""The writes to one object are sent in order, until one fails."""


@dataclass(slots=True)
class _Expectation:
    until: float
    writes: list[tuple[str, object]] = field(default_factory=list)


@dataclass(slots=True)
class _Outbox:
    key: JobKey
    job: Job | None = None
    waiting: deque[list[Write]] = field(default_factory=deque)
    last: list[Write] | None = None
    """The writes to the job itself. They may tell others that the rest is done."""
    turns: int = 0
    """Asked for, or in use."""
    sending: set[_Target] = field(default_factory=set)
    expectations: dict[_Target, _Expectation] = field(default_factory=dict)
    """What was sent, until the watch shows a change to its object."""
    pending_creates: set[_Target] = field(default_factory=set)
    """The pods and services among those."""
    results: WriteResults = field(default_factory=WriteResults)
    wants_plan: bool = False
    failures: int = 0
    not_before: float = 0
    """What a Retry-After asked for."""
    refusal: tuple[int, str] | None = None
    """With the generation that it is about."""
    pod_refusal: str | None = None


class Writer:
    """A plan's writes go through `prepare` at once, and through `submit` when its status is stored."""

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
        self._turns = FairQueue[_Outbox](_PER_NAMESPACE)

    def prepare(self, key: JobKey, writes: Iterable[Write]) -> Chains:
        """Withdraw what is left of the last plan. Gives those of `writes` that were not sent already."""
        box, now = self._outboxes.get(key) or _Outbox(key), time.monotonic()
        box.waiting.clear()
        box.last, box.wants_plan = None, False
        for target in [target for target, sent in box.expectations.items() if sent.until <= now]:
            _stop_expecting(box, target)
        if now < box.not_before:
            self._queue.add_after(key, box.not_before - now)
            return {}
        chains: Chains = {}
        for write in writes:
            target = (write.kind, write.name)
            if target in box.expectations and (write.verb, write.content) in box.expectations[target].writes:
                continue
            if target in box.sending:
                box.wants_plan = True
            else:
                chains.setdefault(target, []).append(write)
        return chains

    def submit(self, key: JobKey, job: Job | None, chains: Chains) -> None:
        box = self._outboxes.get(key)
        if chains:
            box = self._outboxes[key] = box or _Outbox(key)
            box.job, box.last = job, chains.pop((JOB, key.name), None)
            box.waiting.extend(chains.values())
            self._advance(box)
        elif box and not (box.turns or box.expectations or box.refusal or time.monotonic() < box.not_before):
            del self._outboxes[key]

    def saw(self, key: JobKey, kind: str, name: str) -> bool:
        """The watch has shown a change to a child. True if we were waiting for it to appear."""
        if (box := self._outboxes.get(key)) is None:
            return False
        was_pending = (kind, name) in box.pending_creates
        _stop_expecting(box, (kind, name))
        return was_pending

    def plan_when_settled(self, key: JobKey) -> None:
        """For the echo of a write, which is no news: a job is planned for once, not once for each pod."""
        box = self._outboxes.get(key)
        if box and (box.turns or box.pending_creates):
            box.wants_plan = True
        else:
            self._queue.add(key)

    def take_rejection(self, key: JobKey, generation: int) -> str | None:
        """Why Kubernetes has called a child of this spec invalid."""
        if (box := self._outboxes.get(key)) is None or box.refusal is None:
            return None
        (refused, problem), box.refusal = box.refusal, None
        return problem if refused == generation else None

    def pod_refusal(self, key: JobKey) -> str | None:
        """Return why the job's last pods were refused: empty if they were not, and None if unknown."""
        box = self._outboxes.get(key)
        return box.pod_refusal if box else None

    def forget(self, key: JobKey) -> None:
        if box := self._outboxes.pop(key, None):
            box.waiting.clear()
            box.last = None

    def stop(self) -> None:
        for key in list(self._outboxes):
            self.forget(key)
        for task in self._tasks:
            task.cancel()

    def _advance(self, box: _Outbox) -> None:
        if box.last and not (box.turns or box.waiting):
            box.waiting.append(box.last)
            box.last = None
        while box.turns < min(_PER_JOB, len(box.sending) + len(box.waiting)):
            box.turns += 1
            self._turns.add(box, box.key.namespace, self._priority_of(box.key))
        if not box.turns:
            self._finish_batch(box)
        while self._turns and len(self._tasks) < _IN_TOTAL:
            self._tasks.add(asyncio.create_task(self._use_turn(self._turns.take())))

    async def _use_turn(self, box: _Outbox) -> None:
        # Chosen only now, as a newer plan may have come meanwhile.
        if box.waiting:
            await self._send(box, box.waiting.popleft())
        box.turns -= 1
        self._turns.finish(box.key.namespace)
        self._tasks.discard(asyncio.current_task())
        self._advance(box)

    async def _send(self, box: _Outbox, chain: list[Write]) -> None:
        target = (chain[0].kind, chain[0].name)
        box.sending.add(target)
        for write in chain:
            if box.results.should_give_up(write) or box.results.is_blocked(write):
                break
            _expect(box, target, write)
            try:
                await write.send()
            except Exception as error:
                _stop_expecting(box, target)
                box.results.failed(write, error)
                break
            box.results.succeeded(write)
        box.sending.remove(target)

    def _finish_batch(self, box: _Outbox) -> None:
        results, box.results = box.results, WriteResults()
        if box.job:
            self._emit(box.job, results.events(box.job, subject=str(time.time_ns())))
        if self._outboxes.get(box.key) is not box:
            return
        if problem := results.problem:
            is_bug = not isinstance(problem, KubeError)
            log.warning(
                "will retry", extra={"job": box.key, "error": problem}, exc_info=problem if is_bug else None
            )
            if isinstance(problem, Unreachable):
                self._on_unreachable()
            box.not_before = time.monotonic() + results.retry_after
            self._queue.add_after(box.key, retry_delay(box.failures))
        box.failures = box.failures + 1 if problem else 0
        if box.job and results.refusal:
            box.refusal = (box.job.metadata.generation, results.refusal)
        if results.pod_refusal is not None:
            box.pod_refusal = results.pod_refusal
        if box.wants_plan and not box.pending_creates:
            self._queue.add(box.key)
        elif not (box.job or problem):
            del self._outboxes[box.key]


def _expect(box: _Outbox, target: _Target, write: Write) -> None:
    """Before the write, as its echo may come before its answer."""
    if (write.verb, write.kind) != (PATCH, JOB):  # That one names a version, and so cannot be applied twice.
        sent = box.expectations.setdefault(target, _Expectation(time.monotonic() + EXPECTATION_SECONDS))
        sent.writes.append((write.verb, write.content))
        if write.verb == CREATE and write.is_required:
            box.pending_creates.add(target)


def _stop_expecting(box: _Outbox, target: _Target) -> None:
    box.expectations.pop(target, None)
    box.pending_creates.discard(target)
