"""Decide whether an attempt resumed the training of those before it, and from which step. No I/O."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from torchrelay.drill.journal import Journal
from torchrelay.drill.trials import FAILED, REFUSED, RESUMED, SKIPPED, UNKNOWN, DrillReport, Trial
from torchrelay.protocol.drill_markers import Start, Step

WEIGHTS, REPORTS = "weights", "reported steps"


class _Origin(NamedTuple):
    """What an attempt began from."""

    step: int | None
    outcome: str = RESUMED
    reason: str = ""
    judged_by: str = WEIGHTS
    notes: tuple[str, ...] = ()


class _WeightsMatch(NamedTuple):
    """Whether an attempt began with the weights from before an earlier step, and from after it."""

    before: bool
    after: bool


class _Match(NamedTuple):
    """The earlier step whose weights an attempt began with."""

    position: int
    step: Step
    is_after: bool


def judge(trial: Trial, journal: Journal) -> Trial:
    """Return the trial with its outcome, or unchanged if no step has followed its fault yet."""
    following = journal.successor(trial.attempt) if trial.attempt else None
    if trial.attempt not in journal.steps or following is None:
        return trial
    lineage = _Lineage(journal)
    origin, ended = lineage.origins[following], journal.steps[trial.attempt]
    last = journal.furthest(trial.attempt)
    last_step = lineage.position(last)
    earlier = (steps[-1] for attempt, steps in journal.steps.items() if attempt < ended[0].attempt)
    to_beat = max(map(lineage.position, earlier), default=0)
    redone = [each for each in ended if lineage.position(each) <= to_beat] or ended[:1]
    return replace(
        trial,
        outcome=origin.outcome,
        reason=origin.reason,
        last_step=last_step,
        resumed_step=origin.step,
        steps_lost=None if origin.step is None else max(last_step - origin.step, 0),
        pause_seconds=round(journal.steps[following][0].at - last.at, 3),
        stepping_seconds=round(last.at - ended[0].at, 3),
        redone_seconds=round(redone[-1].at - ended[0].at, 3),
        judged_by=origin.judged_by,
        notes=(*trial.notes, *origin.notes),
    )


def resumed_steps(journal: Journal) -> dict[int, int | None]:
    """Return how many of the drill's steps each attempt began with, or None where it did not resume."""
    if not journal.steps:
        return {}
    lineage = _Lineage(journal)
    return {
        attempt: origin.step - lineage.beginning
        if origin.outcome == RESUMED and origin.step is not None
        else None
        for attempt, origin in lineage.origins.items()
    }


def conclude(
    job: str, trials: Sequence[Trial], journal: Journal, problem: str, *, strict: bool
) -> DrillReport:
    """Return the report.

    `problem` is why the drill was aborted. If `strict`, a skipped fault fails it too.
    """
    untried = [each for each in trials if each.outcome in (SKIPPED, REFUSED)]
    excused = [] if strict or len(untried) == len(trials) else untried
    wrong = [each for each in trials if each.outcome != RESUMED and each not in excused]
    # Wrong data is found afterwards, and may be why the script then ended early.
    failed = [each for each in wrong if each.outcome == FAILED]
    if failures := failed or ([] if problem else wrong):
        problem = f"{failures[0].fault}: {failures[0].reason}"
    notes = [f"{each.fault} was {each.outcome}: {each.reason}" for each in excused]
    notes += (note for each in trials for note in each.notes)
    if journal.save and journal.save.is_outside_output:
        notes.append(
            f"it saved {journal.save.place}, outside the job's output; a real run may resume from that"
        )
    return DrillReport(
        job=job,
        passed=not problem,
        problem=problem,
        trials=tuple(trials),
        notes=tuple(dict.fromkeys(notes)),
        log=tuple(journal.log) if problem else (),
    )


