"""The verdict on the position in the data. Here a sample's fingerprint is a number that names it."""

import random
from functools import cache
from itertools import count, islice

import pytest

from torchrelay.drill.data_verdict import GlobalBatch, check_trials, compare, find_all, is_repeatable
from torchrelay.drill.journal import Journal
from torchrelay.drill.trials import Trial
from torchrelay.protocol.drill_markers import Sketch, Step, min_hash, write_mark


@cache
def fingerprint(sample):
    return random.Random(sample).getrandbits(40)


def epochs(length, size, seed=None, *, drop_last=False):
    """Endless batches. With a seed, each epoch is shuffled."""
    samples, chance = [fingerprint(each) for each in range(length)], random.Random(seed)
    while True:
        order = samples if seed is None else chance.sample(samples, length)
        for start in range(0, length - (size - 1) * drop_last, size):
            yield order[start : start + size]


def with_replacement(length, size, seed):
    samples, chance = [fingerprint(each) for each in range(length)], random.Random(seed)
    return (chance.choices(samples, k=size) for _ in count())


def echoed(batches, times):
    return (batch for batch in batches for _ in range(times))


def take(batches, start, stop, *, first_step=None):
    numbered = enumerate(islice(batches, start, stop), first_step or start + 1)
    return [GlobalBatch(step, frozenset(min_hash(samples))) for step, samples in numbered]


def verdict(data, done, known, *, resumes_at, then=None, steps=6):
    """`data` makes the undisturbed batches, of which `known` beyond the `done` ones have been seen."""
    new = take((then or data)(), resumes_at, resumes_at + steps, first_step=done + 1)
    return compare(take(data(), 0, done), take(data(), done, done + known), new).verdict


@pytest.mark.parametrize(
    ("length", "size", "seed"), [(240, 8, None), (240, 8, 1), (30, 1, None), (9000, 300, 1)]
)
@pytest.mark.parametrize("done", [11, 41])
def test_known_data(length, size, seed, done):
    def data():
        return epochs(length, size, seed)

    assert verdict(data, done, 9, resumes_at=done) == "continues"
    assert verdict(data, done, 9, resumes_at=done - 2) == "repeats"
    assert verdict(data, done, 9, resumes_at=done + 1) == "skips"
    assert verdict(data, done, 9, resumes_at=0) in ("restarts", "repeats")


@pytest.mark.parametrize(
    ("done", "steps", "expected"),
    [
        pytest.param(11, 6, "unknown", id="the epoch may have had 11 steps"),
        pytest.param(11, 19, "restarts", id="until it is seen to have more"),
        pytest.param(41, 6, "restarts", id="a whole epoch shows its length"),
        pytest.param(30, 40, "unknown", id="a stop at the end of the first epoch"),
        pytest.param(60, 6, "unknown", id="and of a later one"),
    ],
)
def test_a_stream_starts_again_after_a_planned_stop(done, steps, expected):
    assert verdict(lambda: epochs(240, 8), done, 0, resumes_at=0, steps=steps) == expected


def test_an_epoch_that_starts_again_in_another_order_repeats_samples():
    def first():
        return epochs(400, 8, 1)

    def second():
        return epochs(400, 8, 2)

    assert verdict(first, 20, 0, resumes_at=0, then=second, steps=30) in ("restarts", "repeats")


def test_seeded_sampling_with_replacement_starts_again():
    assert verdict(lambda: with_replacement(100, 8, 1), 200, 3, resumes_at=0) == "restarts"


def test_a_loaders_new_epoch_may_replay_the_augmentations_of_the_first():
    past, [following] = take(epochs(10**3, 8), 0, 20), take(epochs(10**3, 8), 20, 21)
    replay = take(epochs(10**3, 8), 0, 6, first_step=21)
    assert compare(past, [following], replay).verdict == "restarts"
    assert compare(past, [following._replace(begins_epoch=True)], replay).verdict == "unknown"


@pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=pytest.mark.soak) for each in range(1, 30))])
def test_no_correct_script_fails(seed):
    chance = random.Random(seed)
    for _ in range(120):
        size = chance.choice([1, 2, 8, 100])
        length, drop_last = size * chance.randint(2, 20) + chance.randrange(size), chance.random() < 0.5
        per_epoch = length // size if drop_last else -(-length // size)
        done, known = chance.randint(1, 60), chance.choice([0, 0, 1, 3, 30])
        steps, order, times = chance.randint(1, 40), chance.choice([None, 1]), chance.choice([1, 1, 3])
        passes = list(islice(echoed(epochs(length, size, order, drop_last=drop_last), times), 200))
        drawn = [list(islice(with_replacement(length * 5, size, chance.random()), 100)) for _ in range(2)]
        reshuffled = epochs(length, size, chance.choice([1, 2]), drop_last=drop_last)
        cases = {
            "goes on": (passes, done, passes[done:]),
            "samples anew": (drawn[0], done, drawn[1]),
            "begins an epoch in any order": (passes, per_epoch * (1 + done % 3), reshuffled),
        }
        for name, (old, at, new) in list(cases.items())[: 3 if times == 1 else 2]:
            new = take(new, 0, steps, first_step=at + 1)
            found = compare(take(old, 0, at), take(old, at, at + known), new)
            assert found.verdict in ("continues", "unknown"), (name, length, size, at, known, steps, found)


def run(*attempts, **traits):
    """Each attempt is its world size, the steps that it began with, and its global batches."""
    journal = Journal()
    for attempt, (size, done, batches) in enumerate(attempts, 1):
        for number, batch in enumerate(batches, 1):
            for rank in range(size):
                samples, weights = min_hash(batch[rank::size]), done + number
                sketch = Sketch(attempt, rank, number, size, [1], [weights - 1], [weights], samples, **traits)
                journal.read("", write_mark(sketch))
                journal.read("", write_mark(Step(attempt, rank, number, 0, weights - 1, weights)))
    return journal


def checked(journal, reference=None):
    [trial] = check_trials([Trial(fault="evict", outcome="resumed", attempt=1)], journal, reference)
    return trial


BATCHES = list(islice(epochs(4000, 100), 40))


def test_a_resize_that_deals_the_same_batches_differently_continues():
    assert checked(run((3, 0, BATCHES[:10]), (2, 6, BATCHES[6:12]))).data == "continues"


def test_only_a_run_with_no_faults_shows_a_skip_at_a_planned_stop():
    journal = run((2, 0, BATCHES[:10]), (1, 10, BATCHES[11:17]))
    assert find_all(journal)[2].needs_reference
    assert (checked(journal).outcome, checked(journal).data) == ("resumed", "unknown")
    assert "could not be checked, as no step was redone" in checked(journal).notes[0]

    trial = checked(journal, run((2, 0, BATCHES)))
    assert trial.outcome == "failed"
    assert trial.reason.startswith("its data skips: step 11 had the samples of step 12; read it with")


def test_a_reference_that_took_another_course_proves_nothing():
    journal, reference = run((1, 0, BATCHES[:10]), (1, 10, BATCHES[10:16])), run((1, 0, BATCHES[::-1]))
    assert not is_repeatable(journal, reference)
    assert checked(journal, reference).data == "unknown"


def test_random_inputs_that_start_again_are_only_noted():
    trial = checked(run((1, 0, BATCHES[:10]), (1, 6, BATCHES[:6]), is_synthetic=True))
    assert trial.outcome == "resumed"
    assert "save torch.get_rng_state()" in trial.notes[0]


def test_a_model_that_is_no_module_is_only_noted():
    trial = checked(run((1, 0, [[]] * 10), (1, 6, [[]] * 6)))
    assert (trial.outcome, "no torch.nn.Module" in trial.notes[0]) == ("resumed", True)
