"""Run a drill: wait until its job is ready, inject a fault, wait for the verdict, and go on to the next.

If the verdict on the data needs one, a reference job with no faults runs afterwards.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial

from msgspec.structs import replace

from torchrelay.drill.data_verdict import STEPS_TO_COMPARE, check_trials, find_all, is_repeatable
from torchrelay.drill.journal import Journal
from torchrelay.drill.target import DrillTarget
from torchrelay.drill.trials import (
    EVICT,
    FAILED,
    HANG,
    HANG_SECONDS,
    KILL,
    PLANNED_FAULTS,
    REFUSED,
    RESIZE,
    RESUMED,
    SKIPPED,
    DrillReport,
    Trial,
    other_size,
)
from torchrelay.drill.verdict import conclude, judge
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.supervision import Attempt
from torchrelay.plan.supervised.causes import FREE

StartJob = Callable[[Sequence[str]], AbstractContextManager[DrillTarget]]
"""Starts a new job that is to meet these faults, and clears it up on exit."""

_POLL_SECONDS = 0.2
_REFERENCE_EXTRA_STEPS = 20
_STEPS_BEFORE_FAULT = 4
_SECONDS_BEFORE_EVICTION = 2
"""Two heartbeats: a pod trains on until its successor is warm only once its agent has reported a step."""
_LATE_LINES_SECONDS = 3
"""How far one pod's log may lag behind another's, or behind the job's status."""
_SILENT_SECONDS = 10
"""A longer wait is explained."""
_FREEZES = 3
_SUSPECT_DATA_SECONDS = 30
"""How long to watch whether samples that come again are a new epoch."""


def run_drill(
    start: StartJob,
    faults: Sequence[str],
    *,
    strict: bool,
    timeout: float,
    hang_after: str,
    notify: Callable[[str], None],
) -> DrillReport:
    """Inject the faults in order, up to the first after which the script's weights are not restored."""
    trials: list[Trial] = []
    extra_faults: list[str] = []
    while True:
        with start([*extra_faults, *faults]) as target_job:
            injector = FaultInjector(target_job, timeout=timeout, hang_after=hang_after, notify=notify)
            made, problem = injector.run([*extra_faults, *faults])
        # A second job would otherwise find the checkpoints of the first.
        can_start_anew, journal, reference = target_job.saves_in_output, target_job.journal, None
        if can_start_anew and any(each.needs_reference for each in find_all(journal).values()):
            notify("running the script with no faults, to compare its data")
            with suppress(TorchrelayError), start(()) as undisturbed:
                reference = undisturbed.journal
                _await_reference(undisturbed, journal, timeout)
        checked = check_trials(made, journal, reference)
        trials += (each for each in checked if each.fault not in extra_faults or each.outcome == FAILED)
        if not (made and made[-1].outcome == REFUSED) or any(each.outcome == FAILED for each in trials):
            break
        # The refusal has ended that job.
        faults = [each for each in faults[faults.index(RESIZE) :] if each != RESIZE]
        if not (faults and can_start_anew):
            reason = "the refused resize ended the job; leave resize out of --faults"
            trials += (Trial(fault=each, outcome=SKIPPED, reason=reason) for each in faults)
            break
        # The new job has no checkpoint. An eviction's save spares a kill the wait for a periodic one.
        if faults[0] not in PLANNED_FAULTS and journal.saves_on_request:
            extra_faults = [EVICT] * (EVICT not in faults)
    return conclude(target_job.name, trials, journal, problem, strict=strict)


def _await_reference(reference: DrillTarget, journal: Journal, timeout: float) -> None:
    """Wait until the reference run settles every verdict on the data, or no longer can."""
    # A script that skips may well skip as many steps as it has taken.
    enough = 2 * sum(map(journal.count, journal.steps)) + _REFERENCE_EXTRA_STEPS
    deadline, own = time.monotonic() + timeout, reference.journal
    while time.monotonic() < deadline and not (reference.log_ended or reference.last_cause):
        time.sleep(_POLL_SECONDS)
        reference.refresh()
        if (
            own.merged(1, enough)
            or not is_repeatable(journal, own)
            or not any(each.needs_reference for each in find_all(journal, own).values())
        ):
            return


class _Aborted(Exception):
    """The drill cannot continue. The text says why, and what to do."""

    def __init__(self, problem: str, *, by_script: bool = False, refusal: str = "") -> None:
        super().__init__(problem)
        self.by_script, self.refusal = by_script, refusal