class _Lineage:
    """Numbers the steps of all attempts as those of one training."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        first, *later = sorted(journal.steps)
        self._first = journal.steps[first]
        # An earlier run may have left a checkpoint.
        self.beginning = self._first[0].reported or 0
        self.origins = {first: _Origin(self.beginning)}
        for previous, attempt in pairwise([first, *later]):
            self.origins[attempt] = self._find_origin(journal.steps[previous], journal.steps[attempt])

    def position(self, step: Step) -> int:
        return (self.origins[step.attempt].step or 0) + step.number

    def _find_origin(self, old: list[Step], new: list[Step]) -> _Origin:
        opening = new[0]
        start = self._journal.starts.get(opening.attempt, Start(opening.attempt))
        claimed = self._claimed_origin(old, new)
        initial = next(filter(None, (self._compare(each, opening) for each in self._first)), None)
        if initial and initial.before and all(each.before == each.after for each in old):
            return self._go_by_reports(claimed, "its weights do not change")
        if initial and initial.before:
            return self._failure("the weights that it began with", claimed, self.beginning)
        if match := self._last_with(opening):
            return self._check_the_rest(match, claimed, start)
        if not any(self._compare(each, opening) for each in old):
            return self._go_by_reports(claimed, "its parameters have other shapes at this size")
        if start.is_rounded:
            return self._go_by_reports(claimed, "its checkpoint has a lower precision than its weights")
        if _change_between_steps(old):
            return self._go_by_reports(claimed, "its weights also change outside the optimizer")
        return self._failure("weights that it never had before", claimed, None)

    def _compare(self, step: Step, opening: Step) -> _WeightsMatch | None:
        """Compare rank 0's weights or, across a resize, the whole model's. None if the shapes differ."""
        own = None
        if step.layout == opening.layout:
            own = _WeightsMatch(step.before == opening.before, step.after == opening.before)
        return own if own and any(own) else self._compare_across_sizes(step, opening.attempt) or own

    def _compare_across_sizes(self, step: Step, attempt: int) -> _WeightsMatch | None:
        old, new = self._journal.merged(step.attempt, step.number), self._journal.merged(attempt, 1)
        if old and new and old.world_size != new.world_size and old.shapes == new.shapes:
            return _WeightsMatch(old.before == new.before, old.after == new.before)
        return None

    def _last_with(self, opening: Step) -> _Match | None:
        """Find the latest step after which the optimizer had these weights.

        Others may have stepped meanwhile.
        """
        for attempt in sorted(self.origins, reverse=True):
            steps = self._journal.steps[attempt]
            until = self.position(steps[-1])
            for step in reversed(steps):
                if not (equal := self._compare(step, opening)):
                    continue
                if equal.after:
                    return _Match(until, step, is_after=True)
                until = self.position(step) - 1
                if equal.before:
                    return _Match(until, step, is_after=False)
        return None

    def _claimed_origin(self, old: list[Step], new: list[Step]) -> int | None:
        """Return the resumed step by the script's own count.

        Some report nothing until they have taken a step.
        """
        last, first = old[-1], next((each for each in new if each.reported is not None), None)
        if last.reported is None or first is None or first.reported is None:
            return None
        return self.position(last) + first.reported - last.reported - first.number

    def _check_the_rest(self, match: _Match, claimed: int | None, start: Start) -> _Origin:
        step = match.position
        if reason := self._check_other_ranks(match, start.attempt):
            return _Origin(step, FAILED, reason)
        notes = []
        if claimed is not None and claimed <= self.beginning < step:
            notes.append("it restores its weights but counts its steps from the start; save the step too")
        if start.lacks_optimizer_state:
            notes.append("its optimizer comes back with no state; save and load optimizer.state_dict() too")
        return _Origin(step, notes=tuple(notes))

    def _check_other_ranks(self, match: _Match, attempt: int) -> str:
        """Return what is wrong with the weights of the ranks other than 0, if anything is."""
        journal, now = self._journal, self._journal.by_rank(attempt)
        at_first = journal.by_rank(self._first[0].attempt).values()
        if len(at_first) > 1 and len({each.after for each in at_first}) == 1:  # Replicas of one model.
            for rank in sorted(rank for rank, each in now.items() if each.before != now[0].before):
                return (
                    f"rank {rank} came back with other weights than rank 0; load the checkpoint on every rank"
                )
        if journal.world_size(attempt) != journal.world_size(match.step.attempt):
            equal = self._compare_across_sizes(match.step, attempt)
            if equal and not any(equal):
                return (
                    "only part of its weights came back at this size; load every rank's own weights, "
                    "or keep to one size"
                )
            return ""
        for rank, then in sorted(journal.by_rank(match.step.attempt, match.step.number).items()):
            saved = then.after if match.is_after else then.before
            if rank in now and now[rank].layout == then.layout and now[rank].before != saved:
                whose = "rank 0's weights, not" if now[rank].before == now[0].before else "other weights than"
                return f"rank {rank} came back with {whose} its own; save and load each rank's own state"
        return ""

    def _go_by_reports(self, claimed: int | None, why: str) -> _Origin:
        if claimed is None:
            reason = f"it cannot be judged, as {why}; report its steps with torchrelay.train.progress"
            return _Origin(None, UNKNOWN, reason, judged_by="")
        if claimed <= self.beginning:
            reason = f"it started over from step {self.beginning}; {self._how_to_load()}"
            return _Origin(self.beginning, FAILED, reason, REPORTS)
        return _Origin(claimed, judged_by=REPORTS, notes=(f"reported steps had to be trusted, as {why}",))

    def _failure(self, weights: str, claimed: int | None, step: int | None) -> _Origin:
        if claimed is not None and claimed > self.beginning:
            reason = f"it counts on from step {claimed}, but with {weights}; load the model's state too"
        else:
            reason = f"it started over, with {weights}; {self._how_to_load()}"
        return _Origin(step, FAILED, reason)

    def _how_to_load(self) -> str:
        path = self._journal.save and self._journal.save.place
        saved = f" (it saved {path})" if path else ""
        return f"load the newest checkpoint at start{saved}, from storage that outlives the pod"


def _change_between_steps(steps: list[Step]) -> bool:
    own = [each for each in steps if each.layout == steps[0].layout]
    return any(one.after != other.before for one, other in pairwise(own))
