"""Run a drill's jobs: the one that gets the faults and, if its data needs one, a reference with none."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress

from torchrelay.drill.data import check_trials, find_all, is_repeatable
from torchrelay.drill.injector import FaultInjector
from torchrelay.drill.journal import Journal
from torchrelay.drill.target import DrillTarget
from torchrelay.drill.trials import (
    EVICT,
    FAILED,
    PLANNED_FAULTS,
    REFUSED,
    RESIZE,
    SKIPPED,
    DrillReport,
    Trial,
)
from torchrelay.drill.verdict import conclude
from torchrelay.model.errors import TorchrelayError

StartJob = Callable[[Sequence[str]], AbstractContextManager[DrillTarget]]
"""Starts a new job that is to meet these faults, and clears it up on exit."""

_POLL_SECONDS = 0.2
_REFERENCE_EXTRA_STEPS = 20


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
        if faults[0] not in PLANNED_FAULTS and any(each.saves_on_request for each in journal.starts.values()):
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
