"""Decide from each step's samples whether the data continues where it was after a fault. No I/O."""

import math
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from torchrelay.drill.journal import Journal
from torchrelay.drill.trials import CONTINUES, FAILED, REPEATS, RESTARTS, RESUMED, SKIPS, UNKNOWN, Trial
from torchrelay.drill.verdict import resumed_steps
from torchrelay.protocol.drill_markers import SKETCH_SIZE, Sketch

STEPS_TO_COMPARE = 4
_SAMPLES_TO_MATCH = 4
"""Fewer could be equal by chance. Where a shuffle may have come between, even more could."""
_MOST = 2 / 3
"""The share of samples that two epochs have in common at least. `drop_last` drops others each time."""
_SIGNIFICANCE = 1e-6
_FIX = "read it with session.batches, or save the position in the data and go on from there"


class GlobalBatch(NamedTuple):
    """The global batch of one step."""

    step: int
    samples: frozenset[int]
    begins_epoch: bool = False


class DataVerdict(NamedTuple):
    verdict: str
    detail: str = ""
    """The evidence or, for UNKNOWN, why there is none."""
    needs_steps: bool = False
    """More steps of the new attempt may settle it."""
    needs_reference: bool = False
    """A run with no faults may settle it."""


def check_trials(trials: Sequence[Trial], journal: Journal, reference: Journal | None) -> list[Trial]:
    """Add the verdict on the data to each trial whose weights came back, and fail those with wrong data."""
    findings, checked = find_all(journal, reference), []
    for trial in trials:
        following = journal.successor(trial.attempt or 0)
        if trial.outcome == RESUMED and following in findings:
            verdict, detail, *_ = findings[following]
            trial = replace(trial, data=verdict)
            if verdict == UNKNOWN:
                note = f"the position in the data could not be checked, as {detail}"
                trial = replace(trial, notes=(*trial.notes, note))
            elif verdict != CONTINUES:
                what = "starts again" if verdict == RESTARTS else verdict
                trial = replace(trial, outcome=FAILED, reason=f"its data {what}: {detail}; {_FIX}")
        checked.append(trial)
    return checked


def find_all(journal: Journal, reference: Journal | None = None) -> dict[int, DataVerdict]:
    """Return a finding for each attempt that resumed. `reference` is a run of the script with no faults."""
    undisturbed = _sketches(reference, min(reference.steps)) if reference and reference.steps else []
    findings: dict[int, DataVerdict] = {}
    lineage: list[Sketch | None] = []
    for index, (attempt, done) in enumerate(resumed_steps(journal).items()):
        if done is None:
            break
        new = _sketches(journal, attempt)
        lineage += [None] * (done - len(lineage))
        if index:
            findings[attempt] = _find(lineage, done, new, undisturbed)
        lineage[done:] = new
    return findings


def is_repeatable(journal: Journal, reference: Journal) -> bool:
    """Return whether two runs of the script begin with the same samples, as far as both have reported."""
    if not (journal.steps and reference.steps):
        return True
    runs = (_batches(_sketches(each, min(each.steps))[:STEPS_TO_COMPARE], 0) for each in (journal, reference))
    return all(one.samples == other.samples for one, other in zip(*runs, strict=False))


