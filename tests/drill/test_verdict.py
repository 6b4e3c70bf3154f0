"""The verdict on what ranks have told. Here a fingerprint is a number that names the weights."""

import random

import pytest

from torchrelay.drill.journal import Journal
from torchrelay.drill.trials import Trial, other_size
from torchrelay.drill.verdict import conclude, judge
from torchrelay.protocol.drill_markers import Save, Sketch, Start, Step, write_mark

UNSEEN = 1000


def attempt(number, weights, steps=10, *, reports=None, layout=0, rank=0, moves=1, drifts=0):
    """A step a second, from second 100 * `number`. `reports` is the step that it claims to begin from."""
    return [
        Step(
            number,
            rank,
            done + 1,
            100 * number + done,
            weights + done * (moves + drifts),
            weights + done * (moves + drifts) + moves,
            layout,
            None if reports is None else reports + done,
        )
        for done in range(steps)
    ]


def sharded(number, *shards, steps=10):
    """An attempt in which each rank holds the elements that `shards` name by their values at its start."""
    marks = []
    for rank, shard in enumerate(shards):
        for step in attempt(number, 0, steps, layout=len(shard), rank=rank):
            before, after = ([each + done for each in shard] for done in (step.before, step.after))
            marks.append(Sketch(number, rank, step.number, len(shards), [1], before, after))
            marks.append(step._replace(before=hash(tuple(before)), after=hash(tuple(after))))
    return marks


def journal_of(*marks):
    journal = Journal()
    for mark in marks:
        journal.read("worker-0", write_mark(mark))
    return journal


def verdict(*marks, struck=1):
    return judge(Trial(fault="kill", attempt=struck), journal_of(*marks))


PLAIN, REPORTING = attempt(1, 0), attempt(1, 0, reports=0)


def test_a_step_that_rank_0_had_no_time_to_tell_of_is_lost_too():
    trial = verdict(*PLAIN, *attempt(1, 0, 11, rank=1), *attempt(2, 5))
    assert (trial.steps_lost, trial.pause_seconds) == (6, 90)


@pytest.mark.parametrize(
    ("marks", "lost", "note"),
    [
        pytest.param([*PLAIN, *attempt(2, 10)], 0, "", id="from the last step"),
        pytest.param([*PLAIN, *attempt(2, 6)], 4, "", id="from an earlier one"),
        pytest.param([*REPORTING, *attempt(2, 6, reports=9)], 4, "", id="the weights outrank its claim"),
        pytest.param([*PLAIN, *attempt(3, 6)], 4, "", id="after an attempt with no step"),
        pytest.param([*PLAIN, *PLAIN[7:], *attempt(2, 6)], 4, "", id="lines that came twice"),
        pytest.param([*attempt(2, 6), *PLAIN], 4, "", id="lines that came late"),
        pytest.param([*attempt(1, 0, drifts=9), *attempt(2, 60)], 4, "", id="clipped between steps"),
        pytest.param([*REPORTING, *attempt(2, 6, reports=0)], 4, "from the start", id="with no counter"),
        pytest.param(
            [*PLAIN, Start(2, lacks_optimizer_state=True), *attempt(2, 6)],
            4,
            "no state",
            id="with no momentum",
        ),
        pytest.param(
            [*REPORTING, *attempt(2, UNSEEN, reports=6, layout=1)], 4, "other shapes", id="sharded by hand"
        ),
        pytest.param(
            [*REPORTING, Start(2, is_rounded=True), *attempt(2, UNSEEN, reports=6)],
            4,
            "precision",
            id="saved in half precision",
        ),
        pytest.param(
            [*attempt(1, 0, reports=0, drifts=9), *attempt(2, UNSEEN, reports=10)],
            0,
            "outside the optimizer",
            id="clipped after its last step",
        ),
        pytest.param(
            [*attempt(1, 0, reports=0, moves=0), *attempt(2, 0, reports=6)],
            4,
            "do not change",
            id="the sample is frozen",
        ),
        pytest.param(
            [*PLAIN, *attempt(1, 50, 1, rank=1), *attempt(2, 6), *attempt(2, 56, 1, rank=1)],
            4,
            "",
            id="each rank has its own shard",
        ),
        pytest.param([*sharded(1, [0], [100]), *sharded(2, [6], [106])], 4, "", id="and gets it back"),
        pytest.param([*sharded(1, [0], [100]), *sharded(2, [6, 106])], 4, "", id="shards are joined"),
        pytest.param([*sharded(1, [0, 100]), *sharded(2, [10], [110])], 0, "", id="shards are split"),
        pytest.param(
            [*sharded(1, [0], [100], [0], [100]), *sharded(2, [6, 106])], 4, "", id="replicated shards"
        ),
    ],
)
def test_it_resumed(marks, lost, note):
    trial = verdict(*marks)
    assert (trial.outcome, trial.last_step, trial.steps_lost) == ("resumed", 10, lost)
    assert [note in each for each in trial.notes] == [True] * bool(note)