class FaultInjector:
    """Injects faults into one job. `timeout` bounds each wait, and `hang_after` is the user's setting."""

    def __init__(
        self, target_job: DrillTarget, *, timeout: float, hang_after: str, notify: Callable[[str], None]
    ) -> None:
        self._job, self._journal = target_job, target_job.journal
        self._timeout, self._notify = timeout, notify
        limit = hang_after and f"for --hang-after, which is {hang_after}"
        limit = limit or "until you end it, with no --hang-after"
        self._hang_note = f"the hang was ended after {HANG_SECONDS} s; a real one would last {limit}"
        self._trials: list[Trial] = []
        self._size = target_job.job.training_size

    def run(self, faults: Sequence[str]) -> tuple[list[Trial], str]:
        """Return the trials up to the first that did not resume, and why the drill was aborted, if it was."""
        problem = ""
        try:
            for fault in faults:
                if not (self._resize() if fault == RESIZE else self._inject(fault)):
                    break
        except _Aborted as reason:
            problem = str(reason)
            self._wait(lambda: self._job.log_ended, _LATE_LINES_SECONDS)
        return self._trials, problem

    def _resize(self) -> bool:
        attempt, job, usual = self._wait_until_ready(RESIZE), self._job.job, self._size
        fewest = job.smallest_size if job.elastic else 1
        most = job.elastic.max_replicas - job.options.spares if job.elastic else None
        other = other_size(usual, fewest, most)
        if other is None:
            return self._skip(RESIZE, "--workers allows only one size; widen its range")
        if attempt.world_size == 1 and not any(each.is_grouped for each in self._journal.starts.values()):
            return self._skip(RESIZE, "the script has no process group; give --workers 2 if it can")
        goes_on = self._inject(RESIZE, other)
        return self._inject(RESIZE, usual) if goes_on and self._size == other else goes_on

    def _inject(self, fault: str, size: int = 0) -> bool:
        """Inject one fault, and return whether the drill continues."""
        attempt, target_job = self._wait_until_ready(fault), self._job
        last_rank = f"rank {attempt.world_size - 1}"
        target, inject = {
            EVICT: ("rank 0's pod", partial(target_job.evict, attempt)),
            RESIZE: (f"{self._size} to {size} pod{'s' * (size != 1)}", partial(target_job.resize, size)),
            KILL: (last_rank, partial(target_job.kill, attempt)),
            HANG: (last_rank, partial(target_job.freeze, attempt)),
        }[fault]
        self._notify(f"{fault}: {target}")
        try:
            inject()
        except TorchrelayError as error:
            target_job.end_freeze()
            self._wait(self._check, _POLL_SECONDS)
            return self._skip(fault, str(error))
        self._size = size or self._size
        notes = (self._hang_note,) if fault == HANG else ()
        trial = Trial(fault=fault, target=target, attempt=attempt.number, notes=notes)
        self._trials.append(trial)
        try:
            if fault == HANG:
                self._until_hang_ends(attempt)
            self._trials[-1] = self._until_judged(trial, attempt.number)
        except _Aborted as reason:
            if fault == RESIZE and reason.refusal:
                self._trials[-1] = replace(trial, outcome=REFUSED, reason=reason.refusal)
                return False
            outcome = FAILED if reason.by_script else trial.outcome
            self._trials[-1] = replace(trial, outcome=outcome, reason=str(reason))
            raise _Aborted(f"{fault}: {reason}") from None
        return self._trials[-1].outcome == RESUMED

    def _skip(self, fault: str, reason: str) -> bool:
        self._trials.append(Trial(fault=fault, outcome=SKIPPED, reason=reason))
        return True

    def _wait_until_ready(self, fault: str) -> Attempt:
        """Wait until all ranks take steps, and the job has a checkpoint or can be asked for one."""

        def stepping() -> Attempt | None:
            attempt = self._job.attempt
            if not attempt or attempt.cause or attempt.ended_at or self._job.job.status.finished:
                return None
            steps = self._journal.steps.get(attempt.number, [])
            if len(attempt.ranks_by_member) != self._size or len(steps) < _STEPS_BEFORE_FAULT:
                return None
            is_known = fault != EVICT or steps[-1].at - steps[0].at >= _SECONDS_BEFORE_EVICTION
            return attempt if is_known else None

        def is_ready() -> bool:
            return bool(stepping()) and (
                self._has_checkpoint or (fault in PLANNED_FAULTS and self._journal.saves_on_request)
            )

        self._until(lambda: bool(stepping()), "optimizer steps", "train with a torch.optim optimizer")
        fix = "have it save more often, and call torchrelay.train.saved if not by torch.save or safetensors"
        self._until(is_ready, "a checkpoint", fix)
        attempt = stepping()
        assert attempt
        return attempt

    def _until_hang_ends(self, attempt: Attempt) -> None:
        """Wait until the hang is detected.

        A freeze in a declared phase, which has its own limit, is repeated.
        """

        def has_ended() -> bool:
            now = self._job.attempt
            return bool(now and (now.number != attempt.number or now.stopped_at))

        for _ in range(_FREEZES):
            if self._wait(has_ended, 3 * HANG_SECONDS) or not self._job.is_in_phase(attempt):
                break
            self._job.end_freeze()
            self._job.freeze(attempt)
        fix = "output counts as progress, so have the script report its steps with torchrelay.train.progress"
        self._until(has_ended, "an end to the hang", fix)
        self._job.end_freeze()

    def _until_judged(self, trial: Trial, attempt: int) -> Trial:
        def is_back() -> bool:
            following = self._journal.successor(attempt)
            return bool(following and (self._journal.count(following) > 1 or self._job.log_ended))

        def is_certain() -> bool:
            now, following = self._job.attempt, self._journal.successor(attempt) or 0
            has_all = now and len(self._journal.by_rank(following)) >= now.world_size
            return bool(has_all) and judge(trial, self._journal).outcome == RESUMED

        self._until(is_back, "a step of the next attempt", "see its output")
        self._wait(is_certain, _LATE_LINES_SECONDS)
        if judge(trial, self._journal).outcome == RESUMED:
            following = self._journal.successor(attempt) or 0
            self._watch_data(following)
            self._wait(lambda: bool(self._job.tier_of(following)), _LATE_LINES_SECONDS)
            trial = replace(trial, resumed_from=self._job.tier_of(following))
        return judge(trial, self._journal)

    def _watch_data(self, attempt: int) -> None:
        """Let the attempt take enough steps for its data to be judged."""

        def has_ended() -> bool:
            now = self._job.attempt
            return self._job.log_ended or not now or now.number != attempt

        def has_steps() -> bool:
            # Without sketches there is nothing to wait for.
            return not self._journal.merged(attempt, 1) or bool(
                self._journal.merged(attempt, STEPS_TO_COMPARE)
            )

        def is_suspect() -> bool:
            finding = find_all(self._journal).get(attempt)
            return bool(finding and finding.needs_steps)

        self._wait(lambda: has_ended() or has_steps(), self._timeout)
        self._wait(lambda: has_ended() or not is_suspect(), min(self._timeout, _SUSPECT_DATA_SECONDS))

    @property
    def _has_checkpoint(self) -> bool:
        return bool(self._journal.save) or any(each.outcome == RESUMED for each in self._trials)

    def _until(self, condition: Callable[[], bool], awaited: str, fix: str) -> None:
        def holds() -> bool:
            if self._job.job.status.finished:
                self._wait(lambda: self._job.log_ended, _LATE_LINES_SECONDS)
            return condition() or self._check()

        if self._wait(holds, min(_SILENT_SECONDS, self._timeout)):
            return
        if self._timeout > _SILENT_SECONDS:
            obstacle = self._job.obstacle()
            self._notify(f"waiting for {awaited}{f': {obstacle}' if obstacle else ''}")
            if self._wait(holds, self._timeout - _SILENT_SECONDS):
                return
        if obstacle := self._job.obstacle():
            fix = f"{obstacle}; fix that"
        raise _Aborted(f"waited {self._timeout:g} s for {awaited}; {fix}, or raise --timeout")

    def _check(self) -> bool:
        """Raise if the script has ended or crashed, and otherwise return False."""
        status, cause = self._job.job.status, self._job.last_cause
        faulted = [each.attempt for each in self._trials if each.attempt]
        if cause and cause.kind not in FREE and cause.attempt not in faulted:
            if not cause.attempt:
                raise _Aborted(f"its pods did not start: {cause.message}")
            when = "it crashed after the restart" if faulted else "the script failed before any fault"
            # The traceback's name for the class has its module before it.
            refusal = cause.error.partition("FolderRefused: ")[2]
            when = "it refused to resume" if refusal and faulted else when
            raise _Aborted(f"{when}: {cause.message}", by_script=True, refusal=refusal)
        if not status.finished:
            return False
        if status.current and status.current.type != "Succeeded":
            raise _Aborted(f"the job failed: {status.current.message}")
        raise _Aborted(self._why_too_short())

    def _why_too_short(self) -> str:
        steps = sum(map(self._journal.count, self._journal.steps))
        if not steps:
            return (
                "the script ended with no optimizer step; if it found the last checkpoint of an earlier run, "
                "give it an empty directory, such as $TORCHRELAY_OUTPUT"
            )
        if self._has_checkpoint or self._trials:
            return f"the script ended after {steps} steps, before the faults were through; give it more steps"
        return (
            f"the script ended after {steps} steps, with no checkpoint on the way; have it save as it trains"
        )

    def _wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            self._job.refresh()
            if condition():
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