def compare(
    past: Sequence[GlobalBatch], expected: Sequence[GlobalBatch], new: Sequence[GlobalBatch]
) -> DataVerdict:
    """Judge the `new` batches, which follow `past`. `expected` is what is known to follow it undisturbed.

    Batches that were never seen prove nothing: a random augmentation or an unseeded shuffle gives those.
    """
    if expected and _matches(new, expected):
        return DataVerdict(CONTINUES)
    # A full sketch leaves out hashes above its largest, so only those below that are in every batch's.
    full = (max(each.samples) for each in (*past, *expected, *new) if len(each.samples) == SKETCH_SIZE)
    limit = min(full, default=math.inf)
    past, expected, new = (
        [each._replace(samples=frozenset(one for one in each.samples if one <= limit)) for each in batches]
        for batches in (past, expected, new)
    )
    epochs = _epochs(past)
    if expected and (expected[0].begins_epoch or (epochs and _is_wrap(expected[0], _union(epochs[-1])))):
        # A new epoch may come in any order, even in that of an earlier one.
        starts = [each for each in (*past, *expected) if each.begins_epoch or each is past[0]]
        starts += [epoch[0] for epoch in _epochs([*past, *expected]) or ()]
        twin = _locate(past, expected, new, samples=4 * _SAMPLES_TO_MATCH)
        if twin is None or twin in starts:
            return DataVerdict(UNKNOWN, "its next epoch came in another order, or with other augmentations")
    repeats = _find_repeats(past, expected, new)
    if repeats.verdict == UNKNOWN and expected and (twin := _locate(past, expected, new)):
        verdict = RESTARTS if twin is past[0] else REPEATS if twin.step < new[0].step else SKIPS
        return DataVerdict(verdict, f"step {new[0].step} had the samples of step {twin.step}")
    return repeats


def _find(
    lineage: list[Sketch | None], done: int, sketches: list[Sketch | None], undisturbed: list[Sketch | None]
) -> DataVerdict:
    past, redone, new = _batches(lineage[:done], 0), _batches(lineage[done:], done), _batches(sketches, done)
    if None in lineage[:done] or not sketches or sketches[0] is None:
        return DataVerdict(UNKNOWN, "some ranks did not report their inputs")
    if not (past and new):
        return DataVerdict(UNKNOWN, "no torch.nn.Module was seen to train on a tensor")
    finding = compare(past, redone, new)
    ahead = _batches(undisturbed[done:], done)
    # The reference says what should follow only if it came to this step by the same batches.
    is_on_course = bool(ahead) and _matches(past[::-1], _batches(undisturbed[:done], 0)[::-1])
    if finding.verdict != CONTINUES and is_on_course and len(ahead) > len(redone):
        finding = compare(past, ahead, new)
    if finding.verdict == CONTINUES:
        return finding
    if [each for each in lineage[:done] if each and each.samples][-1].is_synthetic:
        again = "" if finding.verdict == UNKNOWN else "; they repeat, so save torch.get_rng_state() too"
        return DataVerdict(UNKNOWN, f"its inputs are random numbers{again}")
    # Where no step was redone, even a failure may be the script's own way to go through its data.
    return finding._replace(needs_reference=finding.verdict == UNKNOWN or not (redone or is_on_course))


def _sketches(journal: Journal, attempt: int) -> list[Sketch | None]:
    return [journal.merged(attempt, number + 1) for number in range(journal.count(attempt))]


def _batches(sketches: Sequence[Sketch | None], done: int) -> list[GlobalBatch]:
    """Return the batches up to the first step that a rank did not report.

    A second optimizer's may have none.
    """
    reported = filter(None, takewhile(bool, sketches))
    batches = (
        GlobalBatch(at, frozenset(each.samples), each.begins_epoch)
        for at, each in enumerate(reported, done + 1)
    )
    return [each for each in batches if each.samples]


def _matches(new: Sequence[GlobalBatch], known: Sequence[GlobalBatch]) -> bool:
    return all(
        one.samples == other.samples for one, other in zip(new[:STEPS_TO_COMPARE], known, strict=False)
    )


def _locate(
    past: Sequence[GlobalBatch],
    expected: Sequence[GlobalBatch],
    new: Sequence[GlobalBatch],
    samples: int = _SAMPLES_TO_MATCH,
) -> GlobalBatch | None:
    """Return the known batch, nearest to the fault, from which the new ones are an exact replay."""
    known = [*past, *expected]
    for at in sorted(range(len(known)), key=lambda at: abs(at - len(past))):
        run = known[at : at + min(STEPS_TO_COMPARE, len(new))]
        if _matches(new, run) and sum(len(each.samples) for each in run) >= samples:
            return known[at]
    return None