@pytest.mark.parametrize(
    ("marks", "outcome", "reason"),
    [
        pytest.param(
            [*PLAIN, Save(1, "a.pt"), *attempt(2, 0)], "failed", "(it saved a.pt)", id="never loads"
        ),
        pytest.param(
            [*PLAIN, *attempt(2, UNSEEN)], "failed", "started over", id="never loads, and has no seed"
        ),
        pytest.param([*REPORTING, *attempt(2, 0, reports=0)], "failed", "started over", id="and says so"),
        pytest.param([*REPORTING, *attempt(2, 0, reports=6)], "failed", "from step 6", id="only counts"),
        pytest.param(
            [*REPORTING, *attempt(2, UNSEEN, reports=6)], "failed", "from step 6", id="only counts, unseeded"
        ),
        pytest.param(
            [*REPORTING, Start(2, is_rounded=True), *attempt(2, 0, reports=6)],
            "failed",
            "from step 6",
            id="only counts, from a pretrained model in half precision",
        ),
        pytest.param(
            [*attempt(1, 70, reports=70), *attempt(2, 70, reports=70)],
            "failed",
            "started over",
            id="loads only what an earlier run left",
        ),
        pytest.param(
            [*PLAIN, *attempt(1, 0, 1, rank=1), *attempt(2, 6), *attempt(2, 0, 1, rank=1)],
            "failed",
            "rank 1 came back with other weights",
            id="only rank 0 loads",
        ),
        pytest.param(
            [*sharded(1, [0, 100], [0, 200]), *sharded(2, [6, 106], [6, 106])],
            "failed",
            "rank 1 came back with rank 0's weights, not its own",
            id="every rank gets rank 0's expert",
        ),
        pytest.param(
            [*sharded(1, [0], [100]), *sharded(2, [6], [103])],
            "failed",
            "rank 1 came back with other weights than its own",
            id="a shard from another step",
        ),
        pytest.param(
            [*sharded(1, [0, 100], [0, 200]), *sharded(2, [6, 106])],
            "failed",
            "only part of its weights",
            id="a resize drops an expert",
        ),
        pytest.param(
            [*sharded(1, [0], [100]), *sharded(2, [106, 6 + UNSEEN])],
            "failed",
            "weights that it never had",
            id="a resize loses a shard",
        ),
        pytest.param(
            [*REPORTING, *attempt(2, UNSEEN, reports=0, layout=1)], "failed", "started over", id="sharded"
        ),
        pytest.param(
            [*PLAIN, *attempt(2, UNSEEN, layout=1)], "unknown", "report its steps", id="sharded, mute"
        ),
    ],
)
def test_it_did_not_resume(marks, outcome, reason):
    trial = verdict(*marks)
    assert trial.outcome == outcome
    assert reason in trial.reason


@pytest.mark.parametrize(("saved_after", "lost"), [(10, 0), (6, 4)])
def test_two_optimizers_take_turns(saved_after, lost):
    pairs = zip(attempt(1, 0, 5), attempt(1, UNSEEN, 5, layout=1), strict=True)
    steps = [step._replace(number=at) for at, step in enumerate((each for pair in pairs for each in pair), 1)]
    assert verdict(*steps, *attempt(2, saved_after // 2)).steps_lost == lost


def test_the_times():
    trial = verdict(*PLAIN, *attempt(2, 6, steps=8), *attempt(3, 6), struck=2)
    assert (trial.pause_seconds, trial.stepping_seconds, trial.redone_seconds) == (93, 7, 3)


@pytest.mark.parametrize("seed", range(20))
def test_any_chain_of_resumes_is_traced_exactly(seed):
    """Redone steps give new weights, as with dropout, and a checkpoint may be many attempts old."""
    chance, marks, lost = random.Random(seed), [], []
    step, weights = 0, chance.getrandbits(60)
    for number in range(1, 9):
        for done in range(1, chance.randint(3, 20)):
            marks.append(Step(number, 0, done, 0, weights, weights := chance.getrandbits(60)))
            step += 1
            if step == 1 or chance.random() < 0.1:
                checkpoint = step, weights
        lost.append(step - checkpoint[0])
        step, weights = checkpoint
    assert [verdict(*marks, struck=number).steps_lost for number in range(1, 8)] == lost[:-1]


@pytest.mark.parametrize(
    ("outcomes", "strict", "passed"),
    [
        (["resumed", "skipped"], False, True),
        (["resumed", "skipped"], True, False),
        (["resumed", "refused"], False, True),
        (["resumed", "refused"], True, False),
        (["skipped", "skipped"], False, False),
        (["resumed", "unknown"], False, False),
        (["resumed", "failed"], False, False),
    ],
)
def test_what_passes(outcomes, strict, passed):
    trials = [Trial(fault="kill", outcome=each) for each in outcomes]
    assert conclude("train", trials, Journal(), "", strict=strict).passed is passed


def test_marks_are_taken_out_of_the_scripts_own_output():
    journal = Journal()
    journal.read("worker-0", b" 1%\r 2%" + write_mark(Save(1, "a\nb")))
    journal.read("worker-1", b"torchrelay-drill is a word\n")
    assert journal.save == Save(1, "a\nb")
    assert list(journal.log) == ["[worker-0]  2%", "[worker-1] torchrelay-drill is a word"]


@pytest.mark.parametrize(
    ("size", "fewest", "most", "other"), [(1, 1, None, 2), (8, 1, None, 4), (4, 3, 4, 3), (2, 2, 2, None)]
)
def test_the_size_to_resize_to(size, fewest, most, other):
    assert other_size(size, fewest, most) == other