def _find_repeats(
    past: Sequence[GlobalBatch], expected: Sequence[GlobalBatch], new: Sequence[GlobalBatch]
) -> DataVerdict:
    """Look for samples that come again, in any order, before their epoch is over."""
    why = (
        "its inputs differ from run to run, as with random augmentation or an unseeded shuffle"
        if expected
        else "no step was redone, and no run without faults showed the same data"
    )
    if not (epochs := _epochs(past)):
        return DataVerdict(UNKNOWN, "its samples also repeat with no fault, and not by epochs")
    epoch, seen = epochs[-1], _union(epochs[-1])
    left, rest = _samples_left(past, expected, new, seen), []
    for batch in new:
        if (left := left - len(batch.samples)) < 0:
            break
        rest.append(batch)
    repeated = [each for each in rest if each.samples & seen]
    twin = _locate(epoch, (), rest) if len(rest) >= STEPS_TO_COMPARE and not _duplicates(epoch) else None
    if repeated and (twin or _chance_of_repeats(epoch, rest) < _SIGNIFICANCE):
        first = max(epoch, key=lambda each: len(each.samples & repeated[0].samples))
        verdict = RESTARTS if first is epoch[0] and repeated[0] is new[0] else REPEATS
        return DataVerdict(
            verdict, f"step {repeated[0].step} had samples of step {first.step}, within one epoch"
        )
    is_suspect = bool(_union(new) & seen) and not _duplicates(epoch) and not _duplicates(new)
    return DataVerdict(UNKNOWN, why, needs_steps=is_suspect and (bool(repeated) or len(epochs) == 1))


def _samples_left(
    past: Sequence[GlobalBatch],
    expected: Sequence[GlobalBatch],
    new: Sequence[GlobalBatch],
    seen: frozenset[int],
) -> int:
    """Return how many samples the epoch still had at least, when the fault came."""
    ahead = list(takewhile(lambda each: not (each.begins_epoch or each.samples & seen), expected))
    if len(ahead) < len(expected):
        return len(_union(ahead))
    known = [*past, *expected, *new]
    # The end of an epoch may be dropped or padded.
    margin = 2 * max(len(each.samples) for each in known)
    return max(len(_union(ahead)), len(_union(known) - seen) - margin)


def _chance_of_repeats(old: Sequence[GlobalBatch], new: Sequence[GlobalBatch]) -> float:
    """Bound the chance that sampling with replacement puts so many of its repeats across the fault."""
    seen, sizes = _union(old), [sum(len(each.samples) for each in batches) for batches in (old, new)]
    across, within = len(_union(new) & seen), _duplicates(old) + _duplicates(new)
    share_of_pairs = 2 * math.prod(sizes) / sum(sizes) ** 2
    return math.exp(min(0, math.log(math.comb(across + within, across)) + across * math.log(share_of_pairs)))


def _epochs(batches: Sequence[GlobalBatch]) -> list[list[GlobalBatch]] | None:
    """Split where the samples come round again. None unless all parts are passes over one dataset."""
    epochs: list[list[GlobalBatch]] = [[]]
    seen: set[int] = set()
    for batch in batches:
        if _is_wrap(batch, seen):
            epochs.append([])
            seen = set()
        epochs[-1].append(batch)
        seen |= batch.samples
    first = _union(epochs[0])
    others = [_union(each) for each in epochs[1:]]
    is_regular = all(len(each & first) >= _MOST * len(each) for each in others) and all(
        len(each) >= _MOST * len(first) for each in others[:-1]
    )
    return epochs if is_regular else None


def _is_wrap(batch: GlobalBatch, seen: frozenset[int] | set[int]) -> bool:
    return len(batch.samples & seen) >= max(len(batch.samples) / 2, 1)


def _union(batches: Iterable[GlobalBatch]) -> frozenset[int]:
    return frozenset().union(*(each.samples for each in batches))


def _duplicates(batches: Sequence[GlobalBatch]) -> int:
    return sum(len(each.samples) for each in batches) - len(_union(batches))
